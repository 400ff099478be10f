"""Compares two tensors by their bytes and, where those differ, by their decoded values."""

from typing import Any, NamedTuple

import numpy as np

from fpq_kernels.internal import (
    Backend,
    ErrorSums,
    HostMatrix,
    Recipe,
    Window,
    parse_format,
    patches,
)
from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.stored import Stored
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.measuring.cases import decode
from fpqcli.workflows.diff.pairs import Pair, Side

WINDOW_ITEMS = 1 << 20
#: How much is mapped at once, and how much of that is compared in one step.
_MAPPED_BYTES, _CACHED_BYTES = 1 << 24, 1 << 19
#: One layout divides by a tensor scale, and another multiplies by its rounded reciprocal.
FP32_ROUNDING = 2.0**-21


class ValueDifference(NamedTuple):
    """How far two tensors' values are apart."""

    is_same: bool
    #: They take the partner's values as the signal.
    errors: ErrorSums


def same_bytes(a: TensorInfo, b: TensorInfo) -> bool:
    """Whether two tensors are stored alike and have the same bytes, which needs no decoding."""
    if _storage(a) != _storage(b) or not a.arrays or len(a.arrays) != len(b.arrays):
        return False
    return all(map(_same_array, a.arrays, b.arrays))


def value_difference(
    pair: Pair, ours: Side, other: Side, backend: Backend[Any], sample: bool = False
) -> ValueDifference:
    """Decodes both sides a window at a time. With `sample`, only the first window is compared."""
    is_same, sums, tensor = True, [], pair.tensor
    rounding = FP32_ROUNDING * (isinstance(ours, Stored) and pair.is_quantized_twice)
    windows = patches(tensor.view.matrix, WINDOW_ITEMS)
    for part in range(tensor.view.parts):
        for window in windows:
            x, y = (read(side, part, window, backend) for side in (other, ours))
            is_same = is_same and _same_values(x.to_float32(), y.to_float32(), rounding)
            # The format only says what a block is, which no figure of a diff depends on.
            sums.append(backend.measure(x, Recipe(parse_format("mxfp8"), stored=y)).errors)
            if sample:
                return ValueDifference(is_same, sums[0])
    return ValueDifference(is_same, ErrorSums.total(sums))


def read(side: Side, part: int, window: Window, backend: Backend[Any]) -> HostMatrix:
    """The values of a window of one expert."""
    if isinstance(side, Stored):
        return backend.to_host(decode(backend, side, part, window))
    return side.planes(part).read(window)


def _same_values(x: Any, y: Any, rounding: float) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.isclose(x, y, rounding, 0, equal_nan=True).all())


def _storage(tensor: TensorInfo) -> object:
    copies = [
        (c.format, c.columnwise, c.scales.order, c.tensor_scale and c.tensor_scale.meaning)
        for c in tensor.copies
    ]
    return tensor.kind, tensor.dtype, tensor.shape, tensor.producer, tensor.fused_rows, copies


def _same_array(a: Array, b: Array) -> bool:
    if (a.dtype, a.shape, a.transposed) != (b.dtype, b.shape, b.transposed):
        return False
    for start in range(0, max(1, a.nbytes), _MAPPED_BYTES):
        # A fresh mapping lets go of the pages that the last one made resident.
        x, y = a.load(), b.load()
        if not (x.flags.c_contiguous and y.flags.c_contiguous):
            return np.array_equal(x.view(f"u{x.itemsize}"), y.view(f"u{y.itemsize}"))
        x, y = (items.reshape(-1).view(np.uint8)[start : start + _MAPPED_BYTES] for items in (x, y))
        for at in range(0, len(x), _CACHED_BYTES):
            p, q = x[at : at + _CACHED_BYTES], y[at : at + _CACHED_BYTES]
            word = np.uint8 if len(p) % 8 else np.uint64
            if not np.array_equal(p.view(word), q.view(word)):
                return False
    return True
