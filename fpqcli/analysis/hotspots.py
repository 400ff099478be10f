"""Where in one tensor the error and the outliers are."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpq_kernels.backend import Backend
from fpq_kernels.geometry import Window, swap_if
from fpq_kernels.scan import Scan, patches
from fpq_kernels.survey import Cells, ChannelErrors, ChannelValues, Floats
from fpqcli.analysis.block_reader import BlockReader
from fpqcli.analysis.cases import BAND_ITEMS, Case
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

#: About the most rows or columns to sum at once.
_WINDOW_LINES = 1 << 18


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


def find_hotspots(
    results: Sequence[Result], backend: Backend[Any], progress: Progress
) -> list[Hotspots]:
    """For the cases of one tensor. The rows of stacked experts run on from one to the next."""
    total = sum(result.case.tensor.numel for result in results)
    found: list[Hotspots] = []
    for result in results:
        same = (f.lines for f in found if f.result.case.basis is result.case.basis)
        found.append(_search(result, backend, next(same, None), lambda n: progress(n, total)))
    return found


def column_ratios(case: Case, backend: Backend[Any]) -> Floats:
    """The RMS of each column over the median's."""
    energy = np.zeros(case.tensor.view.matrix[1])
    for part in range(case.tensor.view.parts):
        scan = _scan(case, part, backend)
        for window in patches(scan.shape, scan.items):
            energy[window[1]] += backend.channel_values(scan.window(window)).energy[1]
    return _rms_ratios(energy)


def _search(
    result: Result, backend: Backend[Any], known: list[Lines] | None, advance: Callable[[int], None]
) -> Hotspots:
    """`known` has the magnitudes, if another case has the same values."""
    case, reader = result.case, BlockReader(result, backend)
    parts, (height, _) = case.tensor.view
    totals = _Totals(case)
    for part in range(parts):
        scan, recipe = _scan(case, part, backend), reader.recipe(part)
        for rows, cols in scan.windows([recipe]):
            x = scan.window((rows, cols))
            spans = slice(part * height + rows.start, part * height + rows.stop), cols
            if known is None:
                totals.add_values(spans, backend.channel_values(x))
            if case.has_error:
                cells = Cells(totals.patch, (spans[0].start, cols.start))
                totals.add_errors(
                    spans, cells, backend.channel_errors(x, recipe.for_window(rows, cols), cells)
                )
            advance((rows.stop - rows.start) * (cols.stop - cols.start))
    return Hotspots(result, totals.lines(known), totals.mean_heat(), totals.patch)


class _Totals:
    """Adds up the channel sums of a tensor's windows."""

    def __init__(self, case: Case) -> None:
        parts, (height, width) = case.tensor.view
        self.shape = shape = parts * height, width
        block = swap_if(case.columnwise, (case.format.block_rows or 1, case.format.block_cols or 1))
        down, across = map(_patch, shape, block, HEAT_CELLS)
        self.patch = down, across
        self.axes = [axis for axis in (0, 1) if shape[axis] <= MAX_LINES]
        self.amax, self.energy, self.error = (
            {axis: np.zeros(shape[axis]) for axis in self.axes} for _ in range(3)
        )
        self.heat = np.zeros(Cells(self.patch).touched(shape))

    def add_values(self, spans: Window, found: ChannelValues) -> None:
        for axis in self.axes:
            amax = self.amax[axis][spans[axis]]
            np.maximum(amax, found.amax[axis], out=amax)
            self.energy[axis][spans[axis]] += found.energy[axis]

    def add_errors(self, spans: Window, cells: Cells, found: ChannelErrors) -> None:
        for axis in self.axes:
            self.error[axis][spans[axis]] += found.error[axis]
        self.heat[cells.place(found.heat)] += found.heat

    def lines(self, known: list[Lines] | None) -> list[Lines]:
        return [
            Lines(
                ("row", "column")[axis],
                known[n].amax if known else self.amax[axis],
                known[n].rms_ratio if known else _rms_ratios(self.energy[axis]),
                100 * self.error[axis] / self.error[axis].sum() if self.heat.any() else None,
            )
            for n, axis in enumerate(self.axes)
        ]

    def mean_heat(self) -> Floats | None:
        down, across = (
            np.diff(np.arange(0, size, step), append=size)
            for size, step in zip(self.shape, self.patch, strict=True)
        )
        return self.heat / np.outer(down, across) if self.heat.any() else None


def _scan(case: Case, part: int, backend: Backend[Any]) -> Scan[Any]:
    """Each row and column of a window has sums of its own, so a narrow matrix has small windows."""
    return case.scan(part, backend, min(BAND_ITEMS, _WINDOW_LINES * min(case.tensor.view.matrix)))


def _patch(size: int, block: int, cells: int) -> int:
    return math.ceil(math.ceil(size / block) / cells) * block


def _rms_ratios(energy: Floats) -> Floats:
    rms = np.sqrt(energy)
    return rms / np.median(rms[rms > 0]) if rms.any() else rms
