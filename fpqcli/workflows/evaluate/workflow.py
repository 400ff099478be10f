"""`fpq eval` opens the model and its original, has them run, and judges the result."""

from collections.abc import Sequence
from dataclasses import replace

from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.errors import FileError
from fpqcli.judging.review import Review
from fpqcli.judging.whole_model import require_other_reference
from fpqcli.results.report import CommandReport
from fpqcli.runtime.progress import Stages, silently
from fpqcli.workflows.evaluate.coverage import beyond_the_run
from fpqcli.workflows.evaluate.gate import apply_gate
from fpqcli.workflows.evaluate.request import EvalRequest


def run_eval(request: EvalRequest, stage: Stages = silently) -> CommandReport:
    """A model with a reference is run as it is stored. Formats are simulated on the original."""
    checkpoint = request.open(request.path, request.stored_scale_layout)
    if request.train:
        from fpqcli.workflows.evaluate.training import training_report  # It imports torch.

        return training_report(request, checkpoint, stage)
    checkpoints = [
        checkpoint,
        *(request.open(p, request.stored_scale_layout) for p in request.others),
    ]
    original, review = _original(request, checkpoints), Review()
    stored = dict(zip(request.stored_names, checkpoints, strict=True)) if original else {}
    original = original or checkpoint
    for name, each in stored.items():
        require_other_reference(each, original)
        own = beyond_the_run(each, original, request.selection, request.weight_only)
        review.add(_about(name, own) if request.others else own)

    from fpqcli.workflows.evaluate.running import evaluation  # It imports torch.

    report = evaluation(request, original, stored, stage, review)
    report.confirm_unchanged()
    report.findings += review.findings
    apply_gate(report, request.gate, review.not_checked)
    return report


def _original(request: EvalRequest, checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """The reference, or None if the one checkpoint is itself the original of simulations."""
    first = checkpoints[0]
    is_quantized = any(tensor.copies or tensor.kind == "unsupported" for tensor in first.tensors)
    if not (is_quantized or request.others or request.reference is not None):
        return first if request.server else None
    if (original := request.open_reference(request.reference, first)) is None:
        problem = (
            "it is quantized" if is_quantized else "several checkpoints are run as they are stored"
        )
        raise FileError(first.label, f"{problem}. Pass its original with --reference MODEL.")
    return original


def _about(name: str, review: Review) -> Review:
    """Says which of several checkpoints a review is of."""
    findings = [replace(f, message=f"in {name}, {f.message}") for f in review.findings]
    return Review(findings, [f"{phrase}, in {name}" for phrase in review.not_checked])
