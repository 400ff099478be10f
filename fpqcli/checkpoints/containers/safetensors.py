"""safetensors: a header length, a JSON header, then every tensor's bytes with no gap."""

import json
import math
from contextlib import suppress
from typing import Any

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
from fpqcli.checkpoints.containers.files import File, parse_json_object
from fpqcli.errors import DamagedError, LimitError

DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
#: A dtype, or None for one that is not known, and a shape.
_Kind = tuple[str | None, Shape]


def matches(start: bytes) -> bool:
    """Whether a file's first bytes are those of a safetensors file."""
    return start[8:9] == b"{" and start[5:8] == b"\0\0\0"


def read(file: File) -> Archive:
    """Reads the header, and checks that its tensors exactly fill the rest of the file."""
    length = int.from_bytes(file.read(0, 8), "little")
    if length > limits.SAFETENSORS_HEADER_BYTES:
        raise LimitError(file, "the header's size in bytes", limits.SAFETENSORS_HEADER_BYTES)
    file.require(8, length, "the header")
    header = _parsed(file, file.read(8, length))
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise DamagedError(file, "its metadata is not a table of strings")
    check_count(file, len(header))

    start = 8 + length
    entries: dict[str, Array | Foreign] = {}
    # A model has few kinds of array however many arrays it has, so each kind is checked once.
    kinds: dict[tuple[object, ...], _Kind] = {}
    spans = []
    check_name(file, max(header, key=len, default=""))
    for name, fields in header.items():
        try:
            code, sizes, span = fields["dtype"], fields["shape"], fields["data_offsets"]
            begin, end = span
            valid = type(begin) is type(end) is int and 0 <= begin <= end and type(sizes) is list
            # With the type of their sum, since 1.0 is equal to 1.
            kind = kinds.get(key := (code, end - begin, type(sum(sizes)), *sizes))
        except (KeyError, TypeError, ValueError, OverflowError):
            valid = False
        if not valid:
            raise DamagedError(file, f"{name!r} lacks a valid dtype, shape or data_offsets")
        dtype, shape = kind or kinds.setdefault(key, _kind(file, name, code, sizes, end - begin))
        spans.append(span)
        if dtype is None:
            entries[name] = Foreign(f"dtype {code}", shape, end - begin)
        else:
            entries[name] = dense_array(dtype, shape, file, start + begin, end - begin)

    reached = 0
    for span in sorted(spans):
        if span[0] != reached:
            name = next(name for name, fields in header.items() if fields["data_offsets"] is span)
            fault = "overlaps another tensor" if span[0] < reached else "comes after a gap"
            raise DamagedError(file, f"{name!r} {fault}")
        reached = span[1]
    file.require(start, reached, "the data")
    if start + reached < file.size:
        raise DamagedError(file, f"{file.size - start - reached:,} bytes follow the last tensor")
    return Archive("safetensors", [file], entries, metadata)


def _parsed(file: File, text: bytes) -> dict[str, Any]:
    """Parses the header. The slow search for repeated keys runs only if there are spare colons."""
    with suppress(ValueError, RecursionError, TypeError, AttributeError):
        header: dict[str, Any] = json.loads(text)
        if len(header) + sum(map(dict.__len__, header.values())) == text.count(b":"):
            return header
    return parse_json_object(file, text, "its header")


def _kind(file: File, name: str, code: object, sizes: object, nbytes: int) -> _Kind:
    if not isinstance(code, str):
        raise DamagedError(file, f"{name!r} lacks a valid dtype")
    dtype, shape = DTYPES.get(code), checked_shape(file, name, sizes)
    if dtype and math.prod(shape) * BITS[dtype] != 8 * nbytes:
        problem = f"{name!r} has {nbytes:,} bytes, which is wrong for {code} {list(shape)}"
        raise DamagedError(file, problem)
    return dtype, shape
