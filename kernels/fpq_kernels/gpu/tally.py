# mypy: allow-untyped-decorators, disable-error-code="import-untyped"
"""The kernels behind `measure` and `describe`.

Each program writes its tile's sums to a row of `partials`. Nothing is added atomically, so no
result depends on the order in which programs run. `totals` adds the rows up.

Both kernels halve their runs down to single elements and finish one before starting the next.
`tl.sum` of a product would cost two operations a term, and keep every product in a register.
"""

import triton
import triton.language as tl

from fpq_kernels.gpu import casts, tiles, totals
from fpq_kernels.gpu.scales import choose

FLUSHED = tl.constexpr(totals.FLUSHED)
NO_DATA = tl.constexpr(totals.NO_DATA)
FAINT = tl.constexpr(totals.FAINT)
INF = tl.constexpr(float("inf"))


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return x.reshape(x.shape[0], x.shape[1], x.shape[2] // 2, 2).split()


@triton.jit
def _one_if(a: tl.tensor, RELATION: tl.constexpr, b: tl.constexpr) -> tl.tensor:
    """1 or 0 in one instruction. With `tl.where`, ptxas gathers 64 predicates and spills them.

    Counting in fp32 is exact: no tile has 2^24 elements.
    """
    text: tl.constexpr = "set." + RELATION + ".f32.f32 $0, $1, $2;"
    operands = a, tl.full(a.shape, b, tl.float32)
    return tl.inline_asm_elementwise(text, "=f,f,f", operands, tl.float32, True, 1)


@triton.jit
def _add_three(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, f: tl.tensor
) -> tl.tuple:
    return a + d, b + e, c + f


@triton.jit
def _sum_three(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    """As `_sum` of each, but behind one barrier."""
    return tl.reduce((tl.sum(a, 1), tl.sum(b, 1), tl.sum(c, 1)), 0, _add_three)


@triton.jit
def _sum(per_run: tl.tensor) -> tl.tensor:
    """Of [threads, depth]. Going over the threads first would shuffle every row."""
    return tl.sum(tl.sum(per_run, 1), 0)


@triton.jit
def _max(per_run: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(per_run, 1), 0)


@triton.jit
def _store_row(partials: tl.tensor, fields: tl.tuple) -> None:
    row = partials + tl.program_id(0).to(tl.int64) * len(fields)
    for n in tl.static_range(len(fields)):
        tl.store(row + n, fields[n].to(tl.float64))


@triton.jit
def _compare(
    x: tl.tensor, encode: tl.tensor, decode: tl.tensor, sums: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """Adds to `sums` each run's comparison of its values x with their decoded values q."""
    if x.shape[2] > 1:
        even, odd = _halves(x)
        sums = _compare(odd, encode, decode, _compare(even, encode, decode, sums, S), S)
    else:
        xx, xq, qq, error, underflow, overflow, max_error = sums
        value = x.reshape(encode.shape)
        scaled = value * encode
        q = casts.nearest(scaled, S) * decode
        underflow = tl.fma(_one_if(q, "eq", 0.0), _one_if(value, "ne", 0.0), underflow)
        overflow += _one_if(tl.abs(scaled), "gt", S.element.overflow_threshold)
        if not S.aligned:
            # A q that overflowed fp32 was rounded up to 2^128, and is measured as that.
            value, q = value.to(tl.float64), q.to(tl.float64)
            q = tl.minimum(tl.maximum(q, -(2.0**128)), 2.0**128)
        miss = q - value
        xx = tl.fma(value, value, xx)
        if S.aligned:  # The sum of x * miss gives both of the others, as long as q is near x.
            xq = tl.fma(value, miss, xq)
        else:
            xq, qq = tl.fma(value, q, xq), tl.fma(q, q, qq)
        error, max_error = tl.fma(miss, miss, error), tl.maximum(max_error, tl.abs(miss))
        sums = xx, xq, qq, error, underflow, overflow, max_error
    return sums


@triton.jit
def measure(
    x: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    tensor_amax: tl.float32,
    to_range: tl.float32,
    tiles_in_line: tl.int32,
    rows: tl.int64,
    cols: tl.int64,
    row_stride: tl.int64,
    col_stride: tl.int64,
    blocks: tl.int64,
    per_row: tl.int64,
    per_block: tl.int64,
    factor: tl.float32,
    carry: tl.int32,
    emax: tl.int32,
    S: tl.constexpr,
) -> None:
    """Writes `totals.ERROR_FIELDS`, and each block's scale byte or what it has instead.

    The strided kernel is right for any input: it drops NaN and Inf, and sums in fp64. The aligned
    ones do neither, and `totals.fp32_sufficed` tells from their sums whether that mattered.
    """
    place = tiles.locate(tl.program_id(0), tiles_in_line, rows, cols, S)
    values = tiles.load_values((x, row_stride, col_stride), place, S)
    none = tl.zeros(values.shape[:2], tl.float32)
    if S.aligned:
        zero, nonfinite = none, 0.0
    else:
        zero, nonfinite = none.to(tl.float64), _sum(tl.sum(_one_if(tl.abs(values), "geu", INF), 2))
        values = tl.where(tl.abs(values) < INF, values, 0.0)

    run_amax = tl.max(tl.abs(values), 2)
    block_amax = tiles.over_block(run_amax, "max", S)
    code, encode, decode = choose(block_amax, (tensor_amax, to_range), (factor, carry, emax), S)
    held = block_amax > 0
    live = casts.nearest(block_amax * encode, S) * decode > 0
    code = tl.where(live, code, tl.where(held, FLUSHED, NO_DATA))
    if S.block_rows > 1:  # Only a tile's first row counts as the block.
        row = place[0].to(tl.int32)[:, None] + tl.arange(0, S.depth)[None, :]
        code = tl.where(row & (S.block_rows - 1) == 0, code, NO_DATA)
    layout = rows, blocks, 128 * per_row, 32 * per_row, per_row, 4 * per_block, per_block
    tiles.store_scales(scales, layout, place, code, S)

    sums = _compare(values, encode, decode, (zero, zero, zero, zero, none, none, zero), S)
    xx, xq, qq, error, underflow, overflow, max_error = sums
    overflow = tl.where(decode > 0, overflow, 0.0)
    ratio = tiles.over_block(error, "sum", S) / tiles.over_block(xx, "sum", S)
    if S.aligned:
        ratio = tl.where(block_amax < FAINT, INF, ratio)
    # Each of a block's runs adds its share of the block's ratio.
    ratio = tl.where(held, ratio * (S.run / (S.block_rows * S.block_cols)), 0.0)
    xx, xq, error = _sum_three(xx, xq, error)
    ratio, underflow, overflow = _sum_three(ratio, underflow, overflow)
    if S.aligned:
        xq, qq = xx + xq, xx + (2 * xq + error)
    else:
        qq = _sum(qq)
    max_error, amax = _max(max_error), casts.from_bits(tiles.tile_amax(run_amax))
    _store_row(
        partials, (xx, xq, qq, error, ratio, nonfinite, underflow, overflow, max_error, amax)
    )


@triton.jit
def _survey(x: tl.tensor, inside: tl.tensor, centre: tl.tensor, sums: tl.tuple) -> tl.tuple:
    """Adds to `sums` what `describe` needs of each run. What is not inside has loaded as zero."""
    if x.shape[2] > 1:
        even, odd = _halves(x)
        even_inside, odd_inside = _halves(inside)
        sums = _survey(odd, odd_inside, centre, _survey(even, even_inside, centre, sums))
    else:
        total, l1, s1, s2, s3, s4, nonfinite, high, low, least = sums
        value = x.reshape(total.shape)
        nonfinite += _one_if(tl.abs(value), "geu", INF)
        value = tl.where(tl.abs(value) < INF, value, 0.0)
        least = tl.minimum(least, tl.where(value != 0, tl.abs(value), INF))
        total += value.to(tl.float64)
        l1 += tl.abs(value.to(tl.float64))
        # The centre is one of the tile's values, so standing in for nothing it changes nothing.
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
    tiles_in_line: tl.int32,
    rows: tl.int64,
    cols: tl.int64,
    row_stride: tl.int64,
    col_stride: tl.int64,
    S: tl.constexpr,
) -> None:
    """Writes the row that `totals.value_sums` reads, with powers about the tile's first value.

    fp64 holds the fourth power of any fp32, and has digits to spare if that value is an outlier.
    """
    place = tiles.locate(tl.program_id(0), tiles_in_line, rows, cols, S)
    values = tiles.load_values((x, row_stride, col_stride), place, S)
    inside = tiles.inside(place, S)
    row, col = tiles.corner(tl.program_id(0), tiles_in_line, S)
    centre = tl.load(x + row * row_stride + col * col_stride).to(tl.float32)
    centre = tl.where(tl.abs(centre) < INF, centre, 0.0)

    none = tl.zeros(values.shape[:2], tl.float32)
    zero, first = none.to(tl.float64), none + centre
    sums = zero, zero, zero, zero, zero, zero, none, first, first, none + INF
    total, l1, s1, s2, s3, s4, nonfinite, high, low, least = _survey(values, inside, centre, sums)
    total, l1, s1 = _sum_three(total, l1, s1)
    s2, s3, s4 = _sum_three(s2, s3, s4)
    nonfinite = _sum(nonfinite)
    count = tl.minimum(rows - row, S.tile_rows) * tl.minimum(cols - col, tiles.TILE_COLS)
    high, low, least = _max(high), -_max(-low), -_max(-least)
    _store_row(partials, (total, l1, s1, s2, s3, s4, nonfinite, count, high, low, least, centre))
