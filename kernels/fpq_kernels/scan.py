"""Measures a matrix a band at a time, so that memory does not grow with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np

from fpq_kernels.backend import Backend, M
from fpq_kernels.geometry import Geometry, Pair, Window, swap_if
from fpq_kernels.recipe import Recipe
from fpq_kernels.sums import BlockSums, Sums, ValueSums
from fpq_kernels.survey import BlockSurvey, Cells

#: Every format's blocks divide this, in both directions.
ALIGNMENT = 128

#: Takes the place of `Backend.measure`. It is called with the index of a recipe, a window, the
#: window's values and the recipe for that window.
WindowKernel = Callable[[int, Window, M, Recipe], Sums]


def bands(shape: Pair, items: int, by_columns: bool = False) -> list[Window]:
    """Cuts a matrix into windows of whole rows, or whole columns, of about `items` elements."""
    length, breadth = shape[::-1] if by_columns else shape
    if length * breadth == 0:
        return []
    step = max(1, items // breadth // ALIGNMENT) * ALIGNMENT
    cuts = [slice(start, min(start + step, length)) for start in range(0, length, step)]
    return [(slice(0, breadth), cut) if by_columns else (cut, slice(0, breadth)) for cut in cuts]


def patches(shape: Pair, items: int) -> list[Window]:
    """Cuts a matrix like `bands`, and also cuts each band across if it would be too large."""
    if min(shape[0], ALIGNMENT) * shape[1] <= max(2 * items, ALIGNMENT**2):
        return bands(shape, items)
    cuts = [cut for _, cut in bands((min(shape[0], ALIGNMENT), shape[1]), items, True)]
    return [(rows, cut) for rows, _ in bands(shape, items) for cut in cuts]


@dataclass
class Scan(Generic[M]):
    """Runs kernels over one matrix, reading about `items` elements at a time through `read`."""

    backend: Backend[M]
    shape: Pair
    read: Callable[[Window], M]
    items: int

    #: What `describe` gives, once it is known.
    values: ValueSums | None = None
    _held: tuple[Window, M] | None = None

    @property
    def _whole(self) -> Window:
        return slice(0, self.shape[0]), slice(0, self.shape[1])

    @property
    def _is_one_window(self) -> bool:
        """Whether `bands` and `patches` would leave the matrix whole, in either direction."""
        rows, cols = self.shape
        return rows * cols > 0 and (rows + ALIGNMENT) * (cols + ALIGNMENT) <= self.items

    def window(self, window: Window) -> M:
        """Reads a window. The latest one is kept, so a small matrix is read only once."""
        if self._held is None or self._held[0] != window:
            self._held = None
            self._held = window, self.read(window)
        return self._held[1]

    def windows(self, recipes: Sequence[Recipe]) -> list[Window]:
        """Returns windows that suit all the recipes, which must agree on `needs_whole_columns`."""
        if any(recipe.format.needs_whole_rows for recipe in recipes):
            return bands(self.shape, self.items, recipes[0].needs_whole_columns)
        return patches(self.shape, self.items) if recipes else []

    def describe(self) -> ValueSums:
        """Returns the sums and extremes of the matrix's values, computing them only once."""
        if self.values is None:
            windows = [self._whole] if self._is_one_window else patches(self.shape, self.items)
            self.values = ValueSums.total([self.backend.describe(self.window(w)) for w in windows])
        return self.values

    def with_amax(self, recipe: Recipe) -> Recipe:
        """Returns the recipe with the whole matrix's amax, which no single window could find."""
        fmt = recipe.format
        if recipe.source or recipe.amax is not None or not fmt.has_one_amax:
            return recipe
        if self.values is not None and not fmt.rht:
            amax = np.array([self.values.amax], np.float32)
        else:
            amax = np.zeros(1, np.float32)
            for window in patches(self.shape, self.items):
                amax = np.maximum(amax, self.backend.amax(self.window(window), recipe))
        # This is several times as fast as `replace`.
        return Recipe(
            fmt,
            recipe.columnwise,
            recipe.seed,
            amax,
            recipe.origin,
            None,
            recipe.stored,
            False,
            recipe.weights,
        )

    def measure(
        self,
        recipes: Sequence[Recipe],
        advance: Callable[[int], None] = lambda _: None,
        kernel: WindowKernel[M] | None = None,
    ) -> list[Sums]:
        """Measures every recipe in one pass over the matrix.

        `advance` is called with the number of elements just finished, counted once for each recipe.
        """
        recipes = [self.with_amax(recipe) for recipe in recipes]
        if self._is_one_window and kernel is None:
            totals = self._measure_whole(recipes, advance)
        else:
            totals = self._measure_by_window(recipes, advance, kernel)
        return [
            total.as_one_block() if recipe.format.is_one_block else total
            for recipe, total in zip(recipes, totals, strict=True)
        ]

    def _measure_by_window(
        self,
        recipes: Sequence[Recipe],
        advance: Callable[[int], None],
        kernel: WindowKernel[M] | None,
    ) -> list[Sums]:
        parts: list[list[Sums]] = [[] for _ in recipes]
        for by_columns in (False, True):
            chosen = [
                n for n, recipe in enumerate(recipes) if recipe.needs_whole_columns == by_columns
            ]
            for window in self.windows([recipes[n] for n in chosen]):
                x = self.window(window)
                for n in chosen:
                    local = recipes[n].for_window(*window)
                    part = kernel(n, window, x, local) if kernel else self.backend.measure(x, local)
                    parts[n].append(part)
                    advance(part.errors.count)
        return [Sums.total(own) for own in parts]

    def _measure_whole(
        self, recipes: Sequence[Recipe], advance: Callable[[int], None]
    ) -> list[Sums]:
        """A checkpoint can hold 100,000 matrices that take less time to measure than to cut up."""
        window = self._whole
        x = self.window(window)
        # Only a stored matrix has something to read for its window.
        totals = [
            self.backend.measure(x, r.for_window(*window) if r.source else r) for r in recipes
        ]
        advance(self.shape[0] * self.shape[1] * len(recipes))
        return totals

    def blocks(self, recipe: Recipe) -> Iterator[tuple[int, Window, BlockSums]]:
        """Yields each band's first grid row, its window and the sums of its blocks, in order."""
        recipe = self.with_amax(recipe)
        geometry = Geometry(recipe.format, self.shape, recipe.columnwise)
        windows = bands(self.shape, self.items, geometry.transposed)
        parts = (self.block_sums(recipe, window) for window in windows)
        if recipe.format.is_one_block and windows:
            yield 0, self._whole, BlockSums.join(list(parts))
            return
        grid_row = 0
        for window, sums in zip(windows, parts, strict=True):
            yield grid_row, window, sums
            grid_row += len(sums.amax)

    def survey(
        self, recipe: Recipe, cells: Cells, worst: int
    ) -> Iterator[tuple[Cells, BlockSurvey]]:
        """Each band's part of the map and its worst blocks, by their indices in the whole grid.

        `cells` places the matrix in the map. The cells that come back place each band.
        """
        recipe = self.with_amax(recipe)
        geometry = Geometry(recipe.format, self.shape, recipe.columnwise)
        windows = bands(self.shape, self.items, geometry.transposed)
        if recipe.format.is_one_block and windows:
            error = np.array([self.measure([recipe])[0].errors.error])
            yield cells, BlockSurvey(error[None], np.zeros(1, np.int64)[:worst], error[:worst])
            return
        height, width = swap_if(recipe.columnwise, geometry.block)
        for window in windows:
            down, across = window[0].start // height, window[1].start // width
            here = cells._replace(corner=(cells.corner[0] + down, cells.corner[1] + across))
            found = self.backend.survey_blocks(
                self.window(window), recipe.for_window(*window), here, worst
            )
            first = (across if geometry.transposed else down) * geometry.grid[1]
            yield here, replace(found, indices=found.indices + first)

    def block_sums(self, recipe: Recipe, window: Window) -> BlockSums:
        """Returns the sums of each block in a window. The recipe must come from `with_amax`."""
        sums = self.backend.block_sums(self.window(window), recipe.for_window(*window))
        if recipe.format.is_one_block:
            return BlockSums.join([sums])
        return sums.transpose() if Geometry(recipe.format, (), recipe.columnwise).upright else sums
