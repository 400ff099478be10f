"""One pass over a tensor's blocks: a small map of their error, and the worst of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.geometry import Pair, ceil_div, swap_if
from fpqcli.analysis.block_reader import BlockReader

Floats = NDArray[np.float64]
#: With more cells down or across, one of them could fall between a screen's pixels.
MAX_SIDE = 96


@dataclass(frozen=True)
class BlockMap:
    """Laid out as the untransposed matrix is. Stacked experts' rows run on from one to the next."""

    #: The largest squared error of any block in each cell, so that one bad block stays visible.
    errors: Floats
    #: Where each cell starts in the matrix, and then where the last one stops.
    row_edges: list[int]
    col_edges: list[int]
    #: How many blocks a whole cell has, down and across.
    pool: Pair
    #: Indices and squared errors, worst first; of equals, the earlier. No exact block is here.
    worst: list[tuple[int, float]]


def map_blocks(reader: BlockReader, max_cells: int, worst_count: int) -> BlockMap:
    """Holds one band of blocks at a time."""
    geometry, (parts, (height, width)) = reader.geometry, reader.case.tensor.view
    down, across = swap_if(geometry.transposed, geometry.grid)
    pool = _pool((parts * down, across), max_cells)
    errors = np.zeros((ceil_div(parts * down, pool[0]), ceil_div(across, pool[1])))
    worst: list[tuple[int, float]] = []
    for first, run in reader.errors():
        part, index = divmod(first, geometry.block_count)
        for corner, piece in _rectangles(index, run, geometry.grid[1]):
            top, left = swap_if(geometry.transposed, corner)
            upright = piece.T if geometry.transposed else piece
            _pool_into(errors, upright, (part * down + top, left), pool)
        worst = _with_worst_of(run, first, worst, worst_count)

    block = swap_if(geometry.columnwise, geometry.block)
    rows = (n // down * height + n % down * block[0] for n in range(0, parts * down, pool[0]))
    cols = range(0, width, pool[1] * block[1])
    return BlockMap(errors, [*rows, parts * height], [*cols, width], pool, worst)


def _pool(grid: Pair, max_cells: int) -> Pair:
    """A narrow grid leaves more cells for its long side."""
    shorter = min(*grid, math.isqrt(max_cells), MAX_SIDE)
    longer = min(max_cells // shorter, MAX_SIDE)
    down, across = swap_if(grid[0] < grid[1], (longer, shorter))
    return ceil_div(grid[0], down), ceil_div(grid[1], across)


def _rectangles(index: int, run: Floats, width: int) -> Iterator[tuple[Pair, Floats]]:
    """A run as the end of one grid row, whole rows, and the start of another, with corners."""
    head = min(len(run), -index % width)
    tail = len(run) - (len(run) - head) % width
    for start, stop in ((0, head), (head, tail), (tail, len(run))):
        if start < stop:
            yield (
                divmod(index + start, width),
                run[start:stop].reshape(-1, min(width, stop - start)),
            )


def _pool_into(cells: Floats, piece: Floats, corner: Pair, pool: Pair) -> None:
    spans = []
    for axis, (start, step) in enumerate(zip(corner, pool, strict=True)):
        span = slice(start // step, ceil_div(start + piece.shape[axis], step))
        cuts = np.maximum(np.arange(span.start, span.stop) * step - start, 0)
        piece = np.maximum.reduceat(piece, cuts, axis)
        spans.append(span)
    covered = cells[spans[0], spans[1]]
    np.maximum(covered, piece, out=covered)


def _with_worst_of(
    run: Floats, first: int, worst: list[tuple[int, float]], count: int
) -> list[tuple[int, float]]:
    """Spoils `run`. For a few blocks, repeated argmax is several times faster than a partition."""
    for _ in range(count):
        at = int(run.argmax())
        if not run[at] > (worst[-1][1] if len(worst) == count else 0.0):
            break
        worst = sorted([*worst, (first + at, float(run[at]))], key=lambda pair: -pair[1])[:count]
        run[at] = 0.0
    return worst
