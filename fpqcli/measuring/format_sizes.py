"""The bytes that a matrix takes in a format, and whether a GEMM can take it."""

import math
from functools import lru_cache

from fpq_kernels.internal import Format, Geometry, Pair, ceil_div, swap_if
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.stored import Size

#: A format, or the name of a plain dtype.
Storage = Format | str

#: cuBLASLt wants each row of an operand to start on such a boundary.
_ROW_BYTES = 16


def matrix_size(fmt: Storage, matrix: Pair, columnwise: bool) -> Size:
    """The bytes that a matrix takes in a format or a plain dtype."""
    if isinstance(fmt, str):
        rows, cols = swap_if(columnwise, matrix)
        return Size(rows * ceil_div(cols * BITS[fmt], 8))
    return format_size(fmt, matrix, columnwise)


@lru_cache(maxsize=4096)
def format_size(fmt: Format, matrix: Pair, columnwise: bool) -> Size:
    """The bytes of a quantized matrix's codes and scales, and of the padding that a GEMM needs."""
    if 0 in matrix:
        return Size()
    geometry = Geometry(fmt, matrix, columnwise)
    rows, cols = swap_if(geometry.transposed, matrix)
    scales = math.prod(geometry.oriented_scales) * fmt.scale_bytes
    tensor_scale = 4 * geometry.amax_shape[0] if fmt.rule == "two_level" else 0
    return Size(
        rows * ceil_div(cols * fmt.element.bits, 8),
        scales + tensor_scale,
        math.prod(geometry.padded_scales) * fmt.scale_bytes - scales,
    )


def gemm_multiples(fmt: Format, columnwise: bool) -> Pair:
    """What the rows and the columns must be multiples of.

    Transformer Engine wants whole blocks both ways, and FP8 with fp32 scales multiples of 16.
    """
    side = fmt.block_cols if fmt.scale_bytes == 1 else 16
    along = max(side, _ROW_BYTES * fmt.element.codes_per_byte)
    return swap_if(columnwise, (side, along))


def splits_block(fmt: Format, columnwise: bool, axis: int, shard: int) -> bool:
    """Whether cutting an axis into shards of this length cuts through blocks.

    A scale for a whole row or tensor is no block here: each shard has its own.
    """
    side = swap_if(columnwise, (fmt.block_rows, fmt.block_cols))[axis]
    return side > 0 and shard % side != 0
