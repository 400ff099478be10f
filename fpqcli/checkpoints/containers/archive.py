"""The arrays that a container holds, and the checks and loaders that all containers share."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import HostMatrix
from fpqcli.checkpoints.containers import limits
from fpqcli.checkpoints.containers.dtypes import BITS, item_type
from fpqcli.checkpoints.containers.files import Extent, File
from fpqcli.errors import DamagedError, LimitError
from fpqcli.findings import Finding

Shape = tuple[int, ...]
#: An alias, since subscripting NDArray in a closure's signature costs more than the closure.
Items = NDArray[Any]
Loader = Callable[[], Items]

#: The most of a mapping that reading one window may touch.
_TOUCHED_BYTES = 1 << 25
#: How many arrays that are costly to load are kept in memory.
KEPT_ARRAYS = 4
#: The costly array that each thread last asked for, and its loader.
_in_use = threading.local()


# Not frozen, which would make it several times slower to build.
@dataclass(slots=True)
class Array:
    """An array in a file. Its data is read only when `load` is called."""

    dtype: str
    #: The shape counts elements, even where several share a byte.
    shape: Shape
    #: Returns the data as `item_type(dtype)`. Elements under a byte are packed along the last axis.
    load: Loader
    #: Whether the last two axes are swapped in memory. Packed elements then run down the columns.
    transposed: bool = False
    #: Where it is, if it is just one range of a file.
    extent: Extent | None = None

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take when packed."""
        return (math.prod(self.shape) * BITS[self.dtype] + 7) // 8

    def swapped(self) -> "Array":
        """Returns a view with the last two axes exchanged. Elements must be whole bytes."""
        shape = (*self.shape[:-2], *self.shape[:-3:-1])
        return Array(self.dtype, shape, lambda: self.load().swapaxes(-1, -2), not self.transposed)

    def floats(self) -> NDArray[np.float32]:
        """Loads all of a high-precision array as float32."""
        return to_float32(self.load(), self.dtype)


@dataclass(frozen=True, slots=True)
class Foreign:
    """A tensor that is not a plain array, such as a pickled subclass or a GGUF block format."""

    kind: str
    shape: Shape | None
    nbytes: int
    #: Its attributes by name, or the arguments of a pickled call by position.
    fields: Mapping[Any, Any] = field(default_factory=dict)


@dataclass
class Archive:
    """The named arrays of one file, or of one set of shards."""

    container: str
    files: list[File]
    entries: dict[str, Array | Foreign]
    metadata: dict[str, Any] = field(default_factory=dict)
    #: Weight files in its model folder that are no part of it.
    unread: list[str] = field(default_factory=list)
    #: The configuration files beside it, by name.
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Where its shards disagree with its index, or with each other.
    index_faults: list["IndexFault"] = field(default_factory=list)
    has_index: bool = False
    #: What the user should know about how it was read.
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class IndexFault:
    """One way in which a shard disagrees with its index or with another shard."""

    kind: Literal["absent-shard", "absent-tensor", "unlisted-tensor", "repeated-tensor"]
    #: The index. For a repeated tensor in a set that has none, it is the shard itself.
    index: File
    shard: str
    arrays: list[str]
    #: For a repeated tensor, the earlier shard that also holds it.
    other: str = ""


def to_float32(items: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    """Converts the loaded items of a high-precision dtype to float32."""
    if dtype == "bfloat16":
        return HostMatrix(items, dtype).to_float32()
    if dtype != "float64":  # errstate takes longer than converting a small array
        return items.astype(np.float32)
    with np.errstate(all="ignore"):
        return items.astype(np.float32)


@dataclass(slots=True)
class _DenseItems(Extent):
    dtype: str
    shape: Shape

    def __call__(self) -> Items:
        data = self.file.map(self.offset, self.size)
        if BITS[self.dtype] >= 8:
            return data.view(item_type(self.dtype)).reshape(self.shape)
        return data.reshape(*self.shape[:-1], -1)


def dense_array(dtype: str, shape: Shape, file: File, offset: int, size: int) -> Array:
    """Makes an array from a range of a file that holds it in row-major order."""
    items = _DenseItems(file, offset, size, dtype, shape)
    return Array(dtype, shape, items, False, items)


def dense_extent(array: Array | None) -> Extent | None:
    """Returns the range of a file that can be copied as it is to get the array, or None.

    An array that is strided, compressed or protected by a checksum has no such range.
    """
    return array.load if array is not None and isinstance(array.load, _DenseItems) else None


def gathered(read: Callable[[slice], Items], rows: slice, cols: slice) -> Items:
    """Returns `read(rows)[:, cols]` in bounded memory. `read` must map its file on each call.

    Touching a page makes its neighbours resident too, so a window that is thinly spread over a file
    is copied out in pieces, each through a mapping of its own.
    """
    items = read(rows)[:, cols]
    if len(items) * items.strides[0] + items.shape[1] * items.strides[1] <= _TOUCHED_BYTES:
        return items
    axis = int(items.strides[1] > items.strides[0])
    if items.strides[axis] <= 2 * items.itemsize * items.shape[1 - axis]:
        return items
    out = np.empty_like(items)
    step = max(1, _TOUCHED_BYTES // items.strides[axis])
    for at in range(0, items.shape[axis], step):
        if axis:
            out[:, at : at + step] = read(rows)[:, cols][:, at : at + step]
        else:
            span = slice(rows.start + at, min(rows.start + at + step, rows.stop))
            out[at : at + step] = read(span)[:, cols]
    return out


def checked_shape(file: File, name: str, sizes: object) -> Shape:
    """Returns `sizes` as a shape, or raises if the file gave something else."""
    if not isinstance(sizes, list | tuple) or not all(is_count(size) for size in sizes):
        raise DamagedError(file, f"the shape of {name!r} is not a list of sizes")
    if len(sizes) > limits.AXES:
        raise LimitError(file, f"the number of axes of {name!r}", limits.AXES)
    return tuple(sizes)


def is_count(value: object) -> bool:
    """Whether a value from a file is an integer from 0 to 2^63 - 1."""
    return type(value) is int and 0 <= value < 2**63


def check_count(file: object, count: int) -> None:
    """Raises if a file claims more tensors than the limit."""
    if count > limits.TENSORS:
        raise LimitError(file, "the number of tensors", limits.TENSORS)


def check_name(file: File, name: str) -> None:
    """Raises if a tensor's name is longer than the limit."""
    if len(name) > limits.NAME_LENGTH:
        raise LimitError(file, "the length of a tensor's name", limits.NAME_LENGTH)


def costly(load: Loader) -> Loader:
    """Wraps a loader that decompresses or assembles its array, to reuse its recent results."""
    return partial(_held, load)


def _held(load: Loader) -> Items:
    """A thread holds on to the array that it is reading, even if other threads push it out."""
    if getattr(_in_use, "load", None) is not load:
        _in_use.items, _in_use.load = _latest(load), load
    return cast(Items, _in_use.items)


@lru_cache(maxsize=KEPT_ARRAYS)
def _latest(load: Loader) -> NDArray[Any]:
    return load()
