"""`fpq plan` chooses a format for each linear layer, for the least predicted damage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fpq_kernels.internal import parse_format
from fpqcli.checkpoints.containers.dtypes import BITS, HIGH_PRECISION
from fpqcli.checkpoints.dumps import HOW_TO_CAPTURE
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.output_error.products import measure_outputs
from fpqcli.quantizing.file_sizes import FileSizes
from fpqcli.quantizing.layers import find_layers
from fpqcli.quantizing.targets.target import Target
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, format_and_orientation, grouped, size_totals
from fpqcli.runtime.devices import host_backend
from fpqcli.runtime.progress import Stages, silently
from fpqcli.workflows.plan import knapsack
from fpqcli.workflows.plan.budget import Budget, parse_budget
from fpqcli.workflows.plan.candidates import Candidates, predicted_damages
from fpqcli.workflows.plan.knapsack import Option
from fpqcli.workflows.writing_request import CalibratingRequest

_MAX_POINTS = 256


@dataclass(kw_only=True)
class PlanReport(CommandReport):
    """A report with a row for each planned layer, and what writing it as rules needs."""

    #: The dtypes of the matrices that have no row, by name.
    unplanned: dict[str, str]
    #: For an expert's layer that the checkpoint stacks: the stack's name, and whether its blocks
    #: run down its columns.
    stack_of: dict[str, tuple[str, bool]]
    #: The words of the command that uses the plan, if it is being saved.
    next_command: list[str]
    #: The method that was asked for, if one was.
    asked_method: str | None


@dataclass(frozen=True, kw_only=True)
class PlanRequest(CalibratingRequest):
    """The options of `fpq plan`."""

    options = (
        "path calibrate column steps length dump bits size kl formats method weight_only engines "
        "tensors exclude rules output config device threads"
    )
    suffixes = (".toml", ".json", ".csv", ".html")

    bits: float | None = None
    size: str | None = None
    kl: float | None = None

    @cached_property
    def budget(self) -> Budget:
        """How large the plan may be."""
        if self.dump is None and self.calibrate is None:
            problem = (
                "weights alone cannot tell which layers matter, so plan needs --calibrate FILE "
                "or --dump DIR"
            )
            raise FpqError(f"{problem}. {HOW_TO_CAPTURE}")
        if self.kl is not None and self.calibrate is None:
            raise FpqError(
                "--kl needs --calibrate FILE, since a dump cannot predict a KL divergence."
            )
        return parse_budget(self.bits, self.size, self.kl)


class _Point(NamedTuple):
    #: Of the planned layers in memory, with GEMM padding.
    total_bytes: int
    #: Of all the weight files.
    model_bytes: int
    damage: float


def run_plan(request: PlanRequest, stage: Stages = silently) -> PlanReport:
    """Predicts each layer's damage in each format, and picks the least that fits the budget."""
    dump = request.inputs.dump
    layers = find_layers(source := request.open(request.path), request.selection)
    checkpoint, budget = layers.checkpoint, request.budget
    weight_only = request.is_weight_only or not layers.target.holds_activations
    layers.require_any(checkpoint.label)
    candidates = Candidates(
        layers, dump, request.chosen_method, weight_only, request.chosen_engines
    )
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

    files = FileSizes(checkpoint, layers.target, weight_only)
    padded = table(lambda tensor, name: candidates.size(tensor, name).total_bytes)
    written = table(lambda tensor, name: files.of(tensor, name, candidates.is_input_first(tensor)))
    sizes = written if budget.bits is None else padded
    planned = {tensor for unit in units for tensor in unit}
    for tensor in (t for unit in units for t in unit if dump and t not in candidates.recordings):
        message = "no token of the dump reached this expert, so its damage counts as zero."
        layers.findings.append(Finding("not-in-dump", "warning", tensor.name, message))
    numel, other = sum(tensor.numel for tensor in planned), files.besides(planned)
    budget.require(sum(map(min, sizes)), numel, other)

    backend = host_backend(request.compute, layers.findings)
    if dump:
        trials = [t for unit in units for t in candidates.trials(unit, backend)]
        with stage("multiplied", "pairs") as progress:
            sums = measure_outputs(
                trials, dump.backward_passes, backend, request.threads, layers.findings, progress
            )
        dump.confirm_unchanged()
        measure, damages = predicted_damages(trials, sums, layers.findings)
    else:
        from fpqcli.workflows.plan.from_text import kl_shares  # It imports torch.

        scaled = dict.fromkeys(name for names in offered for name in names if name not in BITS)
        takers = {
            name: [t for u, names in zip(units, offered, strict=True) if name in names for t in u]
            for name in scaled
        }
        measure, damages = (
            "kl",
            kl_shares(request, source, candidates, takers, stage, layers.findings),
        )

    def damage_of(tensor: TensorInfo, name: str) -> float:
        return 0.0 if name in BITS else damages.get((tensor, candidates.written(name).name), 0.0)

    items = [
        [
            Option(size, sum(damage_of(tensor, name) for tensor in unit))
            for name, size in zip(names, unit_sizes, strict=True)
        ]
        for unit, names, unit_sizes in zip(units, offered, sizes, strict=True)
    ]
    choice = _choice(items, budget, numel, other)
    formats = {t: names[n] for u, names, n in zip(units, offered, choice, strict=True) for t in u}
    rows = [
        candidates.row(tensor, formats[tensor], damage_of(tensor, formats[tensor]))
        for tensor in checkpoint.tensors
        if tensor in formats
    ]
    totals = size_totals(rows)
    for total, group in zip(totals, grouped(rows, format_and_orientation).values(), strict=True):
        total["damage"] = sum(row["damage"] for row in group)
    in_memory, on_disk = (sum(map(list.__getitem__, each, choice)) for each in (padded, written))
    chosen = _Point(in_memory, on_disk + other, sum(row["damage"] for row in rows))
    points = map(
        _Point,
        knapsack.frontier_sizes(items, padded),
        (size + other for size in knapsack.frontier_sizes(items, written)),
        (point.damage for point in knapsack.frontier(items)),
    )
    unwritable = _unwritable(rows, layers.target)
    return PlanReport(
        command="plan",
        source=checkpoint.label,
        backend=backend.name,
        rows=rows,
        totals=totals,
        columns=list(rows[0]),
        skipped=layers.skipped,
        findings=layers.findings + unwritable,
        inputs=[layers.stacked],
        stack_of={t.name: (s.tensor.name, s.input_first) for s in layers.stacks for t in s.layers},
        next_command=_next_command(request, checkpoint.label, not unwritable),
        asked_method=request.chosen_method.name if request.asked_methods else None,
        extra={
            "damage_measure": measure,
            "method": request.chosen_method.name,
            "weight_only": weight_only,
            "predicted_kl": None if dump else chosen.damage,
            "tradeoff": _tradeoff(list(points), chosen, numel, not dump),
        },
        unplanned={
            t.name: t.dtype
            for t in checkpoint.tensors
            if t not in planned and len(t.shape or ()) > 1 and t.dtype in HIGH_PRECISION
        },
    )


