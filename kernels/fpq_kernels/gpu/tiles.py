# mypy: allow-untyped-decorators, disable-error-code="import-untyped,no-redef"
"""Between memory and a tile, which is [threads, depth, run].

Triton gives each row of a [vectors, width] load to one thread, and deals the rows out in turn. So
vectors are listed as [rows of a thread, vectors of a run, threads]: every run then stays in one
thread's registers, and no element passes through shared memory.

A `place` is each thread's first row and column, then the matrix's rows and columns. A `view` is a
pointer and two strides. All are 64 bits wide. What lies outside the matrix loads as zero.
"""

import triton
import triton.language as tl

from fpq_kernels.gpu import spec

THREADS = tl.constexpr(spec.THREADS)
TILE_COLS = tl.constexpr(spec.TILE_COLS)
VECTOR_BITS = tl.constexpr(8 * spec.VECTOR_BYTES)


@triton.jit
def corner(tile: tl.tensor, tiles_in_line: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """A tile's first row and column. Consecutive tiles are neighbours in memory."""
    line = tile.to(tl.uint32) // tiles_in_line.to(tl.uint32)
    step = (tile.to(tl.uint32) - line * tiles_in_line.to(tl.uint32)).to(tl.int64)
    if S.walk == "along":
        down, along = line.to(tl.int64), step
    else:
        down, along = step, line.to(tl.int64)
    return down * S.tile_rows, along * TILE_COLS


@triton.jit
def locate(
    tile: tl.tensor, tiles_in_line: tl.tensor, rows: tl.tensor, cols: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Consecutive threads are neighbours in memory too."""
    row, col = corner(tile, tiles_in_line, S)
    thread = tl.arange(0, THREADS)
    if S.walk == "along":
        group, run = thread // S.runs, thread % S.runs
    else:
        group, run = thread % S.groups, thread // S.groups
    return row + group * S.depth, col + run * S.run, rows, cols


@triton.jit
def _packed(place: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The same place among the bytes of the codes."""
    row, col, rows, cols = place
    if S.element.codes_per_byte == 2:
        col, cols = col >> 1, (cols + 1) >> 1
    return row, col, rows, cols


@triton.jit
def _per(count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Divides what is never negative. Without a sign to mind, this is one shift."""
    return (count.to(tl.uint64) // SIZE).to(tl.int64)


@triton.jit
def _left(first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """How many lie from `first` on, but few enough to compare in 32 bits."""
    return tl.minimum(count - first, TILE_COLS).to(tl.int32)


@triton.jit
def rows_inside(place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Which rows of [threads, depth] belong to the matrix."""
    return tl.arange(0, S.depth)[None, :] < _left(place[0], place[2])[:, None]


@triton.jit
def inside(place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Which elements of a tile belong to the matrix. An aligned run is all in or all out."""
    along = tl.arange(0, S.run)[None, None, :] * (0 if S.aligned else 1)
    return rows_inside(place, S)[:, :, None] & (along < _left(place[1], place[3])[:, None, None])


@triton.jit
def _addresses(
    view: tl.tuple, place: tl.tuple, WALK: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr
) -> tl.tuple:
    base, row_stride, col_stride = view
    row, col, rows, cols = place
    row, col = row[None, None, :], col[None, None, :]
    down = tl.arange(0, DEPTH)[:, None, None]
    # Offsets count vectors, which shows the compiler that they are aligned.
    if WALK == "along":
        WIDTH: tl.constexpr = min(RUN, VECTOR_BITS // base.dtype.element_ty.primitive_bitwidth)
        stride = _per(row_stride, WIDTH)
        along = tl.arange(0, RUN // WIDTH)[None, :, None]
        offset = (row * stride + _per(col, WIDTH)) + down * stride + along
        mask = (down < _left(row, rows)) & (col < cols)
    elif WALK == "across":
        WIDTH: tl.constexpr = DEPTH
        stride = _per(col_stride, WIDTH)
        offset = (col * stride + _per(row, WIDTH)) + tl.arange(0, RUN)[None, :, None] * stride
        mask = (row < rows) & (col < cols)
    else:
        WIDTH: tl.constexpr = 1
        along = tl.arange(0, RUN)[None, :, None]
        offset = (row * row_stride + col * col_stride) + down * row_stride + along * col_stride
        mask = (down < _left(row, rows)) & (along < _left(col, cols))
    VECTORS: tl.constexpr = THREADS * DEPTH * RUN // WIDTH
    pointers = (base + offset.reshape(VECTORS) * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    return pointers, mask.broadcast_to(offset.shape).reshape(VECTORS)[:, None]


@triton.jit
def _load(
    view: tl.tuple, place: tl.tuple, WALK: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    pointers, mask = _addresses(view, place, WALK, DEPTH, RUN)
    items = tl.load(pointers, mask, other=0)
    if WALK == "across":
        tile = items.reshape(RUN, THREADS, DEPTH).permute(1, 2, 0)
    else:
        WIDTH: tl.constexpr = pointers.shape[1]
        tile = items.reshape(DEPTH, RUN // WIDTH, THREADS, WIDTH).permute(2, 0, 1, 3)
    return tile.reshape(THREADS, DEPTH, RUN)


@triton.jit
def _store(view: tl.tuple, place: tl.tuple, tile: tl.tensor, WALK: tl.constexpr) -> None:
    DEPTH: tl.constexpr = tile.shape[1]
    RUN: tl.constexpr = tile.shape[2]
    pointers, mask = _addresses(view, place, WALK, DEPTH, RUN)
    if WALK == "across":
        items = tile.permute(2, 0, 1)
    else:
        WIDTH: tl.constexpr = pointers.shape[1]
        items = tile.reshape(THREADS, DEPTH, RUN // WIDTH, WIDTH).permute(1, 2, 0, 3)
    tl.store(pointers, items.reshape(pointers.shape), mask)


@triton.jit
def load_values(view: tl.tuple, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """As fp32."""
    values = _load(view, place, tl.constexpr(S.walk), S.depth, S.run)
    if S.aligned and S.dtype == "bfloat16":
        # Left to itself, the compiler widens a value and its magnitude apart, in two steps each.
        halves: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        values = tl.inline_asm_elementwise(halves, "=r,=r,r", [values], tl.float32, True, 2)
    return values.to(tl.float32)


@triton.jit
def store_values(view: tl.tuple, place: tl.tuple, values: tl.tensor, S: tl.constexpr) -> None:
    _store(view, place, values.to(view[0].dtype.element_ty), tl.constexpr(S.walk))


@triton.jit
def load_data(view: tl.tuple, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    BYTES: tl.constexpr = S.run // S.element.codes_per_byte
    return _load(view, _packed(place, S), tl.constexpr(S.data_walk), S.depth, BYTES)


@triton.jit
def store_data(view: tl.tuple, place: tl.tuple, data: tl.tensor, S: tl.constexpr) -> None:
    _store(view, _packed(place, S), data, tl.constexpr(S.data_walk))


@triton.jit
def _scale_addresses(
    scales: tl.tensor, layout: tl.tuple, place: tl.tuple, FIRST_RUN: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Five strides describe every layout. `plans.scale_layout` says how."""
    rows, blocks, per_128_rows, per_32_rows, per_row, per_4_blocks, per_block = layout
    row, block = place[0], _per(place[1], S.block_cols)
    offset = (row >> 7) * per_128_rows + (row >> 5 & 3) * per_32_rows + (row & 31) * per_row
    offset += (block >> 2) * per_4_blocks + (block & 3) * per_block
    down = tl.arange(0, S.depth)[:, None]
    mask = (down < _left(row, rows)[None, :]) & (block < blocks)[None, :]
    if FIRST_RUN and S.block_cols > S.run:
        mask &= ((place[1] & S.run) == 0)[None, :]
    RUNS: tl.constexpr = THREADS * S.depth
    return scales + (offset[None, :] + down * per_row).reshape(RUNS), mask.reshape(RUNS)


@triton.jit
def load_scales(scales: tl.tensor, layout: tl.tuple, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The scale byte of each run, as [threads, depth]."""
    pointers, mask = _scale_addresses(scales, layout, place, False, S)
    return tl.load(pointers, mask, other=0).to(tl.int32).reshape(S.depth, THREADS).permute(1, 0)


@triton.jit
def store_scales(
    scales: tl.tensor, layout: tl.tuple, place: tl.tuple, code: tl.tensor, S: tl.constexpr
) -> None:
    pointers, mask = _scale_addresses(scales, layout, place, True, S)
    tl.store(pointers, code.to(tl.uint8).permute(1, 0).reshape(pointers.shape), mask)


@triton.jit
def _fold(x: tl.tensor, AXIS: tl.constexpr, HOW: tl.constexpr) -> tl.tensor:
    return tl.sum(x, AXIS, keep_dims=True) if HOW == "sum" else tl.max(x, AXIS, keep_dims=True)


@triton.jit
def over_block(per_run: tl.tensor, HOW: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Gives each run of [threads, depth] the "sum" or the "max" over its block."""
    if S.sharers > 1:
        SETS: tl.constexpr = THREADS // (S.sharers * S.sharer_gap)
        parts = per_run.reshape(SETS, S.sharers, S.sharer_gap, S.depth)
        whole = _fold(_fold(parts, 3, HOW) if S.block_rows > 1 else parts, 1, HOW)
        per_run = whole.broadcast_to(parts.shape).reshape(THREADS, S.depth)
    return per_run


@triton.jit
def run_amax(x: tl.tensor) -> tl.tensor:
    """The GPU's maximum skips NaN, as an amax should. A run of nothing else gives zero."""
    return tl.maximum(tl.max(tl.abs(x), 2), 0.0)


@triton.jit
def tile_amax(per_run: tl.tensor) -> tl.tensor:
    """As bits: they order as magnitudes do, and integers have a one-instruction warp reduction."""
    return tl.max(tl.max(per_run, 1).to(tl.int32, bitcast=True), 0)
