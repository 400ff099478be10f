"""Joins shards into one archive, by an index or by names such as x-00001-of-00003.gguf."""

import re

from fpqcli.checkpoints.containers.archive import Archive, IndexFault, check_count
from fpqcli.checkpoints.containers.detect import read_file, read_unjoined
from fpqcli.checkpoints.containers.files import File
from fpqcli.checkpoints.containers.folders import Folder, member_name
from fpqcli.checkpoints.containers.safetensors_chunks import RANK_FILE, joined
from fpqcli.errors import DamagedError, FileError, MissingShardError
from fpqcli.findings import Finding

NUMBERED = re.compile(r"(.+)-([0-9]{3,6})-of-([0-9]{3,6})(\.\w+)")


def read_index(folder: Folder, index: File) -> Archive:
    """Reads the shards that an index names, and records where they disagree with it."""
    weight_map = index.json_object().get("weight_map")
    if not isinstance(weight_map, dict):
        raise FileError(index, "a JSON file, but not a shard index: it has no weight_map.")
    if not weight_map or not all(isinstance(name, str) for name in weight_map.values()):
        raise DamagedError(index, "its weight_map does not map tensors to files")
    check_count(index, len(weight_map))
    listed: dict[str, list[str]] = {}
    for tensor, name in weight_map.items():
        listed.setdefault(name, []).append(tensor)
    present = (name for name in listed if folder.has(member_name(name, index)))
    shards = {name: read_file(folder.file(name)) for name in present}
    merged = _merge(shards, index) if shards else Archive("safetensors", [], {})
    faults = merged.index_faults
    repeats = bool(faults)
    for name, tensors in listed.items():
        if name not in shards:
            faults.append(IndexFault("absent-shard", index, name, tensors))
            continue
        held = shards[name].entries
        if repeats:
            merged.entries.update((tensor, held[tensor]) for tensor in tensors if tensor in held)
        if held.keys() == set(tensors):
            continue
        if absent := [tensor for tensor in tensors if tensor not in held]:
            faults.append(IndexFault("absent-tensor", index, name, absent))
        if unlisted := [tensor for tensor in held if tensor not in weight_map]:
            faults.append(IndexFault("unlisted-tensor", index, name, unlisted))
    merged.files.append(index)
    merged.has_index = True
    return merged


def require_indexed(archive: Archive) -> None:
    """Raises if anything that its index names is absent, or if two shards hold one name."""
    for fault in archive.index_faults:
        if fault.kind == "absent-shard":
            raise MissingShardError(fault.index, fault.shard)
        if fault.kind == "repeated-tensor":
            problem = f"{fault.arrays[0]!r} is in both {fault.other} and {fault.shard}"
            raise FileError(fault.index, f"{problem}. Use shards from one export.")
        if fault.kind == "absent-tensor":
            problem = f"it puts {fault.arrays[0]!r} in {fault.shard}, which does not hold it"
            raise FileError(fault.index, f"{problem}. Use an index and shards from one export.")


def read_numbered(folder: Folder, name: str) -> Archive:
    """Reads every shard of the numbered set that `name` belongs to."""
    found = NUMBERED.fullmatch(name)
    assert found is not None
    stem, number, total, extension = found.groups()

    def shard(n: int) -> str:
        return f"{stem}-{n:0{len(number)}}-of-{total}{extension}"

    # Some exporters count from zero, and then the total may be the last number.
    first = 0 if folder.has(shard(0)) else 1
    last = int(total) - (first == 0 and not folder.has(shard(int(total))))
    named_by = folder.file(name)
    numbers = range(first, max(last, int(number)) + 1)
    return _merge({shard(n): read_file(folder.member(shard(n), named_by)) for n in numbers})


def read_ranks(folder: Folder) -> Archive:
    """Joins the files that Hugging Face's distributed writer left for each rank."""
    ranks = {name: found[1] for name in folder.files() if (found := RANK_FILE.fullmatch(name))}
    archive = joined([read_unjoined(folder.file(name)) for name in ranks])
    check_count(folder, len(archive.entries))
    message = (
        f"its tensors were joined from the files of {len(set(ranks.values())):,} of its ranks. "
        "Nothing records how many there were, so if the last are missing, tensors are cut short."
    )
    archive.findings.append(Finding("joined-ranks", "warning", None, message))
    return archive


def _merge(shards: dict[str, Archive], index: File | None = None) -> Archive:
    merged = Archive(next(iter(shards.values())).container, [], {})
    for name, shard in shards.items():
        repeated = shard.entries.keys() & merged.entries.keys()
        for other in shards if repeated else ():
            if both := repeated & shards[other].entries.keys():
                source = index or shard.files[0]
                fault = IndexFault("repeated-tensor", source, name, sorted(both), other)
                merged.index_faults.append(fault)
                repeated -= both
        merged.files += shard.files
        merged.entries |= shard.entries
        merged.metadata |= shard.metadata
    check_count(merged.files[0], len(merged.entries))
    return merged
