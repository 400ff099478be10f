"""Reads ranges of one case's blocks, in bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import (
    Backend,
    BlockSurvey,
    Cells,
    Geometry,
    Pair,
    Recipe,
    Scan,
    Window,
    swap_if,
)
from fpqcli.checkpoints.pairing import Original
from fpqcli.measuring.figures import CaseResult
from fpqcli.results.blocks import BlockBatch
from fpqcli.results.rows import orientation_name

BATCH_ITEMS = 1 << 17


class BlockReader:
    """Reads a measured case again, to give the contents of its blocks or to survey them."""

    def __init__(self, result: CaseResult, backend: Backend[Any]) -> None:
        self.result, self.case, self.backend = result, result.case, backend
        self.geometry = self.case.geometry
        self._recipes: dict[int, Recipe] = {}

    def recipe(self, part: int) -> Recipe:
        """The recipe for one expert with its tensor scale fixed, so that any window can use it."""
        if part not in self._recipes:
            case = self.case
            known = self.result.figures.values if case.tensor.view.parts == 1 else None
            scan = replace(case.scan(part, self.backend), values=known)
            self._recipes[part] = scan.with_amax(case.recipe(part))
        return self._recipes[part]

    def survey(
        self, worst: int, pool: Pair | None = None
    ) -> Iterator[tuple[int, Cells, BlockSurvey]]:
        """Surveys of the blocks, a band at a time, each with the first block index of its part.

        A cell of the map has `pool` blocks, down and across. By default, it has all of a part's.
        """
        geometry = self.geometry
        grid = swap_if(geometry.transposed, geometry.grid)
        for part in range(self.case.tensor.view.parts):
            scan, cells = (
                self.case.scan(part, self.backend),
                Cells(pool or grid, (part * grid[0], 0)),
            )
            for here, found in scan.survey(self.recipe(part), cells, worst):
                yield part * geometry.block_count, here, found

    def values(self, scan: Scan[Any], part: int, window: Window) -> NDArray[np.float32]:
        """The values of a window as they were measured, with any NaN and Inf still in them."""
        basis = self.case.basis
        if isinstance(basis, Original):
            return basis.planes(part).read(window).to_float32()
        return np.asarray(self.backend.to_host(scan.window(window)).array)

    def batches(self, indices: range) -> Iterator[BlockBatch]:
        """Yields the blocks with these indices, in batches of bounded size."""
        case, geometry = self.case, self.geometry
        for part, first, count in rectangles(geometry, indices):
            scan = case.scan(part, self.backend)
            values = partial(self.values, scan, part) if case.has_error else None
            batch = read_blocks(case.tensor.name, scan, self.recipe(part), first, count, values)
            rows = batch.rows + part * geometry.matrix[0]
            yield replace(batch, index=batch.index + part * geometry.block_count, rows=rows)


def rectangles(geometry: Geometry, indices: range) -> Iterator[tuple[int, int, int]]:
    """Cuts a range of blocks into whole rows of the grid, or parts of one row.

    Each piece is the number of its expert, its first block within that, and a count of blocks.
    """
    width, per_part = geometry.grid[1], geometry.block_count
    most = max(1, BATCH_ITEMS // (geometry.block[0] * geometry.block[1]))
    start = indices.start
    while start < indices.stop:
        part, index = divmod(start, per_part)
        count = min(indices.stop - start, per_part - index, most)
        if index % width == 0 and count >= width:
            count -= count % width
        else:
            count = min(count, width - index % width)
        yield part, index, count
        start += count


def read_blocks(
    name: str,
    scan: Scan[Any],
    recipe: Recipe,
    first: int,
    count: int,
    values: Callable[[Window], NDArray[np.float32]] | None,
) -> BlockBatch:
    """Reads one of the `rectangles` of a matrix. `values` reads the original, if there is one."""
    fmt, columnwise = recipe.format, recipe.columnwise
    geometry = Geometry(fmt, scan.shape, columnwise)
    (top, left), (bottom, right) = geometry.span(first), geometry.span(first + count - 1)
    window = slice(top.start, bottom.stop), slice(left.start, right.stop)
    if fmt.row_scaled and recipe.source is None and recipe.amax is None:
        recipe = _with_row_amax(scan, recipe, window)
    sums = scan.block_sums(recipe, window)
    local = recipe.for_window(*window)
    codes, decoded = scan.backend.round_trip(scan.window(window), local)

    block = swap_if(columnwise, geometry.block)
    index = np.arange(first, first + count, dtype=np.int64)
    cell = np.divmod(index, geometry.grid[1])[:: -1 if geometry.transposed else 1]
    rows, cols = (
        np.minimum(np.stack([n * side, (n + 1) * side], axis=1), size)
        for n, side, size in zip(cell, block, geometry.matrix, strict=True)
    )
    sizes = np.diff(rows).ravel() * np.diff(cols).ravel()
    stored = local.stored
    has_codes = getattr(stored, "table", None) is not None if stored else fmt.scale_bytes == 1
    return BlockBatch(
        name,
        fmt.name,
        orientation_name(columnwise),
        index,
        rows,
        cols,
        sums.scale_inv.ravel(),
        sums.scale_code.ravel() if has_codes else None,
        sums.amax.ravel(),
        sums.error.ravel() / sizes if values else None,
        _by_block(values(window), geometry) if values else None,
        _by_block(codes, geometry),
        _by_block(decoded, geometry),
    )


def _with_row_amax(scan: Scan[Any], recipe: Recipe, window: Window) -> Recipe:
    """A row's tensor scale comes from all of the row, not only from the part in the window."""
    along = 0 if recipe.columnwise else 1
    rows, every = window[1 - along], slice(0, scan.shape[along])
    whole = (every, rows) if recipe.columnwise else (rows, every)
    amax = np.zeros(scan.shape[1 - along], np.float32)
    amax[rows] = scan.backend.amax(scan.window(whole), recipe)
    return replace(recipe, amax=amax)


def _by_block(window: NDArray[Any], geometry: Geometry) -> NDArray[Any]:
    height, width = swap_if(geometry.columnwise, geometry.block)
    rows, cols = window.shape
    # For a single block, np.pad takes longer than reading and quantizing it.
    padded = np.zeros((rows + -rows % height, cols + -cols % width), window.dtype)
    padded[:rows, :cols] = window
    tiles = padded.reshape(len(padded) // height, height, -1, width)
    return tiles.transpose((2, 0, 1, 3) if geometry.transposed else (0, 2, 1, 3)).reshape(
        -1, height, width
    )
