"""Where in one tensor the error and the outliers are."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.backend import Backend
from fpq_kernels.geometry import swap_if
from fpqcli.analysis.block_reader import BlockReader
from fpqcli.analysis.figures import Result
from fpqcli.analysis.report import Row

#: A row or column is an outlier if its RMS is this many times the median of the nonzero ones.
OUTLIER_RATIO = 4.0
TOP_ERRORS = 5
MAX_OUTLIERS = 100
#: The most cells down and across a heat map.
HEAT_CELLS = (8, 64)

#: With more rows and columns than this, a figure for each would take too much memory.
MAX_LINES = 1 << 20

_BAND_ITEMS = 1 << 20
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
    lines: tuple[Lines, Lines]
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


def find_hotspots(result: Result, backend: Backend[Any]) -> Hotspots:
    """The rows of stacked experts run on from one to the next."""
    case, reader = result.case, BlockReader(result, backend)
    parts, (height, width) = case.tensor.view
    shape = parts * height, width
    block = swap_if(case.columnwise, (case.format.block_rows or 1, case.format.block_cols or 1))
    patch = _patch(shape[0], block[0], HEAT_CELLS[0]), _patch(shape[1], block[1], HEAT_CELLS[1])
    starts = [np.arange(0, size, step) for size, step in zip(shape, patch, strict=True)]
    amax, energy, error = ([np.zeros(size) for size in shape] for _ in range(3))
    heat = np.zeros((len(starts[0]), len(starts[1])))
    # In these units fp32 squares neither overflow nor vanish.
    unit = 2.0 ** max(-126, min(126, math.frexp(result.figures.values.amax)[1]))

    for part in range(parts):
        scan = case.scan(part, backend, _BAND_ITEMS)
        for window in scan.windows([case.recipe(part)]):
            x = _finite(reader.values(scan, part, window), unit, result)
            spans = (
                slice(part * height + window[0].start, part * height + window[0].stop),
                window[1],
            )
            size = np.abs(x)
            for axis, span in enumerate(spans):
                amax[axis][span] = np.maximum(amax[axis][span], size.max(axis=1 - axis))
                energy[axis][span] += np.einsum("ij,ij->" + "ij"[axis], x, x)
            if not case.has_error:
                continue
            _, decoded = backend.round_trip(
                scan.window(window), reader.recipe(part).for_window(*window)
            )
            squares = np.square(np.subtract(_finite(decoded, unit, result), x, out=size), out=size)
            inside = (starts[1] > window[1].start) & (starts[1] < window[1].stop)
            cuts = np.append(window[1].start, starts[1][inside])
            across = np.add.reduceat(squares, cuts - window[1].start, axis=1)
            down = np.arange(spans[0].start, spans[0].stop) // patch[0]
            for cell in np.unique(down):
                heat[cell, cuts // patch[1]] += across[down == cell].sum(axis=0, dtype=np.float64)
            error[0][spans[0]] += across.sum(axis=1, dtype=np.float64)
            error[1][spans[1]] += squares.sum(axis=0)

    lossy = error[0].sum() > 0
    rows, cols = (
        Lines(
            name,
            amax[n] * unit,
            rms_ratios(energy[n]),
            100 * error[n] / error[n].sum() if lossy else None,
        )
        for n, name in enumerate(("row", "column"))
    )
    areas = np.outer(
        *(np.diff(start, append=size) for start, size in zip(starts, shape, strict=True))
    )
    return Hotspots(result, (rows, cols), heat * unit**2 / areas if lossy else None, patch)


def _patch(size: int, block: int, cells: int) -> int:
    return math.ceil(math.ceil(size / block) / cells) * block


def _finite(values: NDArray[np.float32], unit: float, result: Result) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):
        scaled = values * np.float32(1 / unit)
    suspect = result.figures.nonfinite or unit > 2.0**120
    return np.nan_to_num(scaled, copy=False, posinf=0, neginf=0) if suspect else scaled


def rms_ratios(energy: Floats) -> Floats:
    rms = np.sqrt(energy)
    return rms / np.median(rms[rms > 0]) if rms.any() else rms