def _choice(items: knapsack.OptionLists, budget: Budget, numel: int, other_bytes: int) -> list[int]:
    if budget.kl is None:
        return knapsack.choose(items, budget.layer_bytes(numel, other_bytes))
    if (least := knapsack.frontier(items)[-1].damage) > budget.kl:
        problem = f"no choice of these formats has so low a KL. The least is {least:.3g}"
        raise FpqError(f"{problem}. Offer bfloat16 too, as with --format nvfp4,mxfp8,bfloat16.")
    return knapsack.smallest_within(items, budget.kl)


def _next_command(request: PlanRequest, source: str, writable: bool) -> list[str]:
    plans = [str(file) for file in request.output if file.suffix.lower() == ".toml"]
    words = ["fpq", "quantize" if writable else "stats", source, "--config", *plans[-1:]]
    if request.calibrate is not None:
        flags = {
            flag: getattr(request, flag) for flag in ("calibrate", "column", "steps", "length")
        }
        words += [
            word
            for flag, value in flags.items()
            if value and writable
            for word in (f"--{flag}", str(value))
        ]
    elif not request.is_weight_only or request.chosen_method.weighs_columns:
        words += ["--dump", str(request.dump)]
    words += [f"--engine={engine}" for engine in request.chosen_engines if writable]
    return words + ["--output", "DIR"] * writable if plans else []


def _tradeoff(points: list[_Point], chosen: _Point, numel: int, is_kl: bool) -> list[Row]:
    step = -(-len(points) // _MAX_POINTS)
    shown = {point.total_bytes: point for point in (*points[::step], points[-1], chosen)}
    return [
        {"bits_per_element": 8 * size / numel}
        | point._asdict()
        | {"predicted_kl": point.damage if is_kl else None, "chosen": point is chosen}
        for size, point in sorted(shown.items())
    ]


def _unwritable(rows: Sequence[Row], target: Target) -> list[Finding]:
    names = dict.fromkeys(row["format"] for row in rows if row["format"] not in BITS)
    kinds = [name for name in names if not target.can_hold(parse_format(name))]
    kinds += ["Conv1D layers"] * any(row["orientation"] == "columnwise" for row in rows)
    message = f"`fpq quantize` cannot write {', '.join(kinds)}, which {target.label} lacks."
    return [Finding("not-writable", "warning", None, message)] if kinds else []
