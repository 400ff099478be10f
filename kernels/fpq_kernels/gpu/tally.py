# mypy: allow-untyped-decorators, disable-error-code="import-untyped,assignment,operator"
# In Triton, a list comprehension makes a tuple.
"""The kernels behind `measure` and the figures of single blocks.

A program takes several tiles and leaves one column of partial sums, which `finish` adds up. No
floating-point sum is atomic, so no result depends on the order in which programs run.
"""

import triton
import triton.language as tl

from fpq_kernels import histogram
from fpq_kernels.gpu import casts, counts, memory, tiles
from fpq_kernels.gpu.comparison import compare, needs_care, tensor_amax
from fpq_kernels.gpu.parameters import Buffers, Layout, Matrix, Noise, Partials
from fpq_kernels.gpu.tiles import INF

HISTOGRAM_SHIFT = tl.constexpr(histogram.HISTOGRAM_SHIFT)


@triton.jit
def store_partials(partials: tl.tensor, where: tl.tuple, fields: tl.tuple) -> None:
    column = partials + where.first + tl.program_id(0)
    for n in tl.static_range(len(fields)):
        tl.store(column + n * where.capacity, fields[n].to(tl.float64))


@triton.jit
def finish(
    partials: tl.tensor, totals: tl.tensor, count: tl.int64, added: tl.int32, S: tl.constexpr
) -> None:
    """A program for each field. The first `added` are sums, and the others maxima."""
    field = partials + tl.program_id(0) * count
    total, largest = tl.zeros((1024,), tl.float64), tl.full((1024,), -INF, tl.float64)
    for first in range(0, count, 1024):
        at = first + tl.arange(0, 1024)
        part = tl.load(field + at, at < count, other=0.0)
        total, largest = total + part, tl.maximum(largest, tl.where(at < count, part, largest))
    found = tl.where(tl.program_id(0) < added, tl.sum(total, 0), tl.max(largest, 0))
    tl.store(totals + tl.program_id(0), found)


@triton.jit
def _log2(x: tl.tensor) -> tl.tensor:
    """In fp64, good to about 1e-7, subnormals included."""
    tiny = x < 2.0**-100
    raised = casts.bits(tl.where(tiny, x * 2.0**64, x))
    exponent = (raised - 0x3F3504F3) >> 23  # Less the bits of sqrt(1/2), so that m is near 1.
    m = casts.from_bits(raised - (exponent << 23))
    t = (m - 1.0) / (m + 1.0)  # log2(m) = 2 atanh(t) / ln 2, and |t| < 0.172.
    u = t * t
    series = tl.fma(tl.fma(tl.fma(tl.fma(u, 1 / 9, 1 / 7), u, 1 / 5), u, 1 / 3), u, 1.0)
    whole = exponent - tl.where(tiny, 64, 0)
    return whole.to(tl.float64) + (t * series * 2.88539008).to(tl.float64)


@triton.jit
def _no_blocks(S: tl.constexpr) -> tl.tuple:
    zero = tl.full((S.threads,), 0, tl.float64)
    none = zero.to(tl.float32)
    return zero, zero, zero, zero, none, none, none - INF


