"""`fpq plan`: a format for each linear layer, for the least predicted damage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fpq_kernels.internal import parse_format
from fpqcli.checkpoints.containers.dtypes import BITS, HIGH_PRECISION
from fpqcli.checkpoints.dumps import Dump
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.findings import Finding
from fpqcli.measuring.output_error.products import measure_outputs
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, format_and_orientation, grouped, size_totals
from fpqcli.runtime.devices import Compute, host_backend
from fpqcli.runtime.progress import Progress
from fpqcli.settings.rules import Selection
from fpqcli.workflows.plan import knapsack
from fpqcli.workflows.plan.budget import Budget
from fpqcli.workflows.plan.candidates import Candidates, predicted_damages
from fpqcli.workflows.plan.file_sizes import FileSizes
from fpqcli.workflows.plan.knapsack import Option
from fpqcli.workflows.quantize import compressed_tensors
from fpqcli.workflows.quantize.layers import find_layers

_MAX_POINTS = 256


@dataclass(kw_only=True)
class PlanReport(CommandReport):
    #: The dtypes of the matrices that have no row, by name.
    unplanned: dict[str, str]


@dataclass(frozen=True)
class Goal:
    budget: Budget
    weight_only: bool = False


class _Point(NamedTuple):
    #: Of the planned layers in memory, with GEMM padding.
    total_bytes: int
    #: Of all the weight files.
    model_bytes: int
    damage: float


def plan_report(
    checkpoint: Checkpoint,
    selection: Selection,
    dump: Dump,
    goal: Goal,
    threads: int | None = None,
    progress: Progress = lambda *_: None,
) -> PlanReport:
    layers = find_layers(checkpoint, selection)
    layers.require_any(checkpoint.label)
    candidates = Candidates(checkpoint, selection, dump)
    layers.keep_unquantized_if(candidates.obstacle)
    layers.require_any(checkpoint.label)
    units = layers.units
    offered = list(map(candidates.names, units))
    if all(len(names) == 1 for names in offered):
        message = "each layer has one candidate. Offer more, as with --format nvfp4,mxfp8."
        layers.findings.append(Finding("no-choice", "warning", None, message))

    def table(size: Callable[[TensorInfo, str], int]) -> list[list[int]]:
        pairs = zip(units, offered, strict=True)
        return [[sum(size(t, name) for t in unit) for name in names] for unit, names in pairs]

    files = FileSizes(checkpoint, goal.weight_only)
    padded = table(lambda tensor, name: candidates.size(tensor, name).total_bytes)
    written = table(lambda tensor, name: files.of(tensor, name, candidates.is_input_first(tensor)))
    sizes = written if goal.budget.bits is None else padded
    planned = {tensor for unit in units for tensor in unit}
    for tensor in (t for unit in units for t in unit if t not in candidates.recordings):
        message = "no token of the dump reached this expert, so its damage counts as zero."
        layers.findings.append(Finding("not-in-dump", "warning", tensor.name, message))
    numel, other = sum(tensor.numel for tensor in planned), files.besides(planned)
    goal.budget.require(sum(map(min, sizes)), numel, other)

    backend = host_backend(Compute("cpu", None, threads), layers.findings)
    trials = [t for unit in units for t in candidates.trials(unit, goal.weight_only, backend)]
    sums = measure_outputs(
        trials, dump.backward_passes, backend, threads, layers.findings, progress
    )
    dump.confirm_unchanged()
    measure, damages = predicted_damages(trials, sums, layers.findings)
    items = [
        [
            Option(size, sum(damages.get((tensor, name), 0.0) for tensor in unit))
            for name, size in zip(names, own_sizes, strict=True)
        ]
        for unit, names, own_sizes in zip(units, offered, sizes, strict=True)
    ]
    choice = knapsack.choose(items, goal.budget.layer_bytes(numel, other))
    formats = {t: names[n] for u, names, n in zip(units, offered, choice, strict=True) for t in u}
    rows = [
        candidates.row(tensor, formats[tensor], damages.get((tensor, formats[tensor]), 0.0))
        for tensor in checkpoint.tensors
        if tensor in formats
    ]
    totals = size_totals(rows)
    for total, group in zip(totals, grouped(rows, format_and_orientation).values(), strict=True):
        total["damage"] = sum(row["damage"] for row in group)
    in_memory, on_disk = (sum(map(list.__getitem__, own, choice)) for own in (padded, written))
    chosen = _Point(in_memory, on_disk + other, sum(row["damage"] for row in rows))
    points = map(
        _Point,
        knapsack.frontier_sizes(items, padded),
        (size + other for size in knapsack.frontier_sizes(items, written)),
        (point.damage for point in knapsack.frontier(items)),
    )
    return PlanReport(
        command="plan",
        source=checkpoint.label,
        backend=backend.name,
        rows=rows,
        totals=totals,
        columns=list(rows[0]),
        skipped=layers.skipped,
        findings=layers.findings + _unwritable(rows),
        extra={
            "damage_measure": measure,
            "weight_only": goal.weight_only,
            "tradeoff": _tradeoff(list(points), chosen, numel),
        },
        unplanned={
            t.name: t.dtype
            for t in checkpoint.tensors
            if t not in planned and len(t.shape or ()) > 1 and t.dtype in HIGH_PRECISION
        },
    )


def _tradeoff(points: list[_Point], chosen: _Point, numel: int) -> list[Row]:
    step = -(-len(points) // _MAX_POINTS)
    shown = {point.total_bytes: point for point in (*points[::step], points[-1], chosen)}
    return [
        {"bits_per_element": 8 * size / numel} | point._asdict() | {"chosen": point is chosen}
        for size, point in sorted(shown.items())
    ]


def _unwritable(rows: Sequence[Row]) -> list[Finding]:
    names = dict.fromkeys(row["format"] for row in rows if row["format"] not in BITS)
    kinds = [name for name in names if not compressed_tensors.can_hold(parse_format(name))]
    kinds += ["Conv1D layers"] * any(row["orientation"] == "columnwise" for row in rows)
    message = f"`fpq quantize` cannot write {', '.join(kinds)}, which compressed-tensors lacks."
    return [Finding("not-writable", "warning", None, message)] if kinds else []
