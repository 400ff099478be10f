"""torch.distributed.checkpoint: a pickled index of chunks, and the .distcp files that hold them.

A chunk is a torch.save file within a .distcp file, or an array of a safetensors file at its end.
"""

import io
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from fpqcli.checkpoints.containers import pickles, safetensors, torch_save
from fpqcli.checkpoints.containers.archive import (
    Archive,
    Array,
    Foreign,
    Items,
    Shape,
    check_count,
    check_name,
    checked_shape,
    is_count,
)
from fpqcli.checkpoints.containers.chunks import Chunk, covers, joined_array
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.containers.files import File, Slice
from fpqcli.checkpoints.containers.folders import Folder
from fpqcli.checkpoints.containers.pickles import Global, PickledCall, attributes, sizes
from fpqcli.checkpoints.containers.safetensors_chunks import saved_offsets
from fpqcli.checkpoints.containers.zips import Zip
from fpqcli.errors import DamagedError, FileError

METADATA = ".metadata"
#: With `use_collectives=False`, each rank writes an index of its own chunks instead.
INDEX = re.compile(r"(__[0-9]+)?\.metadata")

#: Reads the safetensors file that ends a .distcp file, and the offsets of its arrays.
_Tails = Callable[[File, int], tuple[Archive, dict[str, Shape]]]


@dataclass
class _Tensor:
    dtype: str
    shape: Shape
    index: File
    #: The shape and the place of each chunk, by its offsets.
    chunks: dict[Shape, tuple[Shape, Slice]] = field(default_factory=dict)


def read(folder: Folder) -> Archive:
    """Reads the folder's index. A tensor is assembled from its chunks when it is loaded."""
    names = [] if folder.has(METADATA) else [n for n in folder.files() if INDEX.fullmatch(n)]
    indexes = [folder.file(name) for name in names or [METADATA]]
    shards: dict[str, File] = {}
    tensors: dict[str, _Tensor] = {}
    for index in indexes:
        root = attributes(pickles.load(index, io.BytesIO(index.contents())))
        records, storage = root.get("state_dict_metadata"), root.get("storage_data")
        if not isinstance(records, dict) or not isinstance(storage, dict):
            raise DamagedError(index, "it is not the index of a distributed checkpoint")
        check_count(index, len(records))
        places = _places(folder, index, storage, shards)
        for name, record in records.items():
            if not isinstance(name, str) or not isinstance(record, PickledCall):
                raise DamagedError(index, "the record of a tensor is malformed")
            check_name(index, name)
            if record.name != "BytesStorageMetadata":
                _add_chunks(tensors, index, name, record.attributes, places)
    check_count(folder, len(tensors))
    tails = cache(_safetensors_at)
    entries = {name: _entry(name, tensor, tails) for name, tensor in tensors.items()}
    return Archive("dcp", [*indexes, *shards.values()], entries)


def _places(
    folder: Folder, index: File, storage: dict[Any, Any], shards: dict[str, File]
) -> dict[tuple[str, Shape], Slice]:
    """Finds each chunk by its tensor's name and its offsets. Files that it opens join `shards`."""
    places = {}
    for key, info in storage.items():
        match attributes(key), attributes(info):
            case _, {"transform_descriptors": [_, *_]}:
                raise FileError(index, "its chunks are compressed or encoded. Save it without.")
            case {"fqn": str(name), **rest}, {
                "relative_path": str(path),
                "offset": at,
                "length": n,
            } if is_count(at) and is_count(n):
                if path not in shards:
                    shards[path] = folder.member(path, index)
                offsets = checked_shape(index, name, sizes(rest.get("offset")) or ())
                places[name, offsets] = Slice(shards[path], at, n, f"a chunk of {name!r}")
            case _:
                raise DamagedError(index, "the place of a chunk is malformed")
    return places


def _add_chunks(
    tensors: dict[str, _Tensor],
    index: File,
    name: str,
    record: dict[Any, Any],
    places: dict[tuple[str, Shape], Slice],
) -> None:
    shape = checked_shape(index, name, sizes(record.get("size")))
    match record:
        case {
            "properties": PickledCall(
                state=(Global(name=dtype), *_) | {"dtype": Global(name=dtype)}
            ),
            "chunks": list(records),
        }:
            tensor = tensors.setdefault(name, _Tensor(dtype, shape, index))
        case _:
            raise DamagedError(index, f"the record of {name!r} is malformed")
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        problem = f"{name!r} has another dtype or shape in {tensor.index}"
        raise FileError(index, f"{problem}, so the ranks did not save parts of one tensor.")
    for fields in map(attributes, records):
        offsets, extent = (
            checked_shape(index, name, sizes(fields.get(k))) for k in ("offsets", "sizes")
        )
        if 0 in extent:
            continue
        if (name, offsets) not in places or not (
            len(offsets) == len(extent) == len(shape)
            and all(at + n <= size for at, n, size in zip(offsets, extent, shape, strict=True))
        ):
            raise DamagedError(index, f"a chunk of {name!r} is missing or out of bounds")
        # Ranks that do not confer each save their own copy of a replicated chunk.
        tensor.chunks.setdefault(offsets, (extent, places[name, offsets]))


def _entry(name: str, tensor: _Tensor, tails: _Tails) -> Array | Foreign:
    dtype, shape = tensor.dtype, tensor.shape
    chunks = [
        Chunk(offsets, extent, _ChunkLoader(name, dtype, offsets, extent, place, tails))
        for offsets, (extent, place) in tensor.chunks.items()
    ]
    if not covers(shape, chunks):
        problem = f"the chunks of {name!r} do not cover it, so a rank's files may be missing"
        raise DamagedError(tensor.index, problem)
    stored = sum(place.size for _, place in tensor.chunks.values())
    if BITS.get(dtype, 0) < 8:
        return Foreign(f"dtype {dtype}", shape, stored)
    if math.prod(shape) * BITS[dtype] // 8 > stored:
        raise DamagedError(tensor.index, f"the chunks of {name!r} are too small for it")
    return joined_array(dtype, shape, chunks)


@dataclass
class _ChunkLoader:
    name: str
    dtype: str
    offsets: Shape
    shape: Shape
    place: Slice
    tails: _Tails
    #: Kept, so that a chunk that spans many matrices of a stack is checked only once.
    array: Array | None = None

    def __call__(self) -> Items:
        if self.array is None:
            found = self._find()
            # Megatron may leave out the leading axes of size 1 that place a chunk in its stack.
            if not isinstance(found, Array) or (self.dtype, self.shape) != (
                found.dtype,
                (1,) * (len(self.shape) - len(found.shape)) + found.shape,
            ):
                raise DamagedError(self.place, f"a chunk of {self.name!r} does not match the index")
            self.array = found
        return self.array.load().reshape(self.shape)

    def _find(self) -> Array | Foreign | None:
        shard, start = self.place.whole, self.place.offset
        if safetensors.matches(shard.read(start, 64)):
            archive, offsets = self.tails(shard, start)
            return archive.entries[self.name] if offsets.get(self.name) == self.offsets else None
        zipped = Zip(self.place)
        root = torch_save.root_of(zipped)
        return None if root is None else torch_save.read_zip(zipped, root).entries.get("")


def _safetensors_at(shard: File, start: int) -> tuple[Archive, dict[str, Shape]]:
    """The index points all of a shard's chunks at the start of one safetensors file."""
    archive = safetensors.read(Slice(shard, start, shard.size - start, "its tensors"))
    return archive, saved_offsets(archive)
