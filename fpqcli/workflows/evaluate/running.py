"""The part of `fpq eval` that needs torch: it builds the variants, runs them and reports."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from fpqcli.checkpoints.layouts.pool import table
from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.findings import Finding
from fpqcli.judging.review import Review
from fpqcli.models.streaming.comparing import TokenFigures, compare
from fpqcli.models.streaming.model import StreamedModel, streamed_models
from fpqcli.models.streaming.tokens import decoder_of
from fpqcli.models.streaming.variants import Variant
from fpqcli.models.text.sequences import Ids, runs_in
from fpqcli.quantizing.assignment import Assignment
from fpqcli.quantizing.provenance import recorded
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import SERVED, Row
from fpqcli.runtime.progress import Stages
from fpqcli.workflows.evaluate import figures, shares
from fpqcli.workflows.evaluate.request import EvalRequest
from fpqcli.workflows.evaluate.served import continuations, judge_served
from fpqcli.workflows.evaluate.simulated import simulations, wanted_simulations
from fpqcli.workflows.evaluate.stored import stored_variants
from fpqcli.workflows.evaluate.text import chosen_tokens

#: Two texts are the same in part if this share of one's runs of this many tokens are in the other.
_SHARED_SHARE, _RUN_TOKENS = 0.5, 32
_CALIBRATION_TEXT = "it was calibrated on this text, which flatters it. Judge it on another."


def evaluation(
    request: EvalRequest,
    original: Checkpoint,
    stored: Mapping[str, Checkpoint],
    stage: Stages,
    review: Review,
) -> CommandReport:
    """Everything that can be refused is, before the first block runs. It adds to `review`."""
    findings = [finding for each in (original, *stored.values()) for finding in each.findings]
    wanted = wanted_simulations(request, bool(stored))
    # The noise floor is the original in bf16 against itself in fp32.
    other = "bfloat16" if request.arithmetic == "float32" else "float32"
    plain = Variant.plain(original)
    reference, twin = streamed_models(
        [(plain, request.arithmetic), (plain, other)], request.compute.device
    )
    variants = [
        reference.with_variant(variant)
        for name, each in stored.items()
        for variant in stored_variants(
            f"./{name}" if name in wanted else name, each, original, request, findings
        )
    ]
    tokens, text = chosen_tokens(request, reference, request.steps, stage, findings)
    names = [*(model.variant.name for model in variants), *wanted, *[SERVED] * bool(request.engine)]
    request.gate.require_fit(names, text["sha256"])
    ranks, replies = request.compute.ranks, None
    if request.engine and ranks.rank == 0:
        replies = continuations(request.engine, reference, tokens, request.seed, stage, review)
    flattered = [m.variant.name for m in variants if _was_calibrated_on(m, request, text["sha256"])]
    with ExitStack() as scratch:
        for model, assignment in simulations(request, wanted, reference, stage, scratch):
            variants.append(model)
            findings += assignment.layers.findings
            flattered += [model.variant.name] * _overlaps(tokens, request, assignment)
        with stage("ran", "blocks") as progress:
            own = np.array_split(tokens, ranks.size)[ranks.rank]
            found, floor = compare(
                [reference, *variants], None if ranks.rank else twin, own, progress, request.explain
            )
    findings += (
        Finding("calibration-text", "warning", name, _CALIBRATION_TEXT) for name in flattered
    )
    parts = zip(found, *ranks.gather(found, [text["sha256"], *names]), strict=True)
    exact, *outcomes = map(TokenFigures.joined, parts)
    rows = [figures.model_row(*pair, exact) for pair in zip(variants, outcomes, strict=True)]
    methods = dict.fromkeys(row["method"] for row in rows if row["variant"] in wanted)
    extra: dict[str, Any] = {
        "reference": original.label,
        "text": text,
        "dtype": request.arithmetic,
        "noise_floor_kl": floor,
    }
    extra["method"] = ",".join(filter(None, methods)) or "nearest"
    extra |= _details(reference, variants, rows, outcomes, exact, tokens)
    findings += figures.findings_of(rows, extra["layers"], extra["comparisons"])
    if request.explain:
        extra |= shares.explanation(reference, rows, outcomes, findings)
    if replies:
        served = judge_served(
            reference, variants[0], tokens, outcomes[0], floor, replies, stage, review
        )
        rows.append(dict.fromkeys(rows[0]) | served.row)
        extra |= {
            "server": served.summary,
            "comparisons": [*extra["comparisons"], *served.comparisons],
        }
    return CommandReport(
        command="eval",
        source=original.label if len(stored) != 1 else next(iter(stored.values())).label,
        backend="cpu" if reference.context.device == "cpu" else "triton",
        rows=rows,
        rows_key="models",
        totals=[],
        columns=list(rows[0]),
        skipped=[],
        findings=list(dict.fromkeys(findings)),
        extra=extra,
        inputs=[original, *stored.values()],
    )


def _details(
    reference: StreamedModel,
    variants: Sequence[StreamedModel],
    rows: Sequence[Row],
    outcomes: Sequence[TokenFigures],
    exact: TokenFigures,
    tokens: Ids,
) -> dict[str, Any]:
    decode, pairs = decoder_of(reference.label), list(zip(variants, outcomes, strict=True))
    sound = {
        r["variant"]: own for r, own in zip(rows, outcomes, strict=True) if r["kl_mean"] is not None
    }
    return {
        "comparisons": list(figures.comparisons({name: own.kl for name, own in sound.items()})),
        "layers": [row for pair in pairs for row in figures.layer_rows(*pair)],
        "positions": [row for pair in sound.items() for row in figures.position_rows(*pair)],
        "worst_tokens": [
            row
            for pair in sound.items()
            for row in figures.worst_tokens(*pair, exact, tokens, decode)
        ],
    }


def _was_calibrated_on(model: StreamedModel, request: EvalRequest, digest: str) -> bool:
    record = table(recorded(model.variant.checkpoint).get("calibration"))
    is_same_text = request.text is not None and record.get("text_sha256") == request.text.digest
    return is_same_text or record.get("sha256") == digest


def _overlaps(tokens: Ids, request: EvalRequest, assignment: Assignment) -> bool:
    if (calibration := assignment.calibration_ids) is None:
        return False
    ours, theirs = runs_in(tokens, _RUN_TOKENS), runs_in(calibration, _RUN_TOKENS)
    digests = {text and text.digest for text in (request.text, assignment.inputs.text)}
    is_same = len(digests) == 1 and None not in digests
    return is_same or len(ours & theirs) > _SHARED_SHARE * min(len(ours), len(theirs))
