"""`fpq eval` opens the model and its original, has them run, and judges the result."""

from fpqcli.errors import FileError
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
    is_quantized = any(
        tensor.copies or tensor.kind == "unsupported" for tensor in checkpoint.tensors
    )
    original = None
    if is_quantized or request.reference is not None:
        original = request.open_reference(request.reference, checkpoint)
        if original is None:
            raise FileError(
                checkpoint.label, "it is quantized. Pass its original with --reference MODEL."
            )

    require_other_reference(checkpoint, original)
    review = beyond_the_run(checkpoint, original, request.selection, request.weight_only)

    from fpqcli.workflows.evaluate.running import evaluation

    report = evaluation(request, original or checkpoint, checkpoint if original else None, stage)
    report.confirm_unchanged()
    report.findings += review.findings
    apply_gate(report, request.gate, review.not_checked)
    return report
