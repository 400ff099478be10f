"""Runs the kernels over each tensor, reading it once for all of its formats."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any

from fpq_kernels.internal import Backend, Recipe, Sums, ValueSums, Window, patches
from fpqcli.checkpoints.tensors import TensorInfo, planes_of
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.cases import BAND_ITEMS, Case
from fpqcli.measuring.figures import Figures, Measured
from fpqcli.measuring.gpu.choice import Gpu
from fpqcli.measuring.gpu.late_start import LateGpu
from fpqcli.measuring.outliers.channels import (
    Channels,
    channel_scan,
    empty_channels,
    stacked_window,
)
from fpqcli.results.rows import grouped
from fpqcli.runtime.devices import Compute, host_backend
from fpqcli.runtime.parallel import Job, Work, map_tensors
from fpqcli.runtime.progress import Advance, Progress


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


def count_nonfinite(tensor: TensorInfo, backend: Backend[Any]) -> int:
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


def measure_tensors(
    request: Subject,
    compute: Compute,
    items: Sequence[tuple[TensorInfo, list[Case]]],
    ranged: bool,
    channels: dict[Case, Channels] | None,
    gpu: Gpu | None,
    late: LateGpu[Gpu] | None,
    progress: Progress,
) -> tuple[list[tuple[list[Figures], int]], Gpu | None]:
    """What `_work` gives for each item, and the GPU if it measured any of them."""
    used: list[Gpu] = []

    def relief(count: int, total: int) -> Work[Any, Any] | None:
        ready = late.advance(count, total) if late else None
        return partial(_work, ready, ranged, channels, used) if ready else None

    work = partial(_work, gpu, ranged, channels, used)
    jobs = [Job.reading(*item) for item in items]
    with late or nullcontext():
        found = map_tensors(request, compute, work, items, jobs, progress, relief)
    return found, next(iter(used), None)


def _work(
    gpu: Gpu | None,
    ranged: bool,
    channels: dict[Case, Channels] | None,
    used: list[Gpu],
    share: Sequence[tuple[TensorInfo, list[Case]]],
    compute: Compute,
    advance: Advance,
) -> Iterator[tuple[list[Figures], int]]:
    """For each tensor, the figures of its cases. Or if it has none, its count of NaN and Inf.

    It adds the GPU to `used` if that takes any tensor. Unless `channels` is None, it adds to them
    those of each tensor that the host measures to the end.
    """
    host = host_backend(compute, [])
    with ExitStack() as stack:
        movable = [cases for _, cases in share if gpu and cases and is_plain_simulation(cases)]
        if gpu and movable:
            from fpqcli.measuring.gpu.streaming import measure_streamed  # It imports torch.

            used.append(gpu)
            # The reference on the CPU has torch's threads.
            threads = 1 if gpu.device == "cpu" else compute.threads
            stream = measure_streamed(movable, *gpu, advance, threads)
            streamed = stack.enter_context(closing(stream))
        for tensor, cases in share:
            if not cases:
                yield [], count_nonfinite(tensor, host)
                advance(tensor.numel)
                continue
            if gpu and is_plain_simulation(cases):
                measured = next(streamed)
            elif channels is None:
                measured = measure_on_host(cases, host, advance)
            else:
                measured = measure_on_host(cases, host, advance, own := empty_channels(cases))
                channels.update(own)
            pairs = zip(cases, measured, strict=True)
            yield [figures_of(*pair, host if ranged else None) for pair in pairs], 0
