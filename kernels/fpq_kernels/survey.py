"""Where in a matrix its magnitudes and its errors lie: the records that the back ends return.

Rows and columns are those of the untransposed matrix, whatever the orientation of the blocks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.geometry import Pair, Window, ceil_div

Floats = NDArray[np.float64]


class Cells(NamedTuple):
    """How a grid of values or of blocks is pooled into a map, and where one window lies in it."""

    #: The rows and columns of the grid that a whole cell covers.
    size: Pair
    #: The grid row and column at which the window starts.
    corner: Pair = (0, 0)

    @property
    def skipped(self) -> Pair:
        """The rows and columns of the window's first cell that lie before the window."""
        return self.corner[0] % self.size[0], self.corner[1] % self.size[1]

    def touched(self, shape: Pair) -> Pair:
        """Returns how many cells a window of this shape touches, down and across."""
        rows, cols = self.skipped
        return ceil_div(rows + shape[0], self.size[0]), ceil_div(cols + shape[1], self.size[1])

    def place(self, part: Floats) -> Window:
        """Where the cells that the window touches lie in the whole map."""
        top, left = self.corner[0] // self.size[0], self.corner[1] // self.size[1]
        return slice(top, top + part.shape[0]), slice(left, left + part.shape[1])


@dataclass(frozen=True, slots=True)
class BlockSurvey:
    """The squared errors of a matrix's blocks, reduced to a map and a short list."""

    #: The largest error in each cell, so that one bad block stays visible.
    largest: Floats
    #: The worst blocks, worst first; of equals, the earlier. Indices are over `Geometry.grid`.
    indices: NDArray[np.int64]
    errors: Floats


class Ranking:
    """Keeps the `count` worst blocks of several surveys: worst first, and of equals the earlier."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.indices: NDArray[np.int64] = np.empty(0, np.int64)
        self.errors: Floats = np.empty(0)

    def add(self, survey: BlockSurvey, first: int = 0) -> None:
        """Merges in a survey, adding `first` to its indices. Surveys must come in block order."""
        is_full = len(self.errors) == self.count
        if not len(survey.errors) or (is_full and survey.errors[0] <= self.errors[-1]):
            return
        errors = np.concatenate([self.errors, survey.errors])
        order = np.argsort(-errors, kind="stable")[: self.count]
        self.indices = np.concatenate([self.indices, survey.indices + first])[order]
        self.errors = errors[order]


@dataclass(frozen=True, slots=True)
class ChannelValues:
    """The energy and amax of each channel. Each pair has the rows first, then the columns."""

    #: The sums of x^2.
    energy: tuple[Floats, Floats]
    amax: tuple[NDArray[np.float32], NDArray[np.float32]]


@dataclass(frozen=True, slots=True)
class ChannelErrors:
    """Sums of (x - q)^2 by row, column and cell. NaN and Inf in x or q are taken as zero."""

    #: The sum for each row, and then the sum for each column.
    error: tuple[Floats, Floats]
    #: The sum for each cell of the heat map.
    heat: Floats
