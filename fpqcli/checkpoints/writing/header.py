"""The header of a safetensors file, which fixes where each array's bytes go."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fpqcli.checkpoints.containers.archive import Shape
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.containers.safetensors import DTYPES

CODES = {dtype: code for code, dtype in DTYPES.items()}


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * BITS[self.dtype] // 8


def lay_out(entries: Iterable[Entry], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The start of the file, and each array's offset in the file, in the order of the offsets."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    starts, end = {}, 0
    # Widest first keeps every array aligned.
    for entry in sorted(entries, key=lambda entry: -BITS[entry.dtype]):
        starts[entry.name], end = end, end + entry.nbytes
        header[entry.name] = {
            "dtype": CODES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": [starts[entry.name], end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    return start, {name: len(start) + offset for name, offset in starts.items()}
