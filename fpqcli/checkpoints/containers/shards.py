"""One archive from several files: by an index, or by names such as x-00001-of-00003.gguf."""

import re

from fpqcli.checkpoints.containers.archive import Archive, check_count
from fpqcli.checkpoints.containers.detect import read_file
from fpqcli.checkpoints.containers.files import File, Folder
from fpqcli.errors import DamagedError, FileError

NUMBERED = re.compile(r"(.+)-([0-9]{3,6})-of-([0-9]{3,6})(\.\w+)")


def read_index(folder: Folder, index: File) -> Archive:
    weight_map = index.json_object().get("weight_map")
    if not isinstance(weight_map, dict):
        raise FileError(index, "a JSON file, but not a shard index: it has no weight_map.")
    if not weight_map or not all(isinstance(name, str) for name in weight_map.values()):
        raise DamagedError(index, "its weight_map does not map tensors to files")
    check_count(index, len(weight_map))
    files = {name: folder.member(name, index) for name in dict.fromkeys(weight_map.values())}
    shards = {name: read_file(file) for name, file in files.items()}
    merged = merge(list(shards.values()), allow_repeats=True)
    for tensor, name in weight_map.items():
        if tensor not in shards[name].entries:
            problem = f"it puts {tensor!r} in {name}, which does not hold it"
            raise FileError(index, f"{problem}. Use an index and shards from one export.")
        merged.entries[tensor] = shards[name].entries[tensor]
    merged.files.append(index)
    return merged


def read_numbered(folder: Folder, name: str) -> Archive:
    """Every shard of the set that `name` is one of."""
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
    return merge([read_file(folder.member(shard(n), named_by)) for n in numbers])


def merge(parts: list[Archive], allow_repeats: bool = False) -> Archive:
    merged = Archive(parts[0].container, [], {})
    for part in parts:
        repeated = merged.entries.keys() & part.entries.keys()
        if repeated and not allow_repeats:
            raise FileError(part.files[0], f"{min(repeated)!r} is in another shard too.")
        merged.files += part.files
        merged.entries |= part.entries
        merged.metadata |= part.metadata
    check_count(merged.files[0], len(merged.entries))
    return merged
