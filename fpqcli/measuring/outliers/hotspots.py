"""Finds the rows, columns and patches of one tensor that hold its outliers and its error."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fpq_kernels.internal import Backend, Floats, patches
from fpqcli.findings import Finding
from fpqcli.measuring.blocks.reader import BlockReader
from fpqcli.measuring.cases import Case
from fpqcli.measuring.figures import CaseResult
from fpqcli.measuring.outliers.channels import (
    MAX_LINES,
    Channels,
    channel_scan,
    empty_channels,
    stacked_window,
)
from fpqcli.measuring.outliers.lines import Hotspots, Lines
from fpqcli.measuring.report import StatsReport
from fpqcli.runtime.progress import Progress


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
    """Turns the channel sums of each of one tensor's cases into its hotspots."""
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


def add_hotspots(report: StatsReport, progress: Progress) -> None:
    """Adds the hotspots to a report that is about a single tensor, and leaves others alone."""
    if len({result.case.tensor for result in report.results}) != 1:
        return
    tensor = report.results[0].case.tensor
    parts, (rows, cols) = tensor.view
    for axis, count in (("rows", parts * rows), ("columns", cols)):
        if count > MAX_LINES:
            message = f"it has over {MAX_LINES:,} {axis}, too many to rank."
            report.findings.append(Finding("no-hotspots", "info", tensor.name, message))
    channels = report.channels or sum_channels(report.results, report.host, progress)
    report.hotspots = find_hotspots(report.results, channels)
    report.extra["hotspots"] = [row for found in report.hotspots for row in found.rows()]
