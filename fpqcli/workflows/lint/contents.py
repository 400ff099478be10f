"""NaN, Inf and negative numbers among a tensor's block scales, codes and values."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Geometry, Pair, Window, bands, ceil_div, swap_if
from fpqcli.checkpoints.containers.archive import Array, Items, gathered
from fpqcli.checkpoints.containers.dtypes import item_type
from fpqcli.checkpoints.stored import SCALE_TABLES, Stored
from fpqcli.checkpoints.tensors import TensorInfo, planes_of
from fpqcli.findings import Finding
from fpqcli.workflows.lint.bits import (
    CAN_BE_NONFINITE,
    FIRST_NONFINITE,
    any_nonfinite,
    largest_pattern,
    locate,
    nonfinite,
)

_SCALE_DTYPES = {"e4m3": "float8_e4m3fn", "e8m0": "float8_e8m0fnu"}
_BAND_SCALES = 1 << 19
_EXPORT_AGAIN = "Export it again from finite weights."


def scale_grid(tensor: TensorInfo, copy: Stored) -> Pair:
    """Of one part, as `copy.scales.rows` gives it."""
    fmt, (rows, cols) = copy.format, swap_if(copy.columnwise, tensor.view.matrix)
    if fmt.is_one_block:
        return 1, 1
    return ceil_div(rows, copy.scales.height), ceil_div(cols, fmt.block_cols or cols)


def scale_bands(tensor: TensorInfo, copy: Stored) -> Iterator[Items]:
    grid = scale_grid(tensor, copy)
    for part in range(tensor.view.parts):
        for window in bands(grid, _BAND_SCALES):
            yield _raw_scales(copy, part, window)


def largest_scale(tensor: TensorInfo, copy: Stored) -> float | None:
    """Without the tensor scale. None if any is NaN, infinite or has its sign bit set."""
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


def bad_block_scales(tensor: TensorInfo, copy: Stored) -> Iterator[Finding]:
    scales, grid = copy.scales, scale_grid(tensor, copy)

    def marks(part: int, window: Window) -> NDArray[np.bool_]:
        values = scales.values(_raw_scales(copy, part, window))
        return ~((values >= 0) & (values < np.inf))

    found = [(part, *locate(grid, partial(marks, part))) for part in range(tensor.view.parts)]
    if not (count := sum(count for _, count, _ in found)):
        return
    part, _, (row, col) = next(place for place in found if place[1])
    raw = _raw_scales(copy, part, (slice(row, row + 1), slice(col, col + 1)))
    value = float(scales.values(raw)[0, 0])
    what = "NaN" if np.isnan(value) else "negative" if value < 0 else "infinite"
    byte = f" (byte 0x{int(raw[0, 0]):02X})" if scales.encoding in SCALE_TABLES else ""
    more = f" {count:,} scales are NaN, infinite or negative in all." * (count > 1)
    block = _block_name(tensor, copy, part, (row * scales.height, col))
    message = f"the scale of {block} is {what}{byte}.{more} {_EXPORT_AGAIN}"
    yield Finding("nonfinite-scale", "error", tensor.name, message)


def nonfinite_codes(tensor: TensorInfo, copy: Stored) -> Iterator[Finding]:
    dtype = copy.format.element.dtype
    if copy.format.element.bits < 8:
        return
    parts, (rows, cols) = tensor.view.parts, swap_if(copy.columnwise, tensor.view.matrix)

    def marks(part: int, window: Window) -> NDArray[np.bool_]:
        return nonfinite(gathered(partial(copy.codes, part), *window), dtype)

    found = [
        (part, *locate((rows, cols), partial(marks, part)))
        for part in range(parts)
        if any_nonfinite(partial(copy.codes, part, slice(0, rows)), dtype)
    ]
    if found:
        part, _, place = found[0]
        count = sum(count for _, count, _ in found)
        which = "columnwise " * (copy.columnwise and len(tensor.copies) > 1)
        first = _position(tensor, part, swap_if(copy.columnwise, place))
        message = (
            f"NaN or Inf in {count:,} of its {which}FP8 codes, the first at {first}. Export it "
            "again from finite weights, clamping before the cast."
        )
        yield Finding("nonfinite-value", "error", tensor.name, message)


def nonfinite_values(tensor: TensorInfo, array: Array) -> Iterator[Finding]:
    if array.dtype not in CAN_BE_NONFINITE or not any_nonfinite(array.load, array.dtype):
        return
    planes, (parts, matrix) = planes_of(array, tensor.view), tensor.view

    def marks(part: int, window: Window) -> NDArray[np.bool_]:
        return nonfinite(gathered(lambda rows: planes(part).load()[rows], *window), array.dtype)

    found = [(part, *locate(matrix, partial(marks, part))) for part in range(parts)]
    part, _, place = next(place for place in found if place[1])
    message = (
        f"NaN or Inf in {sum(count for _, count, _ in found):,} of its {array.dtype} values, the "
        f"first at {_position(tensor, part, place)}. Check the model that it was exported from."
    )
    yield Finding("nonfinite-value", "error", tensor.name, message)


def _raw_scales(copy: Stored, part: int, window: Window) -> Items:
    return gathered(partial(copy.scales.rows, part), *window)


def _block_name(tensor: TensorInfo, copy: Stored, part: int, at: Pair) -> str:
    """As --block numbers it. `at` is an oriented row and a column of scales."""
    geometry = Geometry(copy.format, tensor.view.matrix, copy.columnwise)
    row, col = swap_if(geometry.upright, (at[0] // (copy.format.block_rows or 1), at[1]))
    index = row * geometry.grid[1] + col
    spans = [f"{span.start}:{span.stop}" for span in geometry.span(index)]
    place = ", ".join([str(part)] * (tensor.view.parts > 1) + spans)
    which = "columnwise " * (copy.columnwise and len(tensor.copies) > 1)
    return f"{which}block {part * geometry.block_count + index} [{place}]"


def _position(tensor: TensorInfo, part: int, place: Pair) -> list[int]:
    rows, cols = tensor.view.matrix
    flat = (part * rows + place[0]) * cols + place[1]
    return [int(n) for n in np.unravel_index(flat, tensor.shape or (1,))]
