"""Runs the kernels over each tensor, reading it once for all of its formats."""

from collections.abc import Callable, Sequence
from typing import Any

from fpq_kernels.backend import Backend
from fpq_kernels.scan import Scan, patches
from fpq_kernels.sums import Sums, ValueSums
from fpqcli.analysis.cases import BAND_ITEMS, Case
from fpqcli.analysis.figures import Figures
from fpqcli.analysis.report import grouped
from fpqcli.checkpoints.tensors import Tensor, planes_of

Advance = Callable[[int], None]
#: For each of one tensor's cases.
Measured = list[tuple[ValueSums, Sums]]
ScanOf = Callable[[Case, int], Scan[Any]]


def is_plain_simulation(cases: Sequence[Case]) -> bool:
    """Whether a tensor's work can go to a GPU."""
    return all(case.origin == "simulated" and case.basis is cases[0].basis for case in cases)


def measure_on_host(cases: Sequence[Case], backend: Backend[Any], advance: Advance) -> Measured:
    return _measure(cases, lambda case, part: case.scan(part, backend), advance)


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


def _measure(cases: Sequence[Case], scan_of: ScanOf, advance: Advance) -> Measured:
    found: dict[Case, tuple[ValueSums, Sums]] = {}
    for group in grouped(cases, lambda case: id(case.basis)).values():
        values, sums = [], []
        for part in range(group[0].tensor.view.parts):
            scan = scan_of(group[0], part)
            values.append(scan.describe())
            sums.append(scan.measure([case.recipe(part) for case in group], advance))
        whole = ValueSums.total(values)
        for case, parts in zip(group, zip(*sums, strict=True), strict=True):
            found[case] = whole, Sums.total(parts)
    return [found[case] for case in cases]
