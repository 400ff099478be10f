"""Holds all of a model to account, beyond the quantized weights that a gate measures.

A model is all of its tensors, and the settings that change what it computes. Each gate runs these
rules, and shows on its first screen what they could not look at.
"""

import os
from collections.abc import Collection, Iterator
from typing import Any

from fpq_kernels.internal import Backend
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.input_scales import input_scales
from fpqcli.checkpoints.pairing import Reference
from fpqcli.checkpoints.scale_names import is_activation_scale, kv_scale_of
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.judging.bad_global_scale import bad_scale
from fpqcli.judging.changed_setting import changed_settings, has_settings
from fpqcli.judging.changed_tensor import PlainTensors, misfit_folds
from fpqcli.judging.changed_tokenizer import changed_tokenizer
from fpqcli.judging.input_range import against_norms
from fpqcli.judging.inverted_global_scale import inverted_input_scales
from fpqcli.judging.kv_range import kv_scale_faults
from fpqcli.judging.missing_tensor import missing_tensors
from fpqcli.judging.modules import modules_of
from fpqcli.judging.review import Review
from fpqcli.settings.rules import Selection

#: What only `fpq lint` looks at, for the other gates to say.
ENGINES_NOT_CHECKED = "how engines read it (fpq lint)"
QUANTIZED_REFERENCE = "the damage that the reference, which is quantized too, already has"


def review_model(
    checkpoint: Checkpoint,
    reference: Reference | None,
    selection: Selection,
    backend: Backend[Any],
    compared: Collection[TensorInfo],
    *,
    has_dump: bool = False,
    must_be_whole: bool = False,
) -> Review:
    """Reviews the scales of inputs and of the KV cache, and with a reference everything else.

    The caller has already held the tensors in `compared` to their originals. With `has_dump`, it
    holds input scales to recorded inputs. `must_be_whole` fails an absent tensor even in a file
    that may be one part of a model.
    """
    review = _stored_scales(checkpoint, backend, has_dump)
    review.findings = [f for f in review.findings if selection.covers(f.name or "")]
    taken = [tensor for tensor in checkpoint.tensors if selection.covers(tensor.name)]
    if reference is None:
        if any(has_settings(archive) for _, archive in checkpoint.archives) or any(
            t.copies and not t.values for t in taken
        ):
            review.not_checked.insert(
                0, "whether its tensors and settings are the original's (--reference)"
            )
    else:
        review.add(missing_tensors(reference, selection, must_be_whole))
        review.add(_values(reference, [t for t in taken if t not in compared]))
        review.findings += misfit_folds(reference, taken)
        review.add(settings_review(checkpoint, reference.reference, selection))
    review.leave_out([t.name for t in taken if t.kind == "unsupported"], "which fpq cannot read")
    if count := len(checkpoint.tensors) - len(taken):
        review.not_checked.append(f"{count:,} of its tensors, left out as asked")
    return review


def settings_review(checkpoint: Checkpoint, original: Checkpoint, selection: Selection) -> Review:
    """Compares the settings and the tokenizer with the original's."""
    review = changed_settings(checkpoint, original, selection)
    review.add(changed_tokenizer(checkpoint, original, selection))
    return review


def require_other_reference(checkpoint: Checkpoint, reference: Checkpoint | None) -> None:
    """Raises if a quantized checkpoint is its own reference, which would pass any damage."""
    if reference is None or not any(
        tensor.copies and not tensor.values for tensor in checkpoint.tensors
    ):
        return
    ours, theirs = (
        {os.path.realpath(file.label) for _, archive in side.archives for file in archive.files}
        for side in (checkpoint, reference)
    )
    if ours == theirs:
        problem = "it is quantized and is its own --reference, so no damage could show"
        raise FileError(checkpoint.label, f"{problem}. Pass the model that it was made from.")


def _stored_scales(checkpoint: Checkpoint, backend: Backend[Any], has_dump: bool) -> Review:
    review, inputs = Review(list(_unusable_scales(checkpoint))), input_scales(checkpoint)
    review.findings += inverted_input_scales(inputs.values())
    explained = {finding.name for finding in review.findings if finding.severity == "error"}
    for modules in modules_of(checkpoint):
        ranges = () if has_dump else against_norms(inputs, modules)
        review.findings += (finding for finding in ranges if finding.name not in explained)
        review.add(kv_scale_faults(modules, backend))
    kinds = ["input"] * bool(inputs and not has_dump)
    kinds += ["KV-cache"] * any(
        t.kind == "auxiliary" and kv_scale_of(t.name) is not None for t in checkpoint.tensors
    )
    if kinds:
        review.not_checked.append(f"its {' and '.join(kinds)} scales on real text (fpq eval)")
    return review


def _unusable_scales(checkpoint: Checkpoint) -> Iterator[Finding]:
    for tensor in checkpoint.tensors:
        if is_activation_scale(tensor) and tensor.dtype in HIGH_PRECISION and tensor.numel:
            yield from filter(
                None, [bad_scale(tensor.name, "this scale", tensor.arrays[0].floats())]
            )
        if (given := tensor.input_scale) and given.dtype in HIGH_PRECISION:
            yield from filter(None, [bad_scale(tensor.name, "its input scale", given.floats())])


def _values(reference: Reference, tensors: list[TensorInfo]) -> Review:
    """Compares the plain ones among these tensors, and lists the quantized ones."""
    review, plain = Review(), PlainTensors(reference)
    for tensor in tensors:
        review.findings += plain.changes(tensor)
    review.add(plain.gaps(tensors))
    review.leave_out([t.name for t in tensors if t.copies], "not compared with the original")
    if any(tensor.values is None for tensor in reference.used):
        review.not_checked.append(QUANTIZED_REFERENCE)
    return review
