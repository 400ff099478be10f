"""Reads a quantized tensor's block scales, without their padding, for the rules."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from fpq_kernels.internal import Pair, Window, bands, ceil_div, swap_if
from fpqcli.checkpoints.containers.archive import Items, gathered
from fpqcli.checkpoints.containers.dtypes import item_type
from fpqcli.checkpoints.stored import SCALE_TABLES, Stored
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.judging.bits import FIRST_NONFINITE, largest_pattern

#: UE5M3 has the same bad bytes as E8M0: no sign, and 0xFF for NaN.
_SCALE_DTYPES = {"e4m3": "float8_e4m3fn", "e8m0": "float8_e8m0fnu", "ue5m3": "float8_e8m0fnu"}
_BAND_SCALES = 1 << 19


def scale_grid(tensor: TensorInfo, copy: Stored) -> Pair:
    """The rows and columns of block scales of the matrix, or of one expert of a stack."""
    fmt, (rows, cols) = copy.format, swap_if(copy.columnwise, tensor.view.matrix)
    if fmt.is_one_block:
        return 1, 1
    return ceil_div(rows, copy.scales.height), ceil_div(cols, fmt.block_cols or cols)


def scale_bands(tensor: TensorInfo, copy: Stored) -> Iterator[Items]:
    """Yields all of a copy's block scales as they are stored, a band at a time."""
    grid = scale_grid(tensor, copy)
    for part in range(tensor.view.parts):
        for window in bands(grid, _BAND_SCALES):
            yield raw_scales(copy, part, window)


def largest_scale(tensor: TensorInfo, copy: Stored) -> float | None:
    """The largest block scale, or None if any is NaN, infinite or has its sign bit set."""
    scales = copy.scales
    dtype = _SCALE_DTYPES.get(scales.encoding, scales.encoding)
    if scales.array and scales.file_bytes == scales.used_bytes:
        pattern = largest_pattern(scales.array.load)
    else:  # padding may hold anything
        pattern = max(largest_pattern(band.view) for band in scale_bands(tensor, copy))
    if pattern >= FIRST_NONFINITE[dtype]:
        return None
    if (table := SCALE_TABLES.get(scales.encoding)) is not None:
        return float(table[pattern])
    item = item_type(dtype)
    return float(scales.values(np.array([pattern], f"u{item.itemsize}").view(item))[0])


def raw_scales(copy: Stored, part: int, window: Window) -> Items:
    """A window of one expert's block scales, as they are stored."""
    return gathered(partial(copy.scales.rows, part), *window)
