"""Adds up the values and the errors of one tensor by row, by column and by heat map cell.

The rows of stacked experts run on from one expert to the next.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fpq_kernels.internal import (
    Backend,
    Cells,
    ChannelErrors,
    ChannelValues,
    Floats,
    Pair,
    Scan,
    Window,
    swap_if,
)
from fpqcli.measuring.cases import BAND_ITEMS, Case

#: The most cells down and across a heat map.
HEAT_CELLS = (8, 64)
#: With more rows or columns than this, a figure for each would take too much memory.
MAX_LINES = 1 << 21
#: About the most rows or columns to sum at once.
_WINDOW_LINES = 1 << 18


class ValueTotals:
    """The amax and the sum of squares of each line, by axis: 0 for rows and 1 for columns."""

    def __init__(self, case: Case) -> None:
        self.amax, self.energy = _zeros_by_axis(case), _zeros_by_axis(case)

    def add(self, spans: Window, found: ChannelValues) -> None:
        """Adds the sums of the window that covers these rows and columns."""
        for axis, amax in self.amax.items():
            np.maximum(amax[spans[axis]], found.amax[axis], out=amax[spans[axis]])
            self.energy[axis][spans[axis]] += found.energy[axis]


class ErrorTotals:
    """The squared error of each line, by axis, and of each patch of whole blocks."""

    def __init__(self, case: Case) -> None:
        self.shape = _stacked_shape(case)
        block = swap_if(case.columnwise, (case.format.block_rows or 1, case.format.block_cols or 1))
        down, across = map(_patch, self.shape, block, HEAT_CELLS)
        self.patch = down, across
        self.error = _zeros_by_axis(case)
        self.heat = np.zeros(Cells(self.patch).touched(self.shape))

    def cells(self, spans: Window) -> Cells:
        """Tells the kernels where a window lies on the heat map."""
        return Cells(self.patch, (spans[0].start, spans[1].start))

    def add(self, spans: Window, found: ChannelErrors) -> None:
        """Adds the errors of the window that covers these rows and columns."""
        for axis, error in self.error.items():
            error[spans[axis]] += found.error[axis]
        self.heat[self.cells(spans).place(found.heat)] += found.heat

    def mean_heat(self) -> Floats | None:
        """The mean squared error of each patch, or None if there is no error."""
        down, across = (
            np.diff(np.arange(0, size, step), append=size)
            for size, step in zip(self.shape, self.patch, strict=True)
        )
        return self.heat / np.outer(down, across) if self.heat.any() else None


class Channels(NamedTuple):
    """The sums by row and by column of one case's values and errors."""

    values: ValueTotals
    errors: ErrorTotals
    #: Cases of the same values share one ValueTotals, and only the first of them adds to it.
    adds_values: bool


def empty_channels(cases: Sequence[Case]) -> dict[Case, Channels]:
    """Totals of zero for those of one tensor's cases that have blocks."""
    channels: dict[Case, Channels] = {}
    for case in (case for case in cases if case.has_blocks):
        shared = next((c.values for k, c in channels.items() if k.basis is case.basis), None)
        channels[case] = Channels(shared or ValueTotals(case), ErrorTotals(case), shared is None)
    return channels


def channel_scan(case: Case, part: int, backend: Backend[Any]) -> Scan[Any]:
    """Each row and column of a window has sums of its own, so a narrow matrix has small windows."""
    return case.scan(part, backend, min(BAND_ITEMS, _WINDOW_LINES * min(case.tensor.view.matrix)))


def stacked_window(case: Case, part: int, window: Window) -> Window:
    """Where a window of one expert lies in the whole tensor."""
    top, (rows, cols) = part * case.tensor.view.matrix[0], window
    return slice(top + rows.start, top + rows.stop), cols


def _stacked_shape(case: Case) -> Pair:
    parts, (height, width) = case.tensor.view
    return parts * height, width


def _zeros_by_axis(case: Case) -> dict[int, Floats]:
    sizes = enumerate(_stacked_shape(case))
    return {axis: np.zeros(size) for axis, size in sizes if size <= MAX_LINES}


def _patch(size: int, block: int, cells: int) -> int:
    return math.ceil(math.ceil(size / block) / cells) * block
