"""`fpq plan`: a format for each linear layer, for the least predicted damage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fpq_kernels.backend import Backend
from fpq_kernels.formats import parse_format
from fpqcli.analysis.cases import Case
from fpqcli.analysis.engine import Compute, host_backend
from fpqcli.analysis.layers import knapsack
from fpqcli.analysis.layers.budget import Budget
from fpqcli.analysis.layers.knapsack import Option
from fpqcli.analysis.layers.output_error import Trial, measure_outputs
from fpqcli.analysis.layers.output_sums import OutputSums
from fpqcli.analysis.layers.units import Unit, find_layers, input_ranges, scale_sets, weight_range
from fpqcli.analysis.report import (
    Report,
    Row,
    format_and_orientation,
    grouped,
    identity,
    size_keys,
    size_totals,
)
from fpqcli.analysis.rules import Selection
from fpqcli.analysis.sizes import format_size
from fpqcli.analysis.stats import Progress
from fpqcli.checkpoints.containers.dtypes import BITS, HIGH_PRECISION
from fpqcli.checkpoints.dumps import Dump, Recording
from fpqcli.checkpoints.pairing import Original
from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import Checkpoint, Tensor, planes_of
from fpqcli.checkpoints.writing import compressed_tensors
from fpqcli.errors import FileError, FpqError
from fpqcli.findings import Finding

DEFAULT_CANDIDATES = ("nvfp4", "mxfp8")
_MAX_POINTS = 256


@dataclass(kw_only=True)
class PlanReport(Report):
    #: The dtypes of the matrices that have no row, by name.
    unplanned: dict[str, str]


@dataclass(frozen=True)
class Goal:
    budget: Budget
    weight_only: bool = False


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
    planner = _Planner(checkpoint, selection, dump)
    layers.leave_if(planner.obstacle)
    layers.require_any(checkpoint.label)
    units = layers.units
    candidates = list(map(planner.candidates, units))
    sizes = [
        [sum(planner.size(tensor, name).total_bytes for tensor in unit) for name in names]
        for unit, names in zip(units, candidates, strict=True)
    ]
    planned = {tensor for unit in units for tensor in unit}
    numel, other = sum(tensor.numel for tensor in planned), _other_bytes(checkpoint, planned)
    goal.budget.require(sum(map(min, sizes)), numel, other)

    backend = host_backend(Compute("cpu", None, threads), layers.findings)
    trials = [t for unit in units for t in planner.trials(unit, goal.weight_only, backend)]
    sums = measure_outputs(
        trials, dump.backward_passes, backend, threads, layers.findings, progress
    )
    dump.confirm_unchanged()
    measure, damages = _damages(trials, sums, layers.findings)
    items = [
        [
            Option(size, sum(damages.get((tensor, name), 0.0) for tensor in unit))
            for name, size in zip(names, own_sizes, strict=True)
        ]
        for unit, names, own_sizes in zip(units, candidates, sizes, strict=True)
    ]
    choice = knapsack.choose(items, goal.budget.layer_bytes(numel, other))
    formats = {
        t: names[n] for u, names, n in zip(units, candidates, choice, strict=True) for t in u
    }
    rows = [
        planner.row(tensor, formats[tensor], damages.get((tensor, formats[tensor]), 0.0))
        for tensor in checkpoint.tensors
        if tensor in formats
    ]
    totals = size_totals(rows)
    for total, group in zip(totals, grouped(rows, format_and_orientation).values(), strict=True):
        total["damage"] = sum(row["damage"] for row in group)
    chosen = Option(*(sum(row[key] for row in rows) for key in ("total_bytes", "damage")))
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
            "tradeoff": _tradeoff(knapsack.frontier(items), chosen, numel, other),
        },
        unplanned={
            t.name: t.dtype
            for t in checkpoint.tensors
            if t not in planned and len(t.shape or ()) > 1 and t.dtype in HIGH_PRECISION
        },
    )


class _Planner:
    def __init__(self, checkpoint: Checkpoint, selection: Selection, dump: Dump) -> None:
        self.source, self.selection = checkpoint.label, selection
        self.recordings: dict[Tensor, Recording] = dump.recordings(checkpoint.tensors, self.source)

    def obstacle(self, unit: Unit) -> str | None:
        if not input_ranges(unit, self.input_amax):
            return "not in the dump"
        if all(name in BITS for name in self.candidates(unit)):
            return "no candidate fits: its inputs are not a whole number of blocks"
        return None

    def input_amax(self, tensor: Tensor) -> float | None:
        return self.recordings[tensor].amax if tensor in self.recordings else None

    def is_input_first(self, tensor: Tensor) -> bool:
        return tensor in self.recordings and self.recordings[tensor].input_first

    def candidates(self, unit: Unit) -> list[str]:
        asked = [self.selection.settings(t.name).formats or DEFAULT_CANDIDATES for t in unit]
        shared = [name for name in asked[0] if all(name in own for own in asked)]
        if not shared:
            problem = f"{unit[0].name} and the layers fused with it have no format in common"
            raise FileError(self.source, f"{problem}. Give them the same rule.")
        for name in shared:
            if name in BITS and name not in HIGH_PRECISION:
                raise FpqError(f"{name} is no candidate: give a format with scales, or bfloat16.")
        widths = {tensor.view.matrix[not self.is_input_first(tensor)] for tensor in unit}
        return [
            name
            for name in shared
            if name in BITS or not any(w % (parse_format(name).block_cols or 1) for w in widths)
        ]

    def size(self, tensor: Tensor, name: str) -> Size:
        if name in BITS:
            return Size(tensor.nbytes)
        return format_size(parse_format(name), tensor.view.matrix, self.is_input_first(tensor))

    def row(self, tensor: Tensor, name: str, damage: float) -> Row:
        """A plain dtype leaves a layer as it is, whichever dtype that is."""
        shown, columnwise = tensor.dtype, False
        if name not in BITS:
            shown, columnwise = name, self.is_input_first(tensor)
        row = identity(tensor, tensor.dtype, shown, columnwise, "simulated")
        return row | size_keys(self.size(tensor, name), tensor.numel) | {"damage": damage}

    def trials(self, unit: Unit, weight_only: bool, backend: Backend[Any]) -> list[Trial]:
        """With the tensor scales and input scales that `fpq quantize` would write."""
        formats = [parse_format(name) for name in self.candidates(unit) if name not in BITS]
        ranges, trials = input_ranges(unit, self.input_amax), []
        for tensors in scale_sets(unit):
            amax = weight_range(tensors, backend, self.source)
            for tensor in filter(self.recordings.__contains__, tensors):
                assert tensor.values is not None
                basis = Original(planes_of(tensor.values, tensor.view), tensor.dtype)
                cases = [
                    Case(
                        *(tensor, fmt, self.is_input_first(tensor), "simulated", basis),
                        amax=amax if fmt.has_one_amax and not fmt.rht else None,
                    )
                    for fmt in formats
                ]
                recording = self.recordings[tensor]
                trials.append(Trial(cases, recording, None if weight_only else ranges[tensor]))
        return trials


def _damages(
    trials: Sequence[Trial], sums: dict[Case, OutputSums], findings: list[Finding]
) -> tuple[str, dict[tuple[Tensor, str], float]]:
    """The name of the measure, and its value for each layer and format."""
    lacking = [t.cases[0].tensor.name for t in trials if not t.recording.has_gradients]
    # Gradients that are all zero say nothing either.
    blind = any(s.error for s in sums.values()) and not any(s.damage for s in sums.values())
    if not (lacking or blind):
        return "sensitivity", {(c.tensor, c.format.name): found.damage for c, found in sums.items()}
    where = f" for {lacking[0]}" if 0 < len(lacking) < len(trials) else ""
    message = (
        f"the dump has no gradients{where}, so the plan rests on output error, which predicts "
        "damage less well. Capture a backward pass too."
    )
    findings.append(Finding("no-gradients", "warning", None, message))
    most = max(trial.recording.tokens for trial in trials)
    return "output_error", {
        (case.tensor, case.format.name): found.error / found.signal * trial.recording.tokens / most
        for trial in trials
        for case in trial.cases
        if (found := sums[case]).signal
    }


def _other_bytes(checkpoint: Checkpoint, planned: set[Tensor]) -> int:
    """What the weight files hold besides the planned layers' data and scales, at most."""
    kept = sum(tensor.nbytes for tensor in checkpoint.tensors if tensor not in planned)
    described = ((tensor.name, tensor in planned) for tensor in checkpoint.tensors)
    return kept + compressed_tensors.overhead_bytes(described, checkpoint.file_count)


def _tradeoff(points: list[Option], chosen: Option, numel: int, other: int) -> list[Row]:
    step = -(-len(points) // _MAX_POINTS)
    shown = {point.size: point for point in (*points[::step], points[-1], chosen)}
    return [
        {
            "bits_per_element": 8 * size / numel,
            "total_bytes": size,
            "model_bytes": size + other,
            "damage": point.damage,
            "chosen": size == chosen.size,
        }
        for size, point in sorted(shown.items())
    ]


def _unwritable(rows: Sequence[Row]) -> list[Finding]:
    names = dict.fromkeys(row["format"] for row in rows if row["format"] not in BITS)
    kinds = [name for name in names if not compressed_tensors.can_hold(parse_format(name))]
    kinds += ["Conv1D layers"] * any(row["orientation"] == "columnwise" for row in rows)
    message = f"`fpq quantize` cannot write {', '.join(kinds)}, which compressed-tensors lacks."
    return [Finding("not-writable", "warning", None, message)] if kinds else []
