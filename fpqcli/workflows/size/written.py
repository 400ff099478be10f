"""The size of the checkpoint that `fpq quantize` would write, without `--dump`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.checkpoints.writing.header import entry_bytes, lay_out
from fpqcli.checkpoints.writing.model_folder import METADATA
from fpqcli.errors import FpqError
from fpqcli.results.rows import Row
from fpqcli.settings.rules import DEFAULT_FORMATS, Rule, Selection
from fpqcli.workflows.quantize.assignment import assign
from fpqcli.workflows.quantize.manifest import manifest_of

#: With more tensors than this, each block's first expert stands for the others. That takes a small
#: part of the time, and only the headers' share of the result is then an estimate.
_MOST_TENSORS = 2000
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)[0-9]+(?=\.)")


def written_sizes(
    checkpoint: Checkpoint, selection: Selection, overall: Sequence[Row]
) -> list[Row]:
    """A row for each format of `overall` in which `fpq quantize` can write the checkpoint."""
    is_one_model = bool(checkpoint.archives) and not checkpoint.archives[0][0]
    if not is_one_model or any(tensor.copies for tensor in checkpoint.tensors):
        return []
    counts = Counter[str]()
    if len(checkpoint.tensors) > _MOST_TENSORS:
        counts.update(_EXPERT_NUMBER.sub("0", tensor.name) for tensor in checkpoint.tensors)
        checkpoint = replace(
            checkpoint, tensors=[t for t in checkpoint.tensors if t.name in counts]
        )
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
    checkpoint: Checkpoint, selection: Selection, counts: Counter[str]
) -> int | None:
    try:
        manifest = manifest_of(assign(checkpoint, selection))
    except FpqError:
        return None
    total = manifest.total_bytes
    for items in manifest.shards:
        total += len(lay_out((entry for item in items for entry in item.entries()), METADATA)[0])
        for item in items if counts else ():
            size = sum(e.nbytes + entry_bytes(e, checkpoint.file_bytes) for e in item.entries())
            total += size * max(0, counts[item.tensors[0].name] - 1)
    return total
