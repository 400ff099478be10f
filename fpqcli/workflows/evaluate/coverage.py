"""What a run of `fpq eval` does not show, however low its KL divergence is."""

from dataclasses import replace

from fpqcli.checkpoints.input_scales import input_scales
from fpqcli.checkpoints.tensors import Checkpoint, text_config
from fpqcli.engines import roles
from fpqcli.findings import Finding
from fpqcli.judging.changed_setting import changed_settings
from fpqcli.judging.changed_tokenizer import changed_tokenizer
from fpqcli.judging.review import Review
from fpqcli.judging.whole_model import QUANTIZED_REFERENCE
from fpqcli.settings.rules import Selection

_QUANTIZED = "the reference is quantized too, so the figures leave out the damage that it has."


def beyond_the_run(
    checkpoint: Checkpoint, original: Checkpoint, selection: Selection, weight_only: bool
) -> Review:
    """Reviews a stored checkpoint. A simulation has its original's settings and tokenizer."""
    # `--tensor` chooses the layers of a simulation, and says nothing of the stored checkpoint.
    selection = replace(selection, include=())
    review = changed_settings(checkpoint, original, selection)
    # The model runs by its own settings, so the figures judge them, but only up to `--length`.
    changed = [finding.name or "" for finding in review.findings if finding.severity == "error"]
    review.leave_out(changed, "on a longer text")
    review.findings = [
        replace(f, severity="warning", message=f.message.partition(" That changes")[0])
        for f in review.findings
    ]
    review.add(changed_tokenizer(checkpoint, original, selection))
    if any(tensor.copies for tensor in original.tensors):
        review.findings.append(Finding("quantized-reference", "warning", None, _QUANTIZED))
        review.not_checked.append(QUANTIZED_REFERENCE)
    names, config = (t.name for t in checkpoint.tensors), text_config(checkpoint.archive)
    idle = [name for name in names if roles.is_tower(name) or roles.is_draft(name, config)]
    review.leave_out(idle, "which text does not run")
    if weight_only and input_scales(checkpoint) and checkpoint.container != "gguf":
        review.not_checked.append("its input scales, since --weight-only leaves them out")
    return review
