"""Multiplies a dump's inputs by a layer's weight, as it is and quantized, and compares."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import (
    Backend,
    Format,
    HostMatrix,
    Recipe,
    Scan,
    Window,
    bands,
    default_threads,
)
from fpqcli.checkpoints.containers.archive import Array, to_float32
from fpqcli.checkpoints.dumps import RecordedStep, Recording
from fpqcli.checkpoints.input_scales import InputScale
from fpqcli.findings import Finding
from fpqcli.measuring.cases import Case
from fpqcli.measuring.output_error.sums import OutputSums

#: Elements of the inputs, and of the weight, that one thread holds at a time.
_INPUT_ITEMS, _WEIGHT_ITEMS = 1 << 22, 1 << 20
_MAX_TOKENS = 1024

Floats = NDArray[np.float32]
#: Rows of several samples, taken as one matrix.
Chunk = list[tuple[RecordedStep, slice]]


@dataclass(frozen=True)
class Trial:
    """One layer's weight in several formats, with the inputs that a dump recorded for it."""

    cases: Sequence[Case]
    recording: Recording
    #: The range that the inputs are scaled for. None leaves them as they are.
    input_amax: float | None
    #: The input scale in the checkpoint, which a case that is stored there uses instead.
    stored_scale: InputScale | None = None

    @property
    def numel(self) -> int:
        """The number of elements in the weight."""
        return self.cases[0].tensor.numel


class _Task(NamedTuple):
    trial: Trial
    chunk: Chunk

    @property
    def products(self) -> int:
        return self.trial.numel * sum(rows.stop - rows.start for _, rows in self.chunk)