@triton.jit
def _count_blocks(
    histogram: tl.tensor, sums: tl.tuple, counted: tl.tensor, blocks: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """Adds the blocks that are `counted` to the histogram, and returns each thread's new `sums`.

    A block that held data but decodes to zeros goes to the bin after the scales' own, and one with
    no data to the spare bin.
    """
    held, live, code, scale = blocks
    total, squares, log_total, log_squares, unheld, highest, negated_lowest = sums
    live &= counted
    if S.free_scales:
        code = casts.bits(scale) >> HISTOGRAM_SHIFT
        exact = tl.where(live, scale, 0.0).to(tl.float64)
        log = _log2(tl.where(live, scale, 1.0))
        total, squares = total + tl.sum(exact, 1), squares + tl.sum(exact * exact, 1)
        log_total, log_squares = log_total + tl.sum(log, 1), log_squares + tl.sum(log * log, 1)
        highest = tl.maximum(highest, tl.max(tl.where(live, scale, 0.0), 1))
        lowest = tl.min(tl.where(live, scale, INF), 1)
        negated_lowest = tl.maximum(negated_lowest, -lowest)
    if S.is_stored:  # Only stored codes can give values to a block whose original has none.
        unheld += tl.sum((live & ~held).to(tl.float32), 1)
    counts.add(histogram, tl.where(live, code, tl.where(counted & held, S.bins, S.bins + 1)))
    return total, squares, log_total, log_squares, unheld, highest, negated_lowest


@triton.jit
def _store_sums(
    partials: tl.tensor,
    where: tl.tuple,
    added: tl.tuple,
    largest: tl.tuple,
    blocks: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Writes `totals.ERROR_FIELDS` from what each thread has."""
    zero = tl.zeros((), tl.float64)
    if S.free_scales or S.is_stored:
        of_scales = [tl.sum(field.to(tl.float64), 0) for field in blocks[:5]]
        extremes = tl.max(blocks[5], 0), tl.max(blocks[6], 0)
    else:
        of_scales, extremes = (zero, zero, zero, zero, zero), (zero, zero)
    sums = [tl.sum(field.to(tl.float64), 0) for field in added]
    maxima = [tl.max(field, 0) for field in largest]
    store_partials(partials, where, sums + of_scales + maxima + extremes)


@triton.jit
def _store_blocks(table: tl.tensor, fields: tl.tuple, place: tl.tuple, S: tl.constexpr) -> None:
    """Writes a value for each block to an fp64 table of [fields, blocks along, blocks down].

    A block that is a whole row has an entry for each tile that it passes through.
    """
    row, col = tiles.own_firsts(place, S)
    down = tiles.per(place[2] + (S.block_rows - 1), S.block_rows)
    along = tiles.per(place[3] + (S.block_cols - 1), S.block_cols)
    first = tiles.per(col, S.block_cols) * down + tiles.per(row, S.block_rows)
    at = table + first[None, :] + tl.arange(0, S.depth)[:, None]
    mask = (tiles.leads_block(place, S) & tiles.runs_inside(place, S)).permute(1, 0)
    for n in tl.static_range(len(fields)):
        memory.store_per_run(at + n * down * along, fields[n].to(tl.float64), mask)


@triton.jit
def measure(
    x: tl.tensor,
    buffers: Buffers,
    partials: tl.tensor,
    histogram: tl.tensor,
    flags: tl.tensor,
    table: tl.tensor,
    noise: Noise,
    alone: tl.int32,
    where: Partials,
    tile_count: tl.int32,
    matrix: Matrix,
    layout: Layout,
    S: tl.constexpr,
) -> None:
    """Sums the error of every tile, and counts its scales.

    It is launched twice. The first launch, in fp32, leaves out each tile that needs care and sets
    its flag, and also the counter after the histogram. The careful launch does just those tiles. A
    stored matrix has only the careful launch. `table` is for `close_rows`.
    """
    own = counts.begin(S.bins + 1, S)
    any_flag = histogram + S.bins + 1
    if S.careful and not S.is_stored:
        tile_count = tl.where(tl.load(any_flag) != 0, tile_count, 0)
    zero = tl.full((S.threads,), 0, tl.float64)
    none = zero.to(tl.float32)
    # A thread's four counts are exact in fp32.
    added, largest = (zero, zero, zero, zero, none, none, none, none, zero), (none, none)
    blocks, scaled_by = _no_blocks(S), tensor_amax(buffers, S)
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        if tl.load(flags + tile) != 0 if S.careful and not S.is_stored else True:
            place = tiles.locate(tile, matrix, S)
            values = memory.load_values(x, matrix, place, S)
            runs = compare(values, buffers, (scaled_by, noise, layout, alone), place, S)
            signal = tiles.over_block(runs.xx, "sum", S)
            # Each run adds its own share of its block's ratio of error to signal.
            ratio = tl.sum(tl.where(signal > 0, runs.error / signal, 0.0), 1)
            leads = tiles.leads_block(place, S)
            sums = [tl.sum(field, 1) for field in runs[:4] + runs[5:9]]
            sums += (tl.zeros_like(ratio) if S.spans_tiles else ratio,)
            maxima = tl.max(runs.max_error, 1), tl.max(runs.amax, 1)
            if not S.careful:
                left_out = needs_care(runs, ratio, S)
                tl.store(flags + tile, left_out.to(tl.int32))
                tl.store(any_flag, 1, left_out)
                sums = [tl.where(left_out, 0.0, field) for field in sums]
                maxima = [tl.where(left_out, 0.0, field) for field in maxima]
                leads &= ~left_out
            added = [added[n] + sums[n].to(added[n].dtype) for n in (0, 1, 2, 3, 4, 5, 6, 7, 8)]
            largest = [tl.maximum(largest[n], maxima[n]) for n in (0, 1)]
            if S.spans_tiles:
                error = tiles.over_block(runs.error, "sum", S)
                fields = error, signal, runs.block_amax, runs.live, runs.scale, runs.code
                _store_blocks(table, fields[: 5 if S.free_scales else 6], place, S)
            else:
                found = runs.block_amax > 0, runs.live, runs.code, runs.scale
                blocks = _count_blocks(own, blocks, leads, found, S)
    _store_sums(partials, where, added, (largest[0], largest[1], none + scaled_by), blocks, S)
    counts.end(own, histogram, S.bins + 1, S)


@triton.jit
def close_rows(
    table: tl.tensor,
    partials: tl.tensor,
    histogram: tl.tensor,
    where: Partials,
    rows: tl.int64,
    pieces: tl.int64,
    S: tl.constexpr,
) -> None:
    """Counts blocks that are whole rows, a thread for each, from the table that `measure` wrote."""
    own = counts.begin(S.bins + 1, S)
    row = tl.program_id(0).to(tl.int64) * S.threads + tl.arange(0, S.threads)
    inside, field = row < rows, rows * pieces
    zero = tl.full((S.threads,), 0, tl.float64)
    found = zero, zero, zero, zero
    for piece in range(pieces):
        at = table + piece * rows + row
        found = [found[n] + tl.load(at + n * field, inside, other=0.0) for n in (0, 1, 2, 3)]
    error, signal, held, live = found
    scale = tl.load(table + 4 * field + row, inside, other=0.0).to(tl.float32)[:, None]
    code = 0 if S.free_scales else tl.load(table + 5 * field + row, inside).to(tl.int32)[:, None]
    found = (held > 0)[:, None], (live > 0)[:, None], code, scale
    blocks = _count_blocks(own, _no_blocks(S), inside[:, None], found, S)
    ratio = tl.where(signal > 0, error / signal, 0.0)
    added = zero, zero, zero, zero, zero, zero, zero, zero, ratio
    _store_sums(partials, where, added, (zero, zero, zero), blocks, S)
    counts.end(own, histogram, S.bins + 1, S)


@triton.jit
def list_blocks(
    x: tl.tensor,
    buffers: Buffers,
    table: tl.tensor,
    noise: Noise,
    errors_only: tl.int32,
    matrix: Matrix,
    layout: Layout,
    S: tl.constexpr,
) -> None:
    """Writes `totals.BLOCK_FIELDS` of each block, or only the first. Its spec is careful."""
    place = tiles.locate(tl.program_id(0), matrix, S)
    values = memory.load_values(x, matrix, place, S)
    runs = compare(values, buffers, (tensor_amax(buffers, S), noise, layout, 0), place, S)
    error = tiles.over_block(runs.error, "sum", S)
    if errors_only:
        _store_blocks(table, (error,), place, S)
    else:
        # The values are loaded again, which keeps them out of the registers until now.
        sizes = tl.abs(tiles.finite(memory.load_values(x, matrix, place, S)))
        least = -tiles.over_block(-tl.min(tl.where(sizes > 0, sizes, INF), 2), "max", S)
        signal, amax = tiles.over_block(runs.xx, "sum", S), tiles.over_block(runs.amax, "max", S)
        code = tl.zeros_like(amax) if S.fp32_scales else runs.code
        _store_blocks(table, (error, signal, amax, least, runs.scale, code), place, S)
