"""The header of a safetensors file, which fixes where each array's bytes go."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fpqcli.checkpoints.containers.archive import Shape
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.containers.safetensors import DTYPES

CODES = {dtype: code for code, dtype in DTYPES.items()}
_ENCODER = json.JSONEncoder(separators=(",", ":"))


class HeaderEntry(NamedTuple):
    """The name, dtype and shape of one array in a safetensors file."""

    name: str
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        """The size of the array's data."""
        return math.prod(self.shape) * BITS[self.dtype] // 8


def entry_bytes(entry: HeaderEntry, file_bytes: int) -> int:
    """The most that an entry adds to the header of a file with up to `file_bytes` of data."""
    fields = _fields(CODES.get(entry.dtype, entry.dtype), entry.shape, file_bytes, file_bytes)
    return len(json.dumps(entry.name)) + len(_ENCODER.encode(fields)) + len(":,")


def empty_bytes(metadata: Mapping[str, str]) -> int:
    """The most that a header takes besides its entries: its length, the metadata and padding."""
    return 8 + len(_ENCODER.encode({"__metadata__": dict(metadata)})) + 7


def lay_out(
    entries: Iterable[HeaderEntry], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """Returns the header's bytes, and each array's offset in the file, lowest offset first."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    starts, end = {}, 0
    # Widest first keeps every array aligned.
    for entry in sorted(entries, key=lambda entry: -BITS[entry.dtype]):
        starts[entry.name], end = end, end + entry.nbytes
        header[entry.name] = _fields(CODES[entry.dtype], entry.shape, starts[entry.name], end)
    text = _ENCODER.encode(header).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    return start, {name: len(start) + offset for name, offset in starts.items()}


def _fields(code: str, shape: Shape, start: int, end: int) -> dict[str, object]:
    return {"dtype": code, "shape": shape, "data_offsets": [start, end]}
