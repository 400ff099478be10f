"""A tensor of the original is absent from the checkpoint, or has another shape there."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from fpqcli.checkpoints.containers.archive import Archive
from fpqcli.checkpoints.numbering import layer_number
from fpqcli.checkpoints.pairing import Reference
from fpqcli.checkpoints.tensors import TensorInfo, text_config
from fpqcli.engines import roles
from fpqcli.engines.high_precision import has_tied_head
from fpqcli.findings import Finding, Severity
from fpqcli.judging.review import Review
from fpqcli.settings.rules import Selection

_WHOLE_FILES = ("model.safetensors", "consolidated.safetensors", "pytorch_model.bin")


def is_whole_model(archive: Archive) -> bool:
    """Whether an archive is all of a model, and not one shard or an adapter beside it."""
    if archive.has_index or len(archive.files) > 1:
        return not archive.index_faults
    if archive.container == "gguf":
        return any(key.endswith(".block_count") for key in archive.metadata)
    return any(PurePosixPath(file.label).name in _WHOLE_FILES for file in archive.files)


def missing_tensors(reference: Reference, selection: Selection, must_be_whole: bool) -> Review:
    """Reports them, and lists those that only warn as not checked."""
    review = Review(list(_missing(reference, selection, must_be_whole)))
    names = [f.name for f in review.findings if f.name and f.code == "unpaired-reference"]
    review.leave_out(names, "which only the reference has")
    return review


def _missing(reference: Reference, selection: Selection, must_be_whole: bool) -> Iterator[Finding]:
    """Reports them as errors, unless they may have been left out or renamed on purpose."""
    checkpoint, unpaired = reference.checkpoint, set()
    for tensor in reference.own.values():
        if reference.originals(tensor) or roles.DERIVED.search(tensor.name):
            continue
        if source := reference.index.named(tensor.name):
            yield from _about_shape(tensor, source) if selection.takes(tensor.name) else ()
        else:
            unpaired.add(layer_number(tensor.name))
    unpaired |= {layer_number(t.name) for t in checkpoint.tensors if t.kind == "unsupported"}
    archives = [archive for _, archive in checkpoint.archives]
    config = text_config(reference.reference.archive) or text_config(archives[0])
    is_whole = must_be_whole or all(map(is_whole_model, archives))
    for tensor in reference.left_over():
        name, layer = tensor.name, layer_number(tensor.name)
        skipped = selection.why_not(tensor, selection.settings(name), any_axes=True)
        is_tied = roles.is_head(name) and _ties(reference)
        if skipped or is_tied or roles.DERIVED.search(name) or not selection.takes(name):
            continue
        is_extra = roles.is_draft(name, config)
        is_dropped_tower = roles.is_tower(name) and not any(map(roles.is_tower, reference.own))
        if is_whole and not (
            is_extra or is_dropped_tower or (layer in unpaired and not must_be_whole)
        ):
            message = "the original has it, and this does not. Export the model again, whole."
            yield Finding("missing-tensor", "error", name, message)
        else:
            yield Finding("unpaired-reference", "warning", name, "it is in the reference only.")


def _ties(reference: Reference) -> bool:
    """Whether the configuration allows a tied head. transformers' default is to tie it."""
    checkpoint = reference.checkpoint
    configured = reference.reference if checkpoint.container == "gguf" else checkpoint
    config = text_config(configured.archive)
    is_headless = checkpoint.container == "gguf" or has_tied_head(checkpoint)
    return is_headless and bool(config.get("tie_word_embeddings", True))


def _about_shape(tensor: TensorInfo, source: TensorInfo) -> Iterator[Finding]:
    ours, theirs = list(tensor.shape or ()), list(source.shape or ())
    if tensor.numel == source.numel:
        return  # Frameworks order the axes of a convolution differently.
    is_table = roles.is_embedding(tensor.name) or roles.is_head(tensor.name)
    is_padded = is_table and ours[1:] == theirs[1:] and ours > theirs
    severity: Severity = "warning" if is_padded else "error"
    message = (
        f"its shape is {ours}, but its original's is {theirs}. Check that the two belong together."
    )
    yield Finding("missing-tensor", severity, tensor.name, message)
