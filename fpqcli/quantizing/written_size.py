"""The size of the checkpoint that `fpq quantize` would write, without `--dump`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fpqcli.checkpoints.numbering import folded
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.checkpoints.writing.header import entry_bytes, lay_out
from fpqcli.checkpoints.writing.model_folder import METADATA
from fpqcli.errors import FpqError
from fpqcli.quantizing.assignment import assign
from fpqcli.quantizing.manifest import manifest_of
from fpqcli.results.rows import Row, grouped
from fpqcli.settings.rules import DEFAULT_FORMATS, Rule, Selection

#: With more matrices than this, the first tensor of each kind stands for those of the other layers
#: and experts. That takes a small part of the time, and the headers' share is then an estimate.
_MOST_MATRICES = 2000


def written_sizes(
    checkpoint: Checkpoint, selection: Selection, overall: Sequence[Row]
) -> list[Row]:
    """A row for each format of `overall` in which `fpq quantize` can write the checkpoint."""
    is_one_model = bool(checkpoint.archives) and not checkpoint.archives[0][0]
    if not is_one_model or any(tensor.copies for tensor in checkpoint.tensors):
        return []

    def kind(tensor: TensorInfo) -> object:
        name, settings = tensor.name, selection.settings(tensor.name)
        wanted = settings.formats, settings.skip, selection.takes(name)
        return folded(name), tensor.shape, tensor.dtype, wanted

    counts: dict[TensorInfo, int] = {}
    if sum(tensor.view.parts for tensor in checkpoint.tensors) > _MOST_MATRICES:
        counts = {alike[0]: len(alike) for alike in grouped(checkpoint.tensors, kind).values()}
        checkpoint = replace(checkpoint, tensors=list(counts))
    if len(counts) > _MOST_MATRICES:
        return []  # No model has so many kinds of tensor, and working them out would be slow.
    return [
        {"format": name, "model_bytes": size}
        for name in (row["format"] for row in overall)
        if (size := _written_bytes(checkpoint, _with_only(selection, name), counts))
    ]


def _with_only(selection: Selection, name: str) -> Selection:
    """Where a rule offers several formats, or none does, the layer takes this one."""
    offered = [*selection.rules, Rule(formats=DEFAULT_FORMATS)]
    rules = [replace(r, formats=(name,)) if name in (r.formats or ()) else r for r in offered]
    return replace(selection, rules=rules)


def _written_bytes(
    checkpoint: Checkpoint, selection: Selection, counts: Mapping[TensorInfo, int]
) -> int | None:
    try:
        manifest = manifest_of(assign(checkpoint, selection))
    except FpqError:
        return None
    stack_of = {t: s.tensor for s in manifest.assignment.layers.stacks for t in s.layers}
    total = manifest.total_bytes
    for items in manifest.shards:
        total += len(lay_out((entry for item in items for entry in item.entries()), METADATA)[0])
        for item in items if counts else ():
            size = sum(e.nbytes + entry_bytes(e, checkpoint.file_bytes) for e in item.entries())
            total += size * (counts[stack_of.get(item.tensors[0], item.tensors[0])] - 1)
    return total
