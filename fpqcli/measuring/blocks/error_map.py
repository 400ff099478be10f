"""One pass over a tensor's blocks: a small map of their error, and the worst of them."""

import math
from dataclasses import dataclass

import numpy as np

from fpq_kernels.internal import Floats, Pair, Ranking, ceil_div, swap_if
from fpqcli.measuring.blocks.reader import BlockReader

#: With more cells down or across, one of them could fall between a screen's pixels.
MAX_SIDE = 96


@dataclass(frozen=True)
class BlockMap:
    """A coarse map of block errors, laid out as the matrix is, with experts one below another."""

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
    """Maps a case's block errors in at most `max_cells` cells, and ranks its worst blocks."""
    geometry, (parts, (height, width)) = reader.geometry, reader.case.tensor.view
    down, across = swap_if(geometry.transposed, geometry.grid)
    pool = _pool((parts * down, across), max_cells)
    errors = np.zeros((ceil_div(parts * down, pool[0]), ceil_div(across, pool[1])))
    ranking = Ranking(worst_count)
    for first, cells, found in reader.survey(worst_count, pool):
        covered = errors[cells.place(found.largest)]
        np.maximum(covered, found.largest, out=covered)
        ranking.add(found, first)
    ranked = zip(ranking.indices.tolist(), ranking.errors.tolist(), strict=True)
    worst = [(index, error) for index, error in ranked if error > 0]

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
