# mypy: allow-untyped-decorators, disable-error-code="import-untyped"
"""A tile, which is [threads, depth, run]: where it lies, and reductions within it.

A `place` is a tile's first row and column, and then the matrix's rows and columns, all 64 bits
wide. Something that has a value for each run, such as its amax, is [threads, depth].
"""

import triton
import triton.language as tl

from fpq_kernels.gpu import spec

TILE_COLS = tl.constexpr(spec.TILE_COLS)
INF = tl.constexpr(float("inf"))


@triton.jit
def locate(tile: tl.tensor, matrix: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The place of a tile. Consecutive tiles are neighbours in memory."""
    in_line = matrix.tiles_in_line.to(tl.uint32)
    line = tile.to(tl.uint32) // in_line
    step = (tile.to(tl.uint32) - line * in_line).to(tl.int64)
    if S.values.across:
        down, along = step, line.to(tl.int64)
    else:
        down, along = line.to(tl.int64), step
    return down * S.tile_rows, along * TILE_COLS, matrix.rows, matrix.cols


@triton.jit
def firsts(place: tl.tuple, ACROSS: tl.constexpr, RUN: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """Each thread's first row and column. Consecutive threads lie along a row, or `ACROSS` rows."""
    thread = tl.arange(0, S.threads)
    if ACROSS:
        group, run = thread % S.groups, thread // S.groups
    else:
        group, run = thread // S.runs, thread % S.runs
    return place[0] + group * S.depth, place[1] + run * RUN


@triton.jit
def own_firsts(place: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """`firsts` of the values that the threads hold."""
    return firsts(place, S.values.across, S.run, S)


@triton.jit
def per(count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Divides what is never negative. Without a sign to mind, this is one shift."""
    return (count.to(tl.uint64) // SIZE).to(tl.int64)


@triton.jit
def left(first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """How many lie from `first` on, but few enough to compare in 32 bits."""
    return tl.minimum(count - first, 2 * TILE_COLS).to(tl.int32)


@triton.jit
def runs_inside(place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Which runs start within the matrix."""
    row, col = own_firsts(place, S)
    down = tl.arange(0, S.depth)[None, :]
    return (down < left(row, place[2])[:, None]) & (col < place[3])[:, None]


@triton.jit
def inside(place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Which elements belong to the matrix. A vector along a row is all in or all out."""
    _, col = own_firsts(place, S)
    WIDTH: tl.constexpr = 1 if S.values.across else max(S.values.width, 1)
    along = (tl.arange(0, S.run) // WIDTH * WIDTH)[None, None, :]
    return runs_inside(place, S)[:, :, None] & (along < left(col, place[3])[:, None, None])


@triton.jit
def leads_block(place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Which runs are the first of their block, or of its part in this tile."""
    row, col = own_firsts(place, S)
    down = row.to(tl.int32)[:, None] + tl.arange(0, S.depth)[None, :]
    return ((down & (S.block_rows - 1)) | (col.to(tl.int32) & (S.block_cols - 1))[:, None]) == 0


@triton.jit
def as_matrix(tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """[threads, depth, n] as [rows of the tile, runs * n]."""
    if S.values.across:
        parts = tile.reshape(S.runs, S.groups, S.depth, tile.shape[2]).permute(1, 2, 0, 3)
    else:
        parts = tile.reshape(S.groups, S.runs, S.depth, tile.shape[2]).permute(0, 2, 1, 3)
    return parts.reshape(S.tile_rows, S.runs * tile.shape[2])


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    """The first and the second half of each run."""
    return x.reshape(x.shape[0], x.shape[1], 2, x.shape[2] // 2).permute(0, 1, 3, 2).split()


@triton.jit
def _fold(x: tl.tensor, AXIS: tl.constexpr, HOW: tl.constexpr) -> tl.tensor:
    if x.shape[AXIS] > 1:
        x = tl.sum(x, AXIS, keep_dims=True) if HOW == "sum" else tl.max(x, AXIS, keep_dims=True)
    return x


@triton.jit
def over(
    per_run: tl.tensor, HOW: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Gives each run the "sum" or the "max" over the rectangle of ROWS x COLS that it lies in."""
    DOWN: tl.constexpr = max(1, ROWS // S.depth)
    ALONG: tl.constexpr = COLS // S.run
    if DOWN * ALONG > 1:
        if S.values.across:
            parts = per_run.reshape(S.runs // ALONG, ALONG, S.groups // DOWN, DOWN, S.depth)
        else:
            parts = per_run.reshape(S.groups // DOWN, DOWN, S.runs // ALONG, ALONG, S.depth)
        whole = _fold(_fold(_fold(parts, 4, HOW) if ROWS > 1 else parts, 3, HOW), 1, HOW)
        per_run = whole.broadcast_to(parts.shape).reshape(S.threads, S.depth)
    return per_run


@triton.jit
def over_block(per_run: tl.tensor, HOW: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """`over` each block, or the part of it that is in this tile."""
    return over(per_run, HOW, S.block_rows, S.block_cols, S)


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    """With zeros for NaN and Inf."""
    return tl.where(tl.abs(x) < INF, x, 0.0)


@triton.jit
def run_amax(x: tl.tensor) -> tl.tensor:
    """The GPU's maximum skips NaN, as an amax should. A run that is all NaN gives 0."""
    return tl.maximum(tl.max(tl.abs(x), 2), 0.0)


@triton.jit
def tile_amax(per_run: tl.tensor) -> tl.tensor:
    """As bits: they order as magnitudes do, and integers have a one-instruction warp reduction."""
    return tl.max(tl.max(per_run, 1).to(tl.int32, bitcast=True), 0)
