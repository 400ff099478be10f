"""The part of `fpq eval` that needs torch: it builds the variants, runs them and reports."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.findings import Finding
from fpqcli.models.streaming import tokens as token_sources
from fpqcli.models.streaming.comparing import TokenFigures, compare
from fpqcli.models.streaming.model import StreamedModel, streamed_models
from fpqcli.models.streaming.variants import Variant
from fpqcli.quantizing.assignment import assign
from fpqcli.results.report import CommandReport
from fpqcli.runtime.progress import Stages
from fpqcli.settings.rules import Selection
from fpqcli.workflows.evaluate import figures
from fpqcli.workflows.evaluate.request import EvalRequest
from fpqcli.workflows.evaluate.simulated import Simulation, selections_of
from fpqcli.workflows.evaluate.stored import stored_variant
from fpqcli.workflows.evaluate.text import chosen_tokens


def evaluation(
    request: EvalRequest, original: Checkpoint, stored: Checkpoint | None, stage: Stages
) -> CommandReport:
    """Everything that can be refused is, before the first block runs."""
    findings = [*original.findings, *(stored.findings if stored else ())]
    plain = Variant.plain(original)
    # The noise floor is the original in bf16 against itself in fp32.
    other = "bfloat16" if request.arithmetic == "float32" else "float32"
    wanted = [(plain, request.arithmetic), (plain, other)]
    if stored:
        wanted.append(
            (stored_variant(stored, original, request.weight_only, findings), request.arithmetic)
        )
    reference, twin, *variants = streamed_models(wanted, request.compute.device)
    selections = selections_of(request.selection, stored is not None)
    tokens, text = chosen_tokens(request, reference, request.steps, stage, findings)
    digest, ranks = text["sha256"], request.compute.ranks
    request.gate.require_fit([*(model.variant.name for model in variants), *selections], digest)
    with ExitStack() as scratch:
        variants += _simulated(request, reference, selections, stage, scratch, findings)
        with stage("ran", "blocks") as progress:
            own = tokens.tensor_split(ranks.size)[ranks.rank]
            found, floor = compare(
                [reference, *variants], None if ranks.rank else twin, own, progress
            )
    parts = zip(found, *ranks.gather(found, [digest, len(variants)]), strict=True)
    exact, *outcomes = map(TokenFigures.joined, parts)

    rows = [
        figures.model_row(model, outcome, exact)
        for model, outcome in zip(variants, outcomes, strict=True)
    ]
    layers = [
        row for pair in zip(variants, outcomes, strict=True) for row in figures.layer_rows(*pair)
    ]
    sound = {
        r["variant"]: outcome
        for r, outcome in zip(rows, outcomes, strict=True)
        if r["kl_mean"] is not None
    }
    pairs, decode = list(figures.comparisons(sound)), token_sources.decoder_of(original.label)
    worst = [
        r
        for n, outcome in sound.items()
        for r in figures.worst_tokens(n, outcome, exact, tokens.numpy(), decode)
    ]
    findings += figures.findings_of(rows, layers, pairs)
    return CommandReport(
        command="eval",
        source=(stored or original).label,
        backend="cpu" if reference.context.device == "cpu" else "triton",
        rows=rows,
        rows_key="models",
        totals=[],
        columns=list(rows[0]),
        skipped=[],
        findings=list(dict.fromkeys(findings)),
        extra={"reference": original.label, "text": text, "dtype": request.arithmetic}
        | {"method": request.chosen_method.name, "noise_floor_kl": floor, "comparisons": pairs}
        | {"layers": layers, "worst_tokens": worst},
        inputs=[original, *filter(None, [stored])],
    )


def _simulated(
    request: EvalRequest,
    reference: StreamedModel,
    selections: dict[str, Selection],
    stage: Stages,
    scratch: ExitStack,
    findings: list[Finding],
) -> Iterator[StreamedModel]:
    checkpoint, context = reference.variant.checkpoint, reference.context
    for name, selection in selections.items():
        assignment = assign(
            checkpoint,
            selection,
            request.chosen_method,
            request.inputs,
            weight_only=request.is_weight_only,
            simulated=True,
        )
        folder = Path(scratch.enter_context(TemporaryDirectory(prefix="fpq-")))
        request.run_calibration(assignment, folder, stage)
        simulation = Simulation(assignment)
        yield StreamedModel(simulation.variant(name), context.dtype, context.device, context.cache)
        simulation.require_all_used()
        findings += assignment.layers.findings