def measure_outputs(
    trials: Sequence[Trial],
    backward_passes: int,
    backend: Backend[Any],
    threads: int | None,
    findings: list[Finding],
    progress: Callable[[int, int], None],
) -> dict[Case, OutputSums]:
    """Sums each case's output error. The result is the same for any number of threads."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and seldom needed

    tasks = [_Task(trial, chunk) for trial in trials for chunk in _chunks(trial.recording)]
    total = sum(task.products for task in tasks)
    found = {
        case: OutputSums(graded_numel=trial.numel * trial.recording.has_gradients)
        for trial in trials
        for case in trial.cases
    }
    stop, dropped = threading.Event(), dict[str, int]()
    pool = ThreadPoolExecutor(threads or default_threads())
    try:
        results = pool.map(lambda task: _measure(task, backend, stop), tasks)
        for task, (sums, nonfinite) in zip(tasks, results, strict=True):
            for case, part in zip(task.trial.cases, sums, strict=True):
                found[case] += replace(part, damage=part.damage / max(1, backward_passes))
            name = task.trial.cases[0].tensor.name
            dropped[name] = dropped.get(name, 0) + nonfinite
            progress(task.products, total)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
    for name, count in dropped.items():
        if count:
            message = f"the dump has {count:,} NaN or Inf for this layer, measured as zero."
            findings.append(Finding("nonfinite-dump", "warning", name, message))
    return found


def input_format(weight: Format) -> Format:
    """The format of a layer's inputs: the weight's, without the options that only weights use."""
    rows = min(weight.block_rows, 1)
    return replace(
        weight, block_rows=rows, four_over_six="", search=False, scale_max=Format.scale_max
    )


def _chunks(recording: Recording) -> Iterator[Chunk]:
    size = max(1, min(_MAX_TOKENS, _INPUT_ITEMS // max(1, recording.in_features)))
    chunk, room = Chunk(), size
    for sample in recording.samples:
        start, count = 0, sample.inputs.shape[0]
        while start < count:
            taken = min(room, count - start)
            chunk.append((sample, slice(start, start + taken)))
            start, room = start + taken, room - taken
            if not room:
                yield chunk
                chunk, room = Chunk(), size
    if chunk:
        yield chunk


def _measure(
    task: _Task, backend: Backend[Any], stop: threading.Event
) -> tuple[list[OutputSums], int]:
    """Also counts the NaN and Inf that it met in the dump."""
    trial, chunk = task
    by_columns, tokens = trial.recording.input_first, [r.stop - r.start for _, r in chunk]
    # How many tokens each row stands for.
    shares = np.repeat([s.tokens / s.inputs.shape[0] for s, _ in chunk], tokens)
    x = np.concatenate([_read(s.inputs, rows, slice(None)) for s, rows in chunk])
    nonfinite = _zero_nonfinite(x)
    inputs = [_quantized_inputs(x, case, trial, backend) for case in trial.cases]
    scan = trial.cases[0].scan(0, backend, _WEIGHT_ITEMS)
    recipes = [scan.with_amax(case.recipe(0)) for case in trial.cases]
    totals = [OutputSums()] * len(recipes)
    for window in _windows(scan, recipes, by_columns):
        if stop.is_set():
            break
        band, outputs = scan.window(window), window[by_columns]
        gradients = np.zeros((len(x), outputs.stop - outputs.start), np.float32)
        for (sample, rows), end in zip(chunk, np.cumsum(tokens), strict=True):
            if sample.gradients:
                part = _read(sample.gradients, rows, outputs)
                gradients[end - len(part) : end] = part
        nonfinite += _zero_nonfinite(gradients)
        exact = _product(x, backend.to_host(band).to_float32(), by_columns)
        signal = _sum_of_squares(exact, shares)
        for n, recipe in enumerate(recipes):
            weight = _decoded(backend, band, recipe.for_window(*window))
            error = _product(inputs[n], weight, by_columns)
            error -= exact
            damage = _sum_of_squares(error * gradients, shares)
            totals[n] += OutputSums(signal, _sum_of_squares(error, shares), damage)
    return totals, nonfinite


def _windows(scan: Scan[Any], recipes: list[Recipe], by_columns: bool) -> list[Window]:
    """Bands of output channels, unless a scale spans all of them."""
    whole = any(r.format.needs_whole_rows and r.columnwise != by_columns for r in recipes)
    if whole:
        return [(slice(0, scan.shape[0]), slice(0, scan.shape[1]))]
    return bands(scan.shape, scan.items, by_columns)


def _quantized_inputs(x: Floats, case: Case, trial: Trial, backend: Backend[Any]) -> Floats:
    if trial.input_amax is None or not case.has_blocks:
        return x
    fmt, amax = input_format(case.format), trial.input_amax
    if trial.stored_scale and case.origin == "stored":
        fmt, amax = trial.stored_scale.format, trial.stored_scale.amax
    # The dump knows the range of the inputs, but not of their rotation.
    fixed = np.array([amax], np.float32) if fmt.has_one_amax and not fmt.rht else None
    recipe = Recipe(fmt, seed=case.seed, amax=fixed)
    return backend.round_trip(backend.from_host(HostMatrix(x, "float32")), recipe)[1]


def _decoded(backend: Backend[Any], band: Any, recipe: Recipe) -> Floats:
    if isinstance(recipe.stored, HostMatrix):
        return recipe.stored.to_float32()
    return backend.round_trip(band, recipe)[1]


def _product(x: Floats, weight: Floats, input_first: bool) -> Floats:
    _zero_nonfinite(weight)
    return x @ (weight if input_first else weight.T)


def _read(array: Array, rows: slice, cols: slice) -> Floats:
    return to_float32(array.load()[rows, cols], array.dtype)


def _zero_nonfinite(values: Floats) -> int:
    if math.isfinite(values.min()) and math.isfinite(values.max()):
        return 0
    bad = ~np.isfinite(values)
    values[bad] = 0
    return int(bad.sum())


def _sum_of_squares(values: Floats, shares: NDArray[np.float64]) -> float:
    """In fp64, since the square of a gradient times an error can be too small for fp32."""
    return float(np.einsum("ij,ij->i", values, values, dtype=np.float64) @ shares)
