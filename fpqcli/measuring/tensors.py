"""Runs the kernels over each tensor, reading it once for all of its formats."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from fpq_kernels.internal import Backend, Recipe, Sums, ValueSums, Window, patches
from fpqcli.checkpoints.tensors import TensorInfo, planes_of
from fpqcli.findings import Finding
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.cases import BAND_ITEMS, Case
from fpqcli.measuring.figures import Figures, Measured
from fpqcli.measuring.gpu.choice import Gpu, chosen_gpu
from fpqcli.measuring.jobs import TensorJob
from fpqcli.measuring.outliers.channels import (
    Channels,
    channel_scan,
    empty_channels,
    stacked_window,
)
from fpqcli.results.rows import grouped
from fpqcli.runtime.devices import Compute, host_backend
from fpqcli.runtime.parallel import map_tensors
from fpqcli.runtime.progress import Advance, Progress


@dataclass
class Measurer:
    """Measures a checkpoint's tensors on the CPU or a GPU, and remembers which of them did."""

    host: Backend[Any]
    with_block_range: bool
    #: Unless this is None, it gains the channels of each tensor that the CPU measures to the end.
    channels: dict[Case, Channels] | None
    gpu: Gpu | None = None

    def measure(
        self,
        subject: Subject,
        jobs: Sequence[TensorJob],
        compute: Compute,
        findings: list[Finding],
        progress: Progress,
    ) -> list[tuple[list[Figures], int]]:
        """For each job, the figures of its cases, or if it has none its count of NaN and Inf."""
        movable = [job.cases for job in jobs if is_plain_simulation(job.cases)]
        gpu = self.gpu = chosen_gpu(compute, self.host, movable, findings)
        if gpu is None and self.host.name == "reference":
            gpu = Gpu(self.host, "cpu")
        work, confirm = partial(self._measure_share, gpu), subject.confirm_unchanged
        return map_tensors(work, jobs, compute, progress, confirm, subject.is_local)

    def _measure_share(
        self, gpu: Gpu | None, share: Sequence[TensorJob], compute: Compute, advance: Advance
    ) -> Iterator[tuple[list[Figures], int]]:
        host = host_backend(compute, [])
        with ExitStack() as stack:
            movable = [job.cases for job in share if gpu and is_plain_simulation(job.cases)]
            if gpu and movable:
                from fpqcli.measuring.gpu.streaming import measure_streamed  # It imports torch.

                # The reference on the CPU has torch's threads.
                threads = 1 if gpu.device == "cpu" else compute.threads
                stream = measure_streamed(movable, *gpu, advance, threads)
                streamed = stack.enter_context(closing(stream))
            for job in share:
                if not (cases := job.cases):
                    yield [], _count_nonfinite(job.tensor, host)
                    advance(job.elements)
                    continue
                if gpu and is_plain_simulation(cases):
                    measured = next(streamed)
                elif self.channels is None:
                    measured = _measure_on_host(cases, host, advance)
                else:
                    measured = _measure_on_host(
                        cases, host, advance, channel_sums := empty_channels(cases)
                    )
                    self.channels.update(channel_sums)
                ranging, pairs = (
                    host if self.with_block_range else None,
                    zip(cases, measured, strict=True),
                )
                yield [_figures_of(*pair, ranging) for pair in pairs], 0


def is_plain_simulation(cases: Sequence[Case]) -> bool:
    """Whether these cases only simulate formats on one original, which a GPU can do."""
    return bool(cases) and all(c.origin == "simulated" and c.basis is cases[0].basis for c in cases)


def _measure_on_host(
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


def _count_nonfinite(tensor: TensorInfo, backend: Backend[Any]) -> int:
    planes = map(
        planes_of(tensor.values or tensor.arrays[0], tensor.view), range(tensor.view.parts)
    )
    windows = patches(tensor.view.matrix, min(BAND_ITEMS, backend.max_items))
    matrices = (backend.from_host(plane.read(window)) for plane in planes for window in windows)
    return sum(backend.describe(x).nonfinite for x in matrices)


def _figures_of(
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
