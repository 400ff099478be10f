"""Where in one tensor the error and the outliers are."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.backend import Backend
from fpq_kernels.cpu.threads import default_threads
from fpq_kernels.geometry import Window, swap_if
from fpq_kernels.recipe import Recipe
from fpqcli.analysis.block_reader import BlockReader
from fpqcli.analysis.figures import Result
from fpqcli.analysis.report import Row
from fpqcli.analysis.teamwork import Progress

#: A row or column is an outlier if its RMS is this many times the median of the nonzero ones.
OUTLIER_RATIO = 4.0
TOP_ERRORS = 5
MAX_OUTLIERS = 100
#: The most cells down and across a heat map.
HEAT_CELLS = (8, 64)

#: With more rows or columns than this, a figure for each would take too much memory.
MAX_LINES = 1 << 21

_BAND_ITEMS = 1 << 20
#: Each holds several fp32 copies of a band.
_MAX_THREADS = 4
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Lines:
    """Figures for each row, or for each column."""

    axis: str
    amax: Floats
    rms_ratio: Floats
    #: Its share of the tensor's squared error. None without an original, or if lossless.
    error_pct: Floats | None

    @property
    def outliers(self) -> list[int]:
        """Largest first."""
        found = np.flatnonzero(self.rms_ratio >= OUTLIER_RATIO)
        return list(found[np.argsort(-self.rms_ratio[found], kind="stable")].tolist())

    @property
    def worst(self) -> list[int]:
        if self.error_pct is None:
            return []
        order = np.argsort(-self.error_pct, kind="stable")[:TOP_ERRORS]
        return list(order[self.error_pct[order] > 0].tolist())


@dataclass(frozen=True)
class Hotspots:
    result: Result
    lines: list[Lines]
    #: The mean squared error of each patch of whole blocks, laid out as the matrix is.
    heat: Floats | None
    #: The rows and columns of a patch.
    patch: tuple[int, int]

    def rows(self) -> list[Row]:
        identity = {key: self.result.row[key] for key in ("name", "format", "orientation")}
        return [
            identity
            | {
                "axis": lines.axis,
                "index": index,
                "outlier": bool(lines.rms_ratio[index] >= OUTLIER_RATIO),
                "rms_ratio": float(lines.rms_ratio[index]),
                "amax": float(lines.amax[index]),
                "error_pct": None if lines.error_pct is None else float(lines.error_pct[index]),
            }
            for lines in self.lines
            for index in dict.fromkeys(lines.outliers[:MAX_OUTLIERS] + lines.worst)
        ]


class _Piece(NamedTuple):
    """What one window adds. Pairs are for its rows and its columns."""

    spans: Window
    amax: list[NDArray[Any]]
    energy: list[NDArray[Any]]
    error: list[NDArray[Any]]
    #: The squared error of each of its rows within each patch.
    across: NDArray[Any] | None


def find_hotspots(
    results: Sequence[Result], backend: Backend[Any], threads: int | None, progress: Progress
) -> list[Hotspots]:
    """For the cases of one tensor. The rows of stacked experts run on from one to the next."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and seldom needed

    total = sum(result.case.tensor.numel for result in results)
    found: list[Hotspots] = []
    pool = ThreadPoolExecutor(min(_MAX_THREADS, threads or default_threads()))
    try:
        for result in results:
            same = (f.lines for f in found if f.result.case.basis is result.case.basis)
            search = _Search(result, backend, next(same, None))
            for piece in pool.map(search.piece, search.windows()):
                search.add(piece)
                progress(math.prod(span.stop - span.start for span in piece.spans), total)
            found.append(search.hotspots())
    finally:
        pool.shutdown(cancel_futures=True)
    return found


