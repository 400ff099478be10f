"""A block scale is NaN, infinite or negative, so its whole block decodes wrongly."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Geometry, Pair, Window, swap_if
from fpqcli.checkpoints.stored import SCALE_TABLES, Stored
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.findings import Finding
from fpqcli.judging.bits import locate
from fpqcli.judging.block_scales import raw_scales, scale_grid


def bad_block_scales(tensor: TensorInfo, copy: Stored) -> Iterator[Finding]:
    """Reports the first bad block scale of a copy, and how many there are."""
    scales, grid = copy.scales, scale_grid(tensor, copy)

    def marks(part: int, window: Window) -> NDArray[np.bool_]:
        values = scales.values(raw_scales(copy, part, window))
        return ~((values >= 0) & (values < np.inf))

    found = [(part, *locate(grid, partial(marks, part))) for part in range(tensor.view.parts)]
    if not (count := sum(count for _, count, _ in found)):
        return
    part, _, (row, col) = next(place for place in found if place[1])
    raw = raw_scales(copy, part, (slice(row, row + 1), slice(col, col + 1)))
    value = float(scales.values(raw)[0, 0])
    what = "NaN" if np.isnan(value) else "negative" if value < 0 else "infinite"
    byte = f" (byte 0x{int(raw[0, 0]):02X})" if scales.encoding in SCALE_TABLES else ""
    more = f" {count:,} scales are NaN, infinite or negative in all." * (count > 1)
    block = _block_name(tensor, copy, part, (row * scales.height, col))
    message = f"the scale of {block} is {what}{byte}.{more} Export it again from finite weights."
    yield Finding("nonfinite-scale", "error", tensor.name, message)


def _block_name(tensor: TensorInfo, copy: Stored, part: int, at: Pair) -> str:
    """As --block numbers it. `at` is an oriented row and a column of scales."""
    geometry = Geometry(copy.format, tensor.view.matrix, copy.columnwise)
    row, col = swap_if(geometry.upright, (at[0] // (copy.format.block_rows or 1), at[1]))
    index = row * geometry.grid[1] + col
    spans = [f"{span.start}:{span.stop}" for span in geometry.span(index)]
    place = ", ".join([str(part)] * (tensor.view.parts > 1) + spans)
    which = "columnwise " * (copy.columnwise and len(tensor.copies) > 1)
    return f"{which}block {part * geometry.block_count + index} [{place}]"
