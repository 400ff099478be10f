# mypy: allow-untyped-decorators, disable-error-code="import-untyped,no-redef"
"""Loads and stores the values, codes and scales of a tile.

Triton gives each row of a [vectors, width] access to one thread, and deals the rows out in turn.
So vectors are listed as [vectors of a thread, threads]: every run then stays in one thread's
registers. Where that would make a warp store parts of many sectors, they are listed in memory order
instead, and Triton passes the items through shared memory to the threads that store them.

A `view` is a pointer and two strides. What lies outside the matrix loads as zero.
"""

import triton
import triton.language as tl

from fpq_kernels.gpu import tiles
from fpq_kernels.gpu.spec import Access
from fpq_kernels.gpu.tiles import left, per

_ONE_ITEM = tl.constexpr(Access())


@triton.jit
def _vectors(
    view: tl.tuple,
    place: tl.tuple,
    firsts: tl.tuple,
    down: tl.tensor,
    along: tl.tensor,
    A: tl.constexpr,
) -> tl.tuple:
    """The pointers and the mask of vectors that lie `down` and `along` from each of `firsts`.

    In the direction of a vector, those two count vectors. So do the offsets, which shows the
    compiler that they are aligned.
    """
    base, row_stride, col_stride = view
    row, col = firsts
    WIDTH: tl.constexpr = max(A.width, 1)
    if A.width == 0:
        offset = (row * row_stride + col * col_stride) + down * row_stride + along * col_stride
    elif A.across:
        stride = per(col_stride, WIDTH)
        offset = (col * stride + per(row, WIDTH)) + along * stride + down
    else:
        stride = per(row_stride, WIDTH)
        offset = (row * stride + per(col, WIDTH)) + down * stride + along
    if A.across:
        mask = (down * WIDTH < left(row, place[2])) & (along < left(col, place[3]))
    else:
        mask = (down < left(row, place[2])) & (along * WIDTH < left(col, place[3]))
    pointers = (base + offset.reshape(offset.numel) * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
    return pointers, mask.broadcast_to(offset.shape).reshape(offset.numel)[:, None]


@triton.jit
def _own_vectors(
    view: tl.tuple, place: tl.tuple, A: tl.constexpr, RUN: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """The vectors that the threads hold, listed by row, then by column, and then by thread."""
    WIDTH: tl.constexpr = max(A.width, 1)
    row, col = tiles.firsts(place, S.values.across, RUN, S)
    down = tl.arange(0, S.depth // (WIDTH if A.across else 1))[:, None, None]
    along = tl.arange(0, RUN // (1 if A.across else WIDTH))[None, :, None]
    return _vectors(view, place, (row[None, None, :], col[None, None, :]), down, along, A)


@triton.jit
def _load(
    view: tl.tuple, place: tl.tuple, A: tl.constexpr, RUN: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    pointers, mask = _own_vectors(view, place, A, RUN, S)
    items = tl.load(pointers, mask, other=0)
    WIDTH: tl.constexpr = pointers.shape[1]
    if A.across:
        tile = items.reshape(S.depth // WIDTH, RUN, S.threads, WIDTH).permute(2, 0, 3, 1)
    else:
        tile = items.reshape(S.depth, RUN // WIDTH, S.threads, WIDTH).permute(2, 0, 1, 3)
    return tile.reshape(S.threads, S.depth, RUN)


@triton.jit
def _store(
    view: tl.tuple, place: tl.tuple, tile: tl.tensor, A: tl.constexpr, S: tl.constexpr
) -> None:
    RUN: tl.constexpr = tile.shape[2]
    WIDTH: tl.constexpr = max(A.width, 1)
    if A.staged:
        items, corner = tiles.as_matrix(tile, S), (place[0], place[1])
        if A.across:
            items = items.permute(1, 0)
        lines = tl.arange(0, items.shape[0])[:, None]
        steps = tl.arange(0, items.shape[1] // WIDTH)[None, :]
        if A.across:
            pointers, mask = _vectors(view, place, corner, steps, lines, A)
        else:
            pointers, mask = _vectors(view, place, corner, lines, steps, A)
    else:
        pointers, mask = _own_vectors(view, place, A, RUN, S)
        if A.across:
            items = tile.reshape(S.threads, S.depth // WIDTH, WIDTH, RUN).permute(1, 3, 0, 2)
        else:
            items = tile.reshape(S.threads, S.depth, RUN // WIDTH, WIDTH).permute(1, 2, 0, 3)
    tl.store(pointers, items.reshape(pointers.shape), mask)


@triton.jit
def load_per_column(values: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """A tile in which each element has its own column's entry of `values`."""
    return _load((values, 0, 1), place, _ONE_ITEM, S.run, S)


@triton.jit
def load_values(x: tl.tensor, matrix: tl.tuple, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """As fp32."""
    view = x, matrix.row_stride, matrix.col_stride
    values = _load(view, place, tl.constexpr(S.values), S.run, S)
    if S.values.width > 1 and S.dtype == "bfloat16":
        # Left to itself, the compiler widens a value and its magnitude apart, in two steps each.
        halves: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        values = tl.inline_asm_elementwise(halves, "=r,=r,r", [values], tl.float32, True, 2)
    return values.to(tl.float32)


@triton.jit
def store_values(
    x: tl.tensor,
    matrix: tl.tuple,
    place: tl.tuple,
    values: tl.tensor,
    A: tl.constexpr,
    S: tl.constexpr,
) -> None:
    view = x, matrix.row_stride, matrix.col_stride
    _store(view, place, values.to(x.dtype.element_ty), A, S)


@triton.jit
def _packed(place: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The same place among the bytes of the codes."""
    row, col, rows, cols = place
    if S.element.codes_per_byte == 2:
        col, cols = col >> 1, (cols + 1) >> 1
    return row, col, rows, cols


@triton.jit
def load_data(data: tl.tensor, layout: tl.tuple, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    view = data, layout.data_row_stride, layout.data_col_stride
    BYTES: tl.constexpr = S.run // S.element.codes_per_byte
    return _load(view, _packed(place, S), tl.constexpr(S.data), BYTES, S)


@triton.jit
def store_data(
    data: tl.tensor, layout: tl.tuple, place: tl.tuple, codes: tl.tensor, S: tl.constexpr
) -> None:
    view = data, layout.data_row_stride, layout.data_col_stride
    _store(view, _packed(place, S), codes, tl.constexpr(S.data), S)


@triton.jit
def load_per_run(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """From pointers that are [depth, threads], a value for each run."""
    flat = mask.broadcast_to(pointers.shape).reshape(pointers.numel)
    items = tl.load(pointers.reshape(pointers.numel), flat, other=0)
    return items.reshape(pointers.shape).permute(1, 0)


@triton.jit
def store_per_run(pointers: tl.tensor, per_run: tl.tensor, mask: tl.tensor) -> None:
    """The counterpart of `load_per_run`."""
    flat = mask.broadcast_to(pointers.shape).reshape(pointers.numel)
    tl.store(pointers.reshape(pointers.numel), per_run.permute(1, 0).reshape(pointers.numel), flat)


@triton.jit
def _scale_addresses(
    scales: tl.tensor, layout: tl.tuple, firsts: tl.tuple, FIRST: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """The scale of each run. With `FIRST`, runs that share one are masked but for the first."""
    row, col = firsts
    down, step = tl.arange(0, S.depth)[:, None], tl.arange(0, S.depth)[:, None]
    block = per(col, S.block_cols) if S.format.block_cols else col * 0
    mask = (block < layout.scale_blocks)[None, :]
    if FIRST and S.block_cols > S.run:
        mask &= (col == block * S.block_cols)[None, :]
    if S.scale_rows != 1:
        line = per(row, S.scale_rows) if S.scale_rows else row * 0
        if FIRST:
            mask &= (row == line * S.scale_rows)[None, :] & (down == 0)
        row, step = line, down * 0
    offset = (row >> 7) * layout.per_128_rows + (row >> 5 & 3) * layout.per_32_rows
    offset += (row & 31) * layout.per_row
    offset += (block >> 2) * layout.per_4_blocks + (block & 3) * layout.per_block
    mask &= step < left(row, layout.scale_rows)[None, :]
    return scales + (offset[None, :] + step * layout.per_row), mask


@triton.jit
def load_scales(scales: tl.tensor, layout: tl.tuple, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The stored scale of each run: a byte as an int32, or an fp32."""
    pointers, mask = _scale_addresses(scales, layout, tiles.own_firsts(place, S), False, S)
    stored = load_per_run(pointers, mask)
    return stored if S.fp32_scales else stored.to(tl.int32)


@triton.jit
def store_scales(
    scales: tl.tensor, layout: tl.tuple, place: tl.tuple, code: tl.tensor, S: tl.constexpr
) -> None:
    code = code.to(scales.dtype.element_ty)
    # Transposed codes have their scales along the rows too, so the threads are dealt out anew.
    TURNED: tl.constexpr = S.values.across and not S.data.across and not S.fp32_scales
    if TURNED:
        code = code.reshape(S.runs, S.groups, S.depth).permute(1, 0, 2).reshape(code.shape)
    firsts = tiles.firsts(place, S.values.across and not TURNED, S.run, S)
    pointers, mask = _scale_addresses(scales, layout, firsts, True, S)
    store_per_run(pointers, code, mask)


@triton.jit
def row_addresses(per_row: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """For an array with an entry for each row of the matrix: the entry of each run, and a mask."""
    row, _ = tiles.own_firsts(place, S)
    down = tl.arange(0, S.depth)[:, None]
    return per_row + (row[None, :] + down), down < left(row, place[2])[None, :]
