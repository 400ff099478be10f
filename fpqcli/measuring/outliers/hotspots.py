"""Where in one tensor the error and the outliers are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpq_kernels.internal import Backend, Floats, patches
from fpqcli.measuring.blocks.reader import BlockReader
from fpqcli.measuring.cases import Case
from fpqcli.measuring.figures import CaseResult
from fpqcli.measuring.outliers.channels import (
    Channels,
    channel_scan,
    empty_channels,
    stacked_window,
)
from fpqcli.results.rows import Row
from fpqcli.runtime.progress import Progress

#: A row or column is an outlier if its RMS is this many times the median of the nonzero ones.
OUTLIER_RATIO = 4.0
TOP_ERRORS = 5
MAX_OUTLIERS = 100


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
        shares, count = self.error_pct, min(TOP_ERRORS, len(self.error_pct))
        found = np.flatnonzero((shares >= np.partition(shares, -count)[-count]) & (shares > 0))
        return list(found[np.argsort(-shares[found], kind="stable")[:count]].tolist())


@dataclass(frozen=True)
class Hotspots:
    result: CaseResult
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


def sum_channels(
    results: Sequence[CaseResult], backend: Backend[Any], progress: Progress
) -> dict[Case, Channels]:
    """Reads one tensor again, for cases that were measured without their channels."""
    channels = empty_channels([result.case for result in results])
    total = sum(case.tensor.numel for case in channels)
    for result in (result for result in results if result.case in channels):
        case, reader = result.case, BlockReader(result, backend)
        values, errors, adds_values = channels[case]
        for part in range(case.tensor.view.parts):
            scan, recipe = channel_scan(case, part, backend), reader.recipe(part)
            for rows, cols in scan.windows([recipe]):
                x, spans = scan.window((rows, cols)), stacked_window(case, part, (rows, cols))
                if adds_values:
                    values.add(spans, backend.channel_values(x))
                if case.has_error:
                    local = recipe.for_window(rows, cols)
                    errors.add(spans, backend.channel_errors(x, local, errors.cells(spans)))
                progress((rows.stop - rows.start) * (cols.stop - cols.start), total)
    return channels


def find_hotspots(
    results: Sequence[CaseResult], channels: Mapping[Case, Channels]
) -> list[Hotspots]:
    """For those of one tensor's results whose cases have blocks."""
    found, ratios = [], {}
    for result in (result for result in results if result.case in channels):
        values, errors, _ = channels[result.case]
        if values not in ratios:
            ratios[values] = {axis: _rms_ratios(sums) for axis, sums in values.energy.items()}
        lines = [
            Lines(
                ("row", "column")[axis],
                values.amax[axis],
                ratios[values][axis],
                100 * error / error.sum() if errors.heat.any() else None,
            )
            for axis, error in errors.error.items()
        ]
        found.append(Hotspots(result, lines, errors.mean_heat(), errors.patch))
    return found


def column_ratios(case: Case, backend: Backend[Any]) -> Floats:
    """The RMS of each column over the median's."""
    energy = np.zeros(case.tensor.view.matrix[1])
    for part in range(case.tensor.view.parts):
        scan = channel_scan(case, part, backend)
        for window in patches(scan.shape, scan.items):
            energy[window[1]] += backend.channel_values(scan.window(window)).energy[1]
    return _rms_ratios(energy)


def _rms_ratios(energy: Floats) -> Floats:
    rms = np.sqrt(energy)
    return rms / np.median(rms[rms > 0]) if rms.any() else rms
