"""The safetensors files of torch.distributed.checkpoint, whose arrays may be only chunks.

Hugging Face's distributed writer gives each rank files of its own. Their metadata has the offsets
of each chunk, but not the shape of the whole tensor.
"""

import re
from collections.abc import Sequence

from fpqcli.checkpoints.containers.archive import Archive, Array, Foreign, Shape, checked_shape
from fpqcli.checkpoints.containers.chunks import Chunk, covers, joined_array
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.containers.files import parse_json_object
from fpqcli.errors import DamagedError, FileError

OFFSETS_KEY = "DCP_SHARDING_INFO"
RANK_FILE = re.compile(r"shard-([0-9]+)-model-[0-9]+-of-[0-9]+\.safetensors")


def saved_offsets(archive: Archive) -> dict[str, Shape]:
    """Returns where each array of a file starts within its whole tensor."""
    file = archive.files[0]
    records = parse_json_object(file, archive.metadata.get(OFFSETS_KEY, ""), f"its {OFFSETS_KEY}")
    offsets = {}
    for name, entry in archive.entries.items():
        match records.get(name):
            case {"saved_offsets": list(given)} if len(given) == len(entry.shape or ()):
                offsets[name] = checked_shape(file, name, given)
            case _:
                raise DamagedError(file, f"its {OFFSETS_KEY} does not place {name!r}")
    return offsets


def joined(parts: Sequence[Archive]) -> Archive:
    """Joins the files' chunks into whole tensors. Raises if that leaves a gap."""
    pieces: dict[str, dict[Shape, Array | Foreign]] = {}
    for part in parts:
        for name, offsets in saved_offsets(part).items():
            held, entry = pieces.setdefault(name, {}), part.entries[name]
            # An empty chunk has the offsets of the next one, or lies past the end.
            if offsets not in held or not held[offsets].nbytes:
                held[offsets] = entry
    whole = Archive("safetensors", [part.files[0] for part in parts], {})
    whole.metadata = {k: v for k, v in parts[0].metadata.items() if k != OFFSETS_KEY}
    for name, held in pieces.items():
        if (entry_or_none := _whole(held)) is None:
            problem = f"it was saved in chunks by several ranks, and those of {name!r} do not fit"
            raise FileError(parts[0].files[0], f"{problem} together. Copy every rank's files.")
        whole.entries[name] = entry_or_none
    return whole


def _whole(pieces: dict[Shape, Array | Foreign]) -> Array | Foreign | None:
    first = next(iter(pieces.values()))
    held = {offsets: entry for offsets, entry in pieces.items() if entry.nbytes}
    if not held or (len(held) == 1 and not any(next(iter(held)))):
        return next(iter(held.values()), first)
    arrays = {at: a for at, a in held.items() if isinstance(a, Array) and BITS[a.dtype] >= 8}
    if len(arrays) < len(held):
        return Foreign("chunks of a packed dtype", None, sum(e.nbytes for e in held.values()))
    if len(kinds := {(array.dtype, len(array.shape)) for array in arrays.values()}) > 1:
        return None
    ((dtype, axes),) = kinds
    chunks = [Chunk(offsets, array.shape, array.load) for offsets, array in arrays.items()]
    shape = tuple(max(c.offsets[axis] + c.shape[axis] for c in chunks) for axis in range(axes))
    return joined_array(dtype, shape, chunks) if covers(shape, chunks) else None
