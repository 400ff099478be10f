"""Shapes: of a tensor's blocks, and of the data and scales that `quantize` makes of it.

A matrix is *oriented* when its blocks run along its rows. Columnwise, that is the transpose.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.formats import WHOLE, Format, FormatError, suggest

SCALE_LAYOUTS = ("compact", "padded", "swizzled")

#: Blackwell GEMMs read one-byte scales in tiles of this many rows and blocks.
SCALE_TILE = (128, 4)

Pair = tuple[int, int]
#: Rows and columns, each with a start and a stop.
Window = tuple[slice, slice]


def ceil_div(n: int, d: int) -> int:
    """Divides and rounds up."""
    return -(-n // d)


def round_up(n: int, multiple: int) -> int:
    """Rounds up to a multiple."""
    return ceil_div(n, multiple) * multiple


def swap_if(condition: bool, pair: Pair) -> Pair:
    """Returns the pair, reversed if the condition holds."""
    return (pair[1], pair[0]) if condition else pair


def matrix_shape(shape: tuple[int, ...]) -> Pair:
    """Returns the shape of a tensor as a matrix, with its leading axes flattened into rows."""
    return math.prod(shape[:-1]), (shape[-1] if shape else 1)


def stores_transpose(fmt: Format, columnwise: bool) -> bool:
    """Whether data and scales are those of the transposed matrix.

    Transformer Engine leaves columnwise MXFP8 untransposed, and MXFP6 follows it. MXFP4 cannot:
    the two codes of a byte must belong to one block.
    """
    is_mx = fmt.scale_dtype == "float8_e8m0fnu"
    return columnwise and not (is_mx and fmt.element.codes_per_byte == 1)


# Compared by identity, so that a cached instance is a cheap key for a back end's own caches.
@dataclass(frozen=True, eq=False)
class Geometry:
    """The shapes of the blocks, data and scales of one tensor in one format and orientation."""

    format: Format
    shape: tuple[int, ...]
    columnwise: bool = False
    scale_layout: str = "compact"

    def __post_init__(self) -> None:
        if self.scale_layout not in SCALE_LAYOUTS:
            hint = suggest(str(self.scale_layout), SCALE_LAYOUTS)
            raise ValueError(f"unknown scale_layout {self.scale_layout!r}. {hint}")
        if self.scale_layout == "swizzled" and self.format.scale_dtype == "float32":
            raise FormatError(f"{self.format} has fp32 scales, which have no swizzled layout.")

    @cached_property
    def matrix(self) -> Pair:
        """The tensor's shape as a matrix."""
        return matrix_shape(self.shape)

    @cached_property
    def oriented(self) -> Pair:
        """The shape of the matrix whose rows the blocks run along."""
        return swap_if(self.columnwise, self.matrix)

    @cached_property
    def transposed(self) -> bool:
        """Whether the data and scales are stored as those of the transposed matrix."""
        return stores_transpose(self.format, self.columnwise)

    @cached_property
    def upright(self) -> bool:
        """Whether blocks run down the columns of the stored data."""
        return self.columnwise and not self.transposed

    @cached_property
    def block(self) -> Pair:
        """Rows and columns of a full block of the oriented matrix."""
        rows, cols = self.oriented
        return self.format.block_rows or max(rows, 1), self.format.block_cols or max(cols, 1)

    @cached_property
    def oriented_grid(self) -> Pair:
        """How many blocks the oriented matrix has, down and across."""
        rows, cols = self.oriented
        fmt = self.format
        return (
            1 if fmt.block_rows == WHOLE else ceil_div(rows, fmt.block_rows),
            1 if fmt.block_cols == WHOLE else ceil_div(cols, fmt.block_cols),
        )

    @cached_property
    def grid(self) -> Pair:
        """How many blocks there are down and across, in the order that their scales are stored."""
        return swap_if(self.upright, self.oriented_grid)

    @cached_property
    def block_count(self) -> int:
        """The number of blocks. An empty tensor has none."""
        return math.prod(self.grid) if math.prod(self.shape) else 0

    def span(self, index: int) -> Window:
        """The rows and columns, in the untransposed matrix, of a block of `grid`."""
        if not 0 <= index < self.block_count:
            raise IndexError(f"block {index} does not exist: there are {self.block_count}")
        i, j = swap_if(self.transposed, divmod(index, self.grid[1]))
        height, width = swap_if(self.columnwise, self.block)
        rows, cols = self.matrix
        return (
            slice(i * height, min((i + 1) * height, rows)),
            slice(j * width, min((j + 1) * width, cols)),
        )

    def block_sizes(self) -> NDArray[np.int64]:
        """How many elements each block of `grid` has: fewer at the edges."""
        heights, widths = (
            np.minimum(step, size - step * np.arange(count, dtype=np.int64))
            for size, step, count in zip(self.oriented, self.block, self.oriented_grid, strict=True)
        )
        return np.outer(widths, heights) if self.upright else np.outer(heights, widths)

    @cached_property
    def data_shape(self) -> tuple[int, ...]:
        """The shape of the stored codes, in bytes."""
        shape = self.oriented if self.transposed else self.shape
        if self.format.element.codes_per_byte == 1:
            return shape
        return (*shape[:-1], ceil_div(self.oriented[1], 2))

    @cached_property
    def oriented_scales(self) -> Pair:
        """The shape of the scales without padding. A tile's one-byte scale repeats in each row."""
        if self.format.scale_dtype == "float32":
            return self.oriented_grid
        return self.oriented[0], self.oriented_grid[1]

    @cached_property
    def padded_scales(self) -> Pair:
        """`oriented_scales` with the padding that a GEMM needs."""
        rows, blocks = self.oriented_scales
        fmt = self.format
        if fmt.scale_dtype != "float32":
            return round_up(rows, SCALE_TILE[0]), round_up(blocks, SCALE_TILE[1])
        if fmt.block_cols == WHOLE:
            return rows, blocks
        return (round_up(rows, 4), blocks) if fmt.block_rows == 1 else (rows, round_up(blocks, 4))

    @cached_property
    def stored_scales(self) -> Pair:
        """`oriented_scales` with whatever padding the scale layout has."""
        return self.oriented_scales if self.scale_layout == "compact" else self.padded_scales

    @cached_property
    def scales_flipped(self) -> bool:
        """Whether the stored scales are the transpose of the oriented ones."""
        if self.scale_layout == "swizzled":
            return False
        is_1x128 = (self.format.block_rows, self.format.block_cols) == (1, 128)
        return self.upright or (is_1x128 and self.scale_layout == "padded")

    @cached_property
    def scale_shape(self) -> tuple[int, ...]:
        """The shape of the `scale_inv` that `quantize` returns."""
        if self.format.is_one_block:
            return (1,)
        if self.scale_layout == "swizzled":
            return (math.prod(self.padded_scales),)
        return swap_if(self.scales_flipped, self.stored_scales)

    @cached_property
    def amax_shape(self) -> tuple[int]:
        """The shape of the `amax` that `quantize` returns."""
        return (self.oriented[0] if self.format.row_scaled else 1,)
