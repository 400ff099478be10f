"""torch.distributed.checkpoint: a pickled index of chunks, each a torch.save file in a shard."""

import io
import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.containers import pickles, torch_save
from fpqcli.checkpoints.containers.archive import (
    Archive,
    Array,
    Foreign,
    Shape,
    check_count,
    check_name,
    checked_shape,
    costly,
    is_count,
)
from fpqcli.checkpoints.containers.dtypes import BITS, item_type
from fpqcli.checkpoints.containers.files import File, Slice
from fpqcli.checkpoints.containers.folders import Folder
from fpqcli.checkpoints.containers.pickles import Global, PickledCall, sizes
from fpqcli.checkpoints.containers.zips import Zip
from fpqcli.errors import DamagedError, FileError

METADATA = ".metadata"


@dataclass(frozen=True)
class _Chunk:
    offsets: Shape
    shape: Shape
    file: File


def read(folder: Folder) -> Archive:
    """Reads the folder's index. A tensor is assembled from its chunks when it is loaded."""
    file = folder.file(METADATA)
    root = _fields(pickles.load(file, io.BytesIO(file.contents())))
    tensors, storage = root.get("state_dict_metadata"), root.get("storage_data")
    if not isinstance(tensors, dict) or not isinstance(storage, dict):
        raise DamagedError(file, "it is not the index of a distributed checkpoint")
    check_count(file, len(tensors))

    files = [file]

    @cache
    def shard(name: str) -> File:
        files.append(folder.member(name, file))
        return files[-1]

    places: dict[tuple[str, Shape], File] = {}
    for index, info in storage.items():
        match _fields(index), _fields(info):
            case _, {"transform_descriptors": [_, *_]}:
                raise FileError(file, "its chunks are compressed or encoded. Save it without.")
            case {"fqn": str(name), **rest}, {
                "relative_path": str(path),
                "offset": at,
                "length": n,
            } if is_count(at) and is_count(n):
                offsets = checked_shape(file, name, sizes(rest.get("offset")) or ())
                places[name, offsets] = Slice(shard(path), at, n, f"a chunk of {name!r}")
            case _:
                raise DamagedError(file, "the place of a chunk is malformed")

    entries: dict[str, Array | Foreign] = {}
    for name, record in tensors.items():
        if not isinstance(name, str) or not isinstance(record, PickledCall):
            raise DamagedError(file, "the record of a tensor is malformed")
        check_name(file, name)
        if record.name != "BytesStorageMetadata":
            entries[name] = _entry(file, name, record.attributes, places)
    return Archive("dcp", files, entries)


def _entry(
    file: File, name: str, record: dict[Any, Any], places: dict[tuple[str, Shape], File]
) -> Array | Foreign:
    shape = checked_shape(file, name, sizes(record.get("size")))
    match record:
        case {
            "properties": PickledCall(
                state=(Global(name=dtype), *_) | {"dtype": Global(name=dtype)}
            ),
            "chunks": list(records),
        }:
            chunks = {}
        case _:
            raise DamagedError(file, f"the record of {name!r} is malformed")
    for fields in map(_fields, records):
        offsets, extent = (
            checked_shape(file, name, sizes(fields.get(k))) for k in ("offsets", "sizes")
        )
        if 0 in extent:
            continue
        if (name, offsets) not in places or not (
            len(offsets) == len(extent) == len(shape)
            and all(at + n <= size for at, n, size in zip(offsets, extent, shape, strict=True))
        ):
            raise DamagedError(file, f"a chunk of {name!r} is missing or out of bounds")
        chunks[offsets] = _Chunk(offsets, extent, places[name, offsets])
    if sum(math.prod(chunk.shape) for chunk in chunks.values()) != math.prod(shape):
        raise DamagedError(file, f"the chunks of {name!r} do not cover it")
    stored = sum(chunk.file.size for chunk in chunks.values())
    if BITS.get(dtype, 0) < 8:
        return Foreign(f"dtype {dtype}", shape, stored)
    if math.prod(shape) * BITS[dtype] // 8 > stored:
        raise DamagedError(file, f"the chunks of {name!r} are too small for it")
    return Array(
        dtype, shape, costly(partial(_assemble, name, dtype, shape, list(chunks.values())))
    )


def _assemble(name: str, dtype: str, shape: Shape, chunks: list[_Chunk]) -> NDArray[Any]:
    whole = np.zeros(shape, item_type(dtype))
    for chunk in chunks:
        archive = Zip(chunk.file)
        root = torch_save.root_of(archive)
        piece = None if root is None else torch_save.read_zip(archive, root).entries.get("")
        if not isinstance(piece, Array) or (piece.dtype, piece.shape) != (dtype, chunk.shape):
            raise DamagedError(chunk.file, f"a chunk of {name!r} does not match the index")
        where = (slice(at, at + n) for at, n in zip(chunk.offsets, chunk.shape, strict=True))
        whole[tuple(where)] = piece.load()
    return whole


def _fields(node: object) -> dict[Any, Any]:
    return node.attributes if isinstance(node, PickledCall) else {}
