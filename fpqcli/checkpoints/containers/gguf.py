"""GGUF, versions 2 and 3, little-endian."""

import math
import struct
import zlib
from typing import Any, NamedTuple

from fpq_kernels.internal import round_up
from fpqcli.checkpoints.containers import limits
from fpqcli.checkpoints.containers.archive import (
    Archive,
    Array,
    Foreign,
    Shape,
    check_count,
    check_name,
    checked_shape,
    dense_array,
)
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.containers.files import File
from fpqcli.errors import DamagedError, FileError, LimitError

PLAIN_TYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
#: For each of ggml's type ids: its name, the elements in a block and the bytes in a block.
BLOCK_TYPES = {
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 36),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
}
#: The Python package `gguf` writes Q8_1 with two fp32 numbers in a block, where ggml has fp16.
_WIDE_Q8_1_BYTES = 40
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
#: This limits the strings in the metadata's arrays. The largest vocabularies have under a million.
_MAX_ITEMS = 10_000_000


def matches(start: bytes) -> bool:
    """Whether a file's first bytes are those of a GGUF file."""
    return start.startswith(b"GGUF")


def read(file: File) -> Archive:
    """Reads the header, and checks each tensor's place and size."""
    header = _Header(file)
    header.take(4)
    if (version := header.number("I")) not in (2, 3):
        raise FileError(file, f"GGUF version {version} is not little-endian version 2 or 3.")
    tensor_count, pair_count = header.number("Q"), header.number("Q")
    check_count(file, tensor_count)
    header.count_items(pair_count)
    metadata = {}
    for _ in range(pair_count):
        key = header.text()
        metadata[key] = header.value(header.number("I"))
    records = [header.record() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
        raise DamagedError(file, "its alignment is not a power of two")
    start = round_up(header.position, alignment)
    records.sort(key=lambda record: (record[3], math.prod(record[1])))
    ends = [*(record[3] for record in records[1:]), file.size - start]
    entries = {}
    for (name, shape, kind, offset), end in zip(records, ends, strict=False):
        entry = _entry(file, name, shape, kind, start + offset, max(0, end - offset), alignment)
        file.require(start + offset, entry.nbytes, f"tensor {name!r}")
        # Tensors follow one another with only padding between, which proves each size.
        if (
            name in entries
            or offset % alignment
            or not 0 <= end - offset - entry.nbytes < alignment
        ):
            raise DamagedError(file, f"tensor {name!r} is repeated, misplaced or of the wrong size")
        entries[name] = entry
    return Archive("gguf", [file], entries, metadata)


def _entry(
    file: File, name: str, shape: Shape, kind: int, at: int, room: int, alignment: int
) -> Array | Foreign:
    if kind in PLAIN_TYPES:
        dtype = PLAIN_TYPES[kind]
        return dense_array(dtype, shape, file, at, math.prod(shape) * BITS[dtype] // 8)
    if kind not in BLOCK_TYPES:
        return Foreign(f"GGUF type {kind}", shape, room)
    label, elements, size = BLOCK_TYPES[kind]
    if not shape or shape[-1] % elements:
        raise DamagedError(file, f"the rows of {name!r} are not whole {label} blocks")
    if label == "Q8_1" and room - math.prod(shape) // elements * size >= alignment:
        size = _WIDE_Q8_1_BYTES
    packed = (*shape[:-1], shape[-1] // elements * size)
    blocks = dense_array("uint8", packed, file, at, math.prod(packed))
    return Foreign(f"GGUF {label}", shape, blocks.nbytes, {"blocks": blocks})


class ArraySummary(NamedTuple):
    """What stands for an array in a GGUF file's metadata."""

    length: int
    checksum: int


class _Header:
    def __init__(self, file: File) -> None:
        self.file, self.stream, self.position, self.items = file, file.stream(), 0, 0
        #: Of what has been read since the current array began.
        self.checksum = 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > limits.HEADER_BYTES:
            raise LimitError(self.file, "the header's size in bytes", limits.HEADER_BYTES)
        if self.position > self.file.size:
            self.file.require(0, self.position, "the header")
        data = self.stream.read(count)
        self.checksum = zlib.crc32(data, self.checksum)
        return data

    def count_items(self, count: int) -> None:
        self.items += count
        if self.items > _MAX_ITEMS:
            raise LimitError(self.file, "the number of metadata items", _MAX_ITEMS)

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        """Arrays, which hold the tokenizer, are large, so only a summary of each is kept."""
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            raise DamagedError(self.file, f"its metadata has a value of unknown type {kind}")
        if depth > limits.NESTING:
            raise LimitError(self.file, "the depth of nesting", limits.NESTING)
        kind, count = self.number("I"), self.number("Q")
        self.checksum *= depth > 0
        if kind in _NUMBERS:
            self.take(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        else:
            self.count_items(count)
            for _ in range(count):
                self.value(kind, depth + 1)
        return ArraySummary(count, self.checksum)

    def record(self) -> tuple[str, Shape, int, int]:
        name, rank = self.text(), self.number("I")
        check_name(self.file, name)
        sizes = [self.number("Q") for _ in range(min(rank, limits.AXES + 1))]
        shape = checked_shape(self.file, name, sizes[::-1])
        return name, shape, self.number("I"), self.number("Q")
