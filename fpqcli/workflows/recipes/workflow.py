"""Sets up an emulation, or runs batches under several and reports. It needs torch."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.judging.model_limits import broken_limits, require_limits_apply
from fpqcli.models.emulating.comparing import Comparison
from fpqcli.models.emulating.emulation import Emulation
from fpqcli.models.module_names import stages_of
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row
from fpqcli.runtime.progress import Stages, silently
from fpqcli.runtime.ranks import ALONE, Ranks
from fpqcli.workflows.recipes import figures
from fpqcli.workflows.recipes.choosing import Choice
from fpqcli.workflows.recipes.request import CompareRequest, EmulateRequest

_NONFINITE = "it gives NaN or Inf where the exact model does not, so it has no figures."


def make_emulation(request: EmulateRequest, model: Any) -> Emulation:
    """Everything that can be refused is, before the model is touched."""
    choice = Choice(request, model)
    if len(choice.formats) > 1:
        raise FpqError('emulate takes one format or recipe, as in emulate(model, "nvfp4:train").')
    messages = [finding.message for finding in choice.findings]
    if choice.not_emulated:
        messages.append(f"emulate leaves these exact: {_listed(choice.not_emulated)}.")
    for message in messages:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return Emulation(choice.quantized().taps, next(iter(choice.formats.values())), request.seed)


def run_comparison(
    request: CompareRequest,
    model: Any,
    loss_of: Callable[[Any], Any],
    batches: Iterable[Any],
    stage: Stages = silently,
    ranks: Ranks = ALONE,
) -> CommandReport:
    """Runs every batch exactly and under each recipe. `ranks` divide the recipes."""
    if not callable(loss_of):
        raise FpqError(f"loss_of must be a function from a batch to its loss, not {loss_of!r}.")
    choice, held = Choice(request, model), list(batches)
    if not held:
        raise FpqError("there are no batches. Has their iterator already been used?")
    if not any(choice.formats.values()):
        raise FpqError("no recipe quantizes any layer. Check the formats and the rules' patterns.")
    require_limits_apply(request.recipe_limits, names := list(choice.formats))
    found: dict[str, tuple[Row, list[Row]]] = {}
    with Emulation(choice.layers.taps, {}, request.seed) as emulation:
        for formats in choice.formats.values():
            emulation.use(formats)
        comparison = Comparison(stages_of(model), emulation, loss_of)
        for name in names[ranks.rank :: ranks.size]:
            with stage(f"ran {name} on", "batches") as progress:
                sums = comparison.sums_of(choice.formats[name], held, progress)
            if not (
                math.isfinite(sums.losses[:, 0].sum()) and math.isfinite(sums.summed[:, 0].sum())
            ):
                raise FpqError(
                    "the exact loss or its gradient is NaN or Inf, so there is nothing to "
                    "compare with."
                )
            layers = figures.layer_rows(name, [gemm.name for gemm in emulation.gemms], sums)
            found[name] = figures.recipe_row(name, sums), layers
        idle = emulation.take_idle()
    for part in ranks.gather(found, names):
        found |= part
    rows = [found[name][0] for name in names]
    gaps = {"which stay exact": choice.not_emulated, "which no batch called": idle}
    not_checked = [f"{_listed(layers)}, {why}" for why, layers in gaps.items() if layers]
    findings = [
        Finding("nonfinite", "error", r["recipe"], _NONFINITE)
        for r in rows
        if r["loss_gap"] is None
    ]
    findings += (
        Finding("not-emulated", "warning", None, f"the figures leave out {gap}.")
        for gap in not_checked
    )
    report = CommandReport(
        command="eval",
        source=type(stages_of(model)[0]).__name__,
        rows=rows,
        rows_key="recipes",
        totals=[],
        columns=list(rows[0]),
        skipped=[],
        findings=findings + choice.findings,
        extra={
            "layers": [layer for name in names for layer in found[name][1]],
            "rules": [rule for name in names for rule in figures.rule_rows(*found[name])],
        },
    )
    failures = [f for row in rows for f in broken_limits(row, request.recipe_limits, "loss_gap")]
    if request.recipe_limits or any(row["loss_gap"] is None for row in rows):
        report.conclude(failures, not_checked)
        for row in rows:
            row["passed"] = all(failure.name != row["recipe"] for failure in report.failures)
    return report


def _listed(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)
