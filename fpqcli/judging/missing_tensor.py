"""A tensor of the original is absent from the checkpoint, or has another shape there."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from fpqcli.checkpoints.containers.archive import Archive
from fpqcli.checkpoints.pairing import Reference
from fpqcli.checkpoints.tensors import TensorInfo, text_config
from fpqcli.engines import roles
from fpqcli.engines.high_precision import has_tied_head
from fpqcli.findings import Finding, Severity
from fpqcli.settings.rules import Selection

#: Buffers that a model works out for itself, and that older files happen to hold.
_DERIVED = re.compile(r"(inv_freq|position_ids|\.attn\.(masked_)?bias|(cos|sin)_cached)$")
_LAYER = re.compile(r"(?<![^.])[0-9]+(?=\.)")
_WHOLE_FILES = ("model.safetensors", "consolidated.safetensors", "pytorch_model.bin")


def is_whole_model(archive: Archive) -> bool:
    """Whether an archive is all of a model, and not one shard or an adapter beside it."""
    if archive.has_index or len(archive.files) > 1:
        return not archive.index_faults
    return any(PurePosixPath(file.label).name in _WHOLE_FILES for file in archive.files)


def missing_tensors(reference: Reference, selection: Selection) -> Iterator[Finding]:
    """Reports them as errors, unless they may have been left out or renamed on purpose."""
    checkpoint, unpaired = reference.checkpoint, set()
    for tensor in reference.own.values():
        if reference.originals(tensor):
            continue
        if source := reference.index.named(tensor.name):
            yield from _about_shape(tensor, source) if selection.takes(tensor.name) else ()
        else:
            unpaired.add(_layer_of(tensor.name))
    unpaired |= {_layer_of(t.name) for t in checkpoint.tensors if t.kind == "unsupported"}
    archives = [archive for _, archive in checkpoint.archives]
    depth = text_config(archives[0]).get("num_hidden_layers")
    is_whole = all(map(is_whole_model, archives))
    for tensor in reference.left_over():
        name, layer = tensor.name, _layer_of(tensor.name)
        skipped = selection.why_not(tensor, selection.settings(name), any_axes=True)
        is_tied = roles.is_head(name) and has_tied_head(checkpoint) and _ties(reference)
        if skipped or is_tied or _DERIVED.search(name) or not selection.takes(name):
            continue
        # DeepSeek numbers its draft layer after the last of the model's own.
        is_extra = roles.is_draft(name) or (type(depth) is int and layer >= depth)
        is_dropped_tower = roles.is_tower(name) and not any(map(roles.is_tower, reference.own))
        if is_whole and not (is_extra or is_dropped_tower or layer in unpaired):
            message = "the original has it, and this does not. Export the model again, whole."
            yield Finding("missing-tensor", "error", name, message)
        else:
            yield Finding("unpaired-reference", "warning", name, "it is in the reference only.")


def _ties(reference: Reference) -> bool:
    """Whether the configuration allows a tied head. transformers' default is to tie it."""
    config = text_config(reference.checkpoint.archives[0][1])
    return bool(config.get("tie_word_embeddings", True))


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


def _layer_of(name: str) -> int:
    return int(found[0][:9]) if (found := _LAYER.search(name)) else -1
