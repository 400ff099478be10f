# mypy: allow-untyped-decorators, disable-error-code="import-untyped,operator"
# In Triton, a list comprehension makes a tuple.
"""The kernel behind `describe`: the extremes and the moments of a matrix's values."""

import triton
import triton.language as tl

from fpq_kernels.gpu import memory, tiles
from fpq_kernels.gpu.comparison import one_if
from fpq_kernels.gpu.parameters import Matrix, Partials
from fpq_kernels.gpu.tally import store_partials
from fpq_kernels.gpu.tiles import INF


@triton.jit
def _value(x: tl.tensor, matrix: tl.tuple, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    value = tl.load(x + row * matrix.row_stride + col * matrix.col_stride)
    return tiles.finite(value.to(tl.float32))


@triton.jit
def _centre(x: tl.tensor, matrix: tl.tuple) -> tl.tensor:
    """The median of three values, so that one outlier is never what the powers are taken about."""
    rows, cols = matrix.rows, matrix.cols
    a, b = _value(x, matrix, 0, 0), _value(x, matrix, rows >> 1, cols >> 2)
    c = _value(x, matrix, rows - 1, cols - 1)
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def _add_up(x: tl.tensor, inside: tl.tensor, centre: tl.tensor, sums: tl.tuple) -> tl.tuple:
    """Adds a tile's values to each thread's `sums`. What is not inside has loaded as zero."""
    if x.shape[2] > 1:
        xs, insides = tiles.halves(x), tiles.halves(inside)
        sums = _add_up(xs[1], insides[1], centre, _add_up(xs[0], insides[0], centre, sums))
    else:
        total, l1, s1, s2, s3, s4, nonfinite, high, low, least = sums
        value = x.reshape(total.shape)
        nonfinite += one_if(tl.abs(value), "geu", INF)
        value = tiles.finite(value)
        least = tl.minimum(least, tl.where(value != 0, tl.abs(value), INF))
        total += value.to(tl.float64)
        l1 += tl.abs(value.to(tl.float64))
        # The centre is one of the values, so standing in for nothing it changes nothing.
        value = tl.where(inside.reshape(total.shape), value, centre)
        high, low = tl.maximum(high, value), tl.minimum(low, value)
        distance = value.to(tl.float64) - centre.to(tl.float64)
        square = distance * distance
        s3, s4 = tl.fma(square, distance, s3), tl.fma(square, square, s4)
        sums = total, l1, s1 + distance, s2 + square, s3, s4, nonfinite, high, low, least
    return sums


@triton.jit
def describe(
    x: tl.tensor,
    partials: tl.tensor,
    where: Partials,
    tile_count: tl.int32,
    matrix: Matrix,
    S: tl.constexpr,
) -> None:
    """Writes `totals.VALUE_FIELDS`. fp64 holds the fourth power of any fp32."""
    centre = _centre(x, matrix)
    none = tl.full((S.threads, 1), 0, tl.float32)
    zero, first = none.to(tl.float64), none + centre
    sums = zero, zero, zero, zero, zero, zero, none, first, first, none + INF
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        place = tiles.locate(tile, matrix, S)
        SHAPE: tl.constexpr = S.threads, 1, S.depth * S.run
        values = memory.load_values(x, matrix, place, S).reshape(SHAPE)
        sums = _add_up(values, tiles.inside(place, S).reshape(SHAPE), centre, sums)
    added = [tl.sum(field.to(tl.float64)) for field in sums[:7]]
    largest = tl.max(sums[7]), tl.max(-sums[8]), tl.max(-sums[9]), centre
    store_partials(partials, where, added + largest)
