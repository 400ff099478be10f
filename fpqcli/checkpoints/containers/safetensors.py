"""safetensors: a header length, a JSON header, then every tensor's bytes with no gap."""

import math

from fpqcli.checkpoints.containers import limits
from fpqcli.checkpoints.containers.archive import (
    Archive,
    Array,
    Foreign,
    check_count,
    check_name,
    checked_shape,
    dense_array,
    is_count,
)
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.containers.files import Extent, File, parse_json_object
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


def matches(start: bytes) -> bool:
    return start[8:9] == b"{" and start[5:8] == b"\0\0\0"


def read(file: File) -> Archive:
    length = int.from_bytes(file.read(0, 8), "little")
    if length > limits.SAFETENSORS_HEADER_BYTES:
        raise LimitError(file, "the header's size in bytes", limits.SAFETENSORS_HEADER_BYTES)
    file.require(8, length, "the header")
    header = parse_json_object(file, file.read(8, length), "its header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise DamagedError(file, "its metadata is not a table of strings")
    check_count(file, len(header))

    start = 8 + length
    entries: dict[str, Array | Foreign] = {}
    spans = []
    for name, fields in header.items():
        check_name(file, name)
        match fields:
            case {"dtype": str(code), "shape": sizes, "data_offsets": [begin, end]} if (
                is_count(begin) and is_count(end) and begin <= end
            ):
                shape = checked_shape(file, name, sizes)
            case _:
                raise DamagedError(file, f"{name!r} lacks a valid dtype, shape or data_offsets")
        spans.append((begin, end, name))
        if code not in DTYPES:
            entries[name] = Foreign(f"dtype {code}", shape, end - begin)
            continue
        if math.prod(shape) * BITS[DTYPES[code]] != 8 * (end - begin):
            problem = f"{name!r} has {end - begin:,} bytes, which is wrong for {code} {list(shape)}"
            raise DamagedError(file, problem)
        data = Extent(file, start + begin, end - begin)
        entries[name] = dense_array(DTYPES[code], shape, data)

    reached = 0
    for begin, end, name in sorted(spans):
        if begin != reached:
            fault = "overlaps another tensor" if begin < reached else "comes after a gap"
            raise DamagedError(file, f"{name!r} {fault}")
        reached = end
    file.require(start, reached, "the data")
    if start + reached < file.size:
        raise DamagedError(file, f"{file.size - start - reached:,} bytes follow the last tensor")
    return Archive("safetensors", [file], entries, metadata)
