"""Reads numpy's .npy files, and .npz files, which are zips of them."""

import ast
import math
import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.typing import NDArray

from fpqcli.checkpoints.containers.archive import (
    Archive,
    Array,
    Foreign,
    Loader,
    Shape,
    check_count,
    checked_shape,
    costly,
)
from fpqcli.checkpoints.containers.dtypes import BITS, item_type
from fpqcli.checkpoints.containers.files import File
from fpqcli.checkpoints.containers.zips import Zip
from fpqcli.errors import DamagedError, LimitError, TruncatedError

_MAGIC = b"\x93NUMPY"
_HEADER_BYTES = 65_536
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
#: numpy has no bf16 or FP8, so ml_dtypes and MLX write them as these. 'V1' could be any of several.
_SPECIAL = {"V2": "bfloat16", "f1": "float8_e5m2", "b1": "bool"}


def matches(start: bytes) -> bool:
    """Whether a file's first bytes are those of a .npy file."""
    return start.startswith(_MAGIC)


def read_npy(file: File) -> Archive:
    """Reads a .npy file as one array, whose name is empty."""
    entry = _entry(
        file, "the array", file.size, partial(file.read, 0), partial(file.map, 0, file.size)
    )
    return Archive("npy", [file], {"": entry})


def read_npz(archive: Zip) -> Archive:
    """Reads a .npz file as an array for each member."""
    check_count(archive.file, len(archive.members))
    entries = {
        name.removesuffix(".npy"): _entry(
            archive.file,
            name,
            archive.size(name),
            partial(archive.read, name),
            archive.loader(name),
        )
        for name in archive.members
        if not name.endswith("/")
    }
    return Archive("npz", [archive.file], entries)


def _entry(
    file: File, name: str, size: int, first: Callable[[int], bytes], data: Loader
) -> Array | Foreign:
    prefix = first(12)
    if not matches(prefix) or prefix[6:7] not in (b"\1", b"\2", b"\3"):
        raise DamagedError(file, f"{name} is not in a known .npy format")
    text_start = 10 if prefix[6] == 1 else 12
    start = text_start + int.from_bytes(prefix[8:text_start], "little")
    if start > _HEADER_BYTES:
        raise LimitError(file, "the header's size in bytes", _HEADER_BYTES)
    if start > size:
        raise TruncatedError(file, f"{name} ends within its header")
    try:
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(first(start)[text_start:].decode().strip())
        descr, fortran, sizes = header["descr"], header["fortran_order"], header["shape"]
    except (ValueError, SyntaxError, TypeError, KeyError, MemoryError, RecursionError):
        raise DamagedError(file, f"the header of {name} is unreadable") from None
    shape = checked_shape(file, name, sizes)

    found = (
        re.fullmatch(r"([<>|=])([a-zA-Z])([0-9]{1,2})", descr) if isinstance(descr, str) else None
    )
    dtype = ""
    if found:
        dtype = _SPECIAL.get(found[2] + found[3]) or f"{_KINDS.get(found[2])}{8 * int(found[3])}"
    if not found or dtype not in BITS:
        return Foreign(f"numpy dtype {str(descr)[:40]}", shape, size - start)
    needed = math.prod(shape) * BITS[dtype] // 8
    if needed != size - start:
        error = TruncatedError if needed > size - start else DamagedError
        raise error(file, f"{name} needs {needed:,} bytes of data, but has {size - start:,}")
    load = partial(_items, data, start, dtype, shape, bool(fortran))
    return Array(dtype, shape, costly(lambda: load().byteswap()) if found[1] == ">" else load)


def _items(data: Loader, start: int, dtype: str, shape: Shape, fortran: bool) -> NDArray[Any]:
    return data()[start:].view(item_type(dtype)).reshape(shape, order="F" if fortran else "C")
