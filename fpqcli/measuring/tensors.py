"""Runs the kernels over each tensor, reading it once for all of its formats."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fpq_kernels.backend import Backend
from fpq_kernels.geometry import Window
from fpq_kernels.recipe import Recipe
from fpq_kernels.scan import patches
from fpq_kernels.sums import Sums, ValueSums
from fpqcli.checkpoints.tensors import Tensor, planes_of
from fpqcli.measuring.cases import BAND_ITEMS, Case
from fpqcli.measuring.figures import Figures
from fpqcli.measuring.outliers.channels import Channels, channel_scan, stacked_window
from fpqcli.results.report import grouped

Advance = Callable[[int], None]
#: For each of one tensor's cases.
Measured = list[tuple[ValueSums, Sums]]


def is_plain_simulation(cases: Sequence[Case]) -> bool:
    """Whether a tensor's work can go to a GPU."""
    return all(case.origin == "simulated" and case.basis is cases[0].basis for case in cases)


def measure_on_host(
    cases: Sequence[Case],
    backend: Backend[Any],
    advance: Advance,
    channels: Mapping[Case, Channels] | None = None,
) -> Measured:
    """Measures the cases of one tensor, and in the same pass adds to any `channels` of theirs."""
    found: dict[Case, tuple[ValueSums, Sums]] = {}
    scan_of = channel_scan if channels else Case.scan
    for group in grouped(cases, lambda case: id(case.basis)).values():
        values, sums = [], []
        for part in range(group[0].tensor.view.parts):
            scan = scan_of(group[0], part, backend)
            kernel = partial(_measure_window, backend, group, part, channels) if channels else None
            values.append(scan.describe())
            sums.append(scan.measure([case.recipe(part) for case in group], advance, kernel))
        whole = ValueSums.total(values)
        for case, parts in zip(group, zip(*sums, strict=True), strict=True):
            found[case] = whole, Sums.total(parts)
    return [found[case] for case in cases]


def count_nonfinite(tensor: Tensor, backend: Backend[Any]) -> int:
    planes = map(
        planes_of(tensor.values or tensor.arrays[0], tensor.view), range(tensor.view.parts)
    )
    windows = patches(tensor.view.matrix, min(BAND_ITEMS, backend.max_items))
    matrices = (backend.from_host(plane.read(window)) for plane in planes for window in windows)
    return sum(backend.describe(x).nonfinite for x in matrices)


def figures_of(
    case: Case, sums: tuple[ValueSums, Sums], block_range_on: Backend[Any] | None
) -> Figures:
    block_range = None
    if block_range_on is not None and case.has_blocks:
        block_range = max(
            blocks.max_dynamic_range
            for part in range(case.tensor.view.parts)
            for _, _, blocks in case.scan(part, block_range_on).blocks(case.recipe(part))
        )
    return Figures.of(case, *sums, block_range)


def _measure_window(
    backend: Backend[Any],
    cases: Sequence[Case],
    part: int,
    channels: Mapping[Case, Channels],
    index: int,
    window: Window,
    x: Any,
    recipe: Recipe,
) -> Sums:
    """Measures a window for `cases[index]`, and adds it to that case's channels if it has any."""
    if (case := cases[index]) not in channels:
        return backend.measure(x, recipe)
    (values, errors, adds_values), spans = channels[case], stacked_window(case, part, window)
    if case.has_error:
        sums, own_errors, own_values = backend.measure_channels(
            x, recipe, errors.cells(spans), adds_values
        )
        errors.add(spans, own_errors)
    else:
        sums = backend.measure(x, recipe)
        own_values = backend.channel_values(x) if adds_values else None
    if own_values is not None:
        values.add(spans, own_values)
    return sums
