"""Finds NaN and Inf by their bits, at the speed of memory.

As an unsigned integer, a float that is finite and not negative lies below its type's first
non-finite pattern. So the largest pattern settles the matter for a whole array.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Pair, Window, patches
from fpqcli.checkpoints.containers.archive import Items, Loader

FIRST_NONFINITE = {
    "float64": 0x7FF << 52,
    "float32": 0xFF << 23,
    "bfloat16": 0x7F80,
    "float16": 0x7C00,
    "float8_e4m3fn": 0x7F,
    "float8_e5m2": 0x7C,
    "float8_e8m0fnu": 0xFF,
}
#: These have one NaN, in the place of negative zero.
_FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")
CAN_BE_NONFINITE = (*FIRST_NONFINITE, *_FNUZ)

#: How much is mapped at once, and how much of that is gone through twice while it is in the cache.
_MAPPED_BYTES = 1 << 24
_CACHED_BYTES = 1 << 19
_LOCATED_ITEMS = 1 << 21

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_SIGNED = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
_largest = np.maximum.reduce


def largest_pattern(load: Loader) -> int:
    """The largest of an array's items, each read as an unsigned integer."""
    return int(max(map(_largest, _runs(load)), default=0))


def any_nonfinite(load: Loader, dtype: str) -> bool:
    """Whether an array holds any NaN or Inf."""
    if dtype in _FNUZ or dtype == "float8_e8m0fnu":
        return any(nonfinite(run, dtype).any() for run in _runs(load))
    first = FIRST_NONFINITE[dtype]
    for run in _runs(load):
        sign = 1 << 8 * run.itemsize - 1
        if _largest(run) >= first | sign or _largest(run.view(_SIGNED[run.itemsize])) >= first:
            return True
    return False


def nonfinite(items: Items, dtype: str) -> NDArray[np.bool_]:
    """Marks the items that are NaN or Inf."""
    patterns = items.view(_UNSIGNED[items.itemsize])
    if dtype in _FNUZ or dtype == "float8_e8m0fnu":
        return np.asarray(patterns == (0x80 if dtype in _FNUZ else 0xFF))
    magnitude = (1 << 8 * items.itemsize - 1) - 1
    return np.asarray(patterns & magnitude >= FIRST_NONFINITE[dtype])


def locate(shape: Pair, marks: Callable[[Window], NDArray[Any]]) -> tuple[int, Pair]:
    """How many places of a matrix are marked, and the first of them."""
    count, first = 0, shape
    for rows, cols in patches(shape, _LOCATED_ITEMS):
        marked = marks((rows, cols))
        if found := int(np.count_nonzero(marked)):
            row, col = divmod(int(marked.argmax()), marked.shape[1])
            count, first = count + found, min(first, (rows.start + row, cols.start + col))
    return count, first


def _runs(load: Loader) -> Iterator[Items]:
    """Every item's pattern, in any order. `load` must cost little until its items are touched."""
    items = load()
    unsigned = _UNSIGNED[items.itemsize]
    if items.nbytes <= _CACHED_BYTES:
        if items.size:
            yield items.ravel("K").view(unsigned)
        return
    if not items.flags.forc:
        outer = max(range(items.ndim), key=lambda axis: items.strides[axis] * items.shape[axis])
        step = max(1, _MAPPED_BYTES * items.shape[outer] // items.nbytes)
        for at in range(0, items.shape[outer], step):
            yield load().swapaxes(0, outer)[at : at + step].ravel("K").view(unsigned)
        return
    mapped, cached = _MAPPED_BYTES // items.itemsize, _CACHED_BYTES // items.itemsize
    for start in range(0, items.size, mapped):
        # A fresh mapping lets go of the pages that the last one made resident.
        items = load() if start else items
        flat = items.ravel("K")[start : start + mapped].view(unsigned)
        for at in range(0, len(flat), cached):
            yield flat[at : at + cached]
