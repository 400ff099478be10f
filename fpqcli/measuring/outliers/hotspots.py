"""Finds the rows, columns and patches of one tensor that hold its outliers and its error."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fpq_kernels.internal import Backend, Floats, patches
from fpqcli.measuring.blocks.reader import BlockReader
from fpqcli.measuring.cases import Case
from fpqcli.measuring.figures import CaseResult
from fpqcli.measuring.outliers.channels import (
    Channels,
    ValueTotals,
    channel_scan,
    empty_channels,
    stacked_window,
)
from fpqcli.measuring.outliers.lines import Hotspots, Lines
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


def value_lines(case: Case, backend: Backend[Any]) -> list[Lines]:
    """Reads one tensor again for the size of each row and column, without quantizing it."""
    values = ValueTotals(case)
    for part in range(case.tensor.view.parts):
        scan = channel_scan(case, part, backend)
        for window in patches(scan.shape, scan.items):
            found = backend.channel_values(scan.window(window))
            values.add(stacked_window(case, part, window), found)
    return [
        Lines(("row", "column")[axis], values.amax[axis], rms_ratios(energy), None)
        for axis, energy in values.energy.items()
    ]


def find_hotspots(
    results: Sequence[CaseResult], channels: Mapping[Case, Channels]
) -> list[Hotspots]:
    """Turns the channel sums of each of one tensor's cases into its hotspots."""
    found, ratios = [], {}
    for result in (result for result in results if result.case in channels):
        values, errors, _ = channels[result.case]
        if values not in ratios:
            ratios[values] = {axis: rms_ratios(sums) for axis, sums in values.energy.items()}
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
    return rms_ratios(energy)


def rms_ratios(energy: Floats) -> Floats:
    """The RMS of each line over the median of those that are not zero, given their energies."""
    rms = np.sqrt(energy)
    return rms / np.median(rms[rms > 0]) if rms.any() else rms