class _Search:
    def __init__(self, result: Result, backend: Backend[Any], known: list[Lines] | None) -> None:
        """`known` has the magnitudes, if another case has the same values."""
        self.result, self.backend, self.known = result, backend, known
        self.reader, case = BlockReader(result, backend), result.case
        parts, (height, width) = case.tensor.view
        self.shape = shape = parts * height, width
        block = swap_if(case.columnwise, (case.format.block_rows or 1, case.format.block_cols or 1))
        down, across = map(_patch, shape, block, HEAT_CELLS)
        self.patch = down, across
        self.starts = [np.arange(0, shape[0], down), np.arange(0, width, across)]
        self.axes = [axis for axis in (0, 1) if shape[axis] <= MAX_LINES]
        self.amax, self.energy, self.error = (
            [np.zeros(shape[axis]) for axis in self.axes] for _ in range(3)
        )
        self.heat = np.zeros((len(self.starts[0]), len(self.starts[1])))
        # In these units fp32 squares neither overflow nor vanish.
        exponent = math.frexp(result.figures.values.amax)[1]
        self.unit = 2.0 ** max(-126, min(126, exponent)) if abs(exponent) > 20 else 1.0

    def windows(self) -> Iterator[tuple[int, Recipe, Window]]:
        for part in range(self.result.case.tensor.view.parts):
            recipe = self.reader.recipe(part)
            scan = self.result.case.scan(part, self.backend, _BAND_ITEMS)
            yield from ((part, recipe, window) for window in scan.windows([recipe]))

    def piece(self, task: tuple[int, Recipe, Window]) -> _Piece:
        (part, recipe, window), case = task, self.result.case
        scan, top = case.scan(part, self.backend), part * case.tensor.view.matrix[0]
        spans = slice(top + window[0].start, top + window[0].stop), window[1]
        x = _finite(self.reader.values(scan, part, window), self.unit, self.result)
        amax, energy = [], []
        if self.known is None:
            size = np.abs(x)
            amax = [size.max(axis=1 - axis) for axis in self.axes]
            energy = [np.einsum("ij,ij->" + "ij"[axis], x, x) for axis in self.axes]
        if not case.has_error:
            return _Piece(spans, amax, energy, [], None)
        _, decoded = self.backend.round_trip(scan.window(window), recipe.for_window(*window))
        squares = _finite(decoded, self.unit, self.result) - x
        squares *= squares
        across = np.add.reduceat(squares, self._cuts(window[1]) - window[1].start, axis=1)
        error = [squares.sum(0) if axis else across.sum(1, np.float64) for axis in self.axes]
        return _Piece(spans, amax, energy, error, across)

    def add(self, piece: _Piece) -> None:
        for n, span in enumerate(piece.spans[axis] for axis in self.axes):
            if piece.amax:
                self.amax[n][span] = np.maximum(self.amax[n][span], piece.amax[n])
                self.energy[n][span] += piece.energy[n]
            if piece.error:
                self.error[n][span] += piece.error[n]
        if piece.across is not None:
            rows, cols = piece.spans
            down = np.arange(rows.start, rows.stop) // self.patch[0]
            for cell in np.unique(down):
                sums = piece.across[down == cell].sum(axis=0, dtype=np.float64)
                self.heat[cell, self._cuts(cols) // self.patch[1]] += sums

    def hotspots(self) -> Hotspots:
        lossy, known = self.heat.any(), self.known
        lines = [
            Lines(
                ("row", "column")[axis],
                known[n].amax if known else self.amax[n] * self.unit,
                known[n].rms_ratio if known else rms_ratios(self.energy[n]),
                100 * self.error[n] / self.error[n].sum() if lossy else None,
            )
            for n, axis in enumerate(self.axes)
        ]
        down, across = (np.diff(self.starts[n], append=self.shape[n]) for n in (0, 1))
        heat = self.heat * self.unit**2 / np.outer(down, across) if lossy else None
        return Hotspots(self.result, lines, heat, self.patch)

    def _cuts(self, cols: slice) -> NDArray[Any]:
        """Where each patch starts within these columns."""
        starts = self.starts[1]
        return np.append(cols.start, starts[(starts > cols.start) & (starts < cols.stop)])


def _patch(size: int, block: int, cells: int) -> int:
    return math.ceil(math.ceil(size / block) / cells) * block


def _finite(values: NDArray[np.float32], unit: float, result: Result) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):
        scaled = values if unit == 1 else values * np.float32(1 / unit)
    suspect = result.figures.nonfinite or unit > 2.0**120
    return np.nan_to_num(scaled, posinf=0, neginf=0) if suspect else scaled


def rms_ratios(energy: Floats) -> Floats:
    rms = np.sqrt(energy)
    return rms / np.median(rms[rms > 0]) if rms.any() else rms
