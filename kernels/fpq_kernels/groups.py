"""The layout of a matrix whose rows are cut into groups, one for each expert.

Each group is quantized by itself. Codes lie where they would without groups. The groups' scales
follow one another, each with its own padding, in a buffer that is large enough for any cut, so
that its shape never depends on the offsets. With swizzled scales this is the layout of torchao's
`torch_to_blocked_2d_M_groups` and, columnwise, `torch_to_blocked_2d_K_groups`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from fpq_kernels.formats import WHOLE
from fpq_kernels.geometry import Geometry, Pair, Window, ceil_div, round_up, swap_if


@dataclass(frozen=True)
class Group:
    """Where one group's values and results lie in those of the whole matrix."""

    geometry: Geometry
    rows: slice
    #: Of the data as a matrix.
    data: Window
    scales: tuple[slice, ...]
    amax: slice


@dataclass(frozen=True, eq=False)
class GroupedGeometry:
    """The shapes of the results of `quantize` with `groups=`.

    The *extent* of a group is how many rows of oriented scales it takes or, columnwise, how many
    columns.
    """

    whole: Geometry
    count: int

    @cached_property
    def rows_per_scale(self) -> int:
        """How many rows of x add one to a group's extent, or WHOLE if its extent is always one."""
        fmt = self.whole.format
        if self.whole.columnwise:
            return fmt.block_cols
        return fmt.block_rows if fmt.scale_dtype == "float32" else 1

    @cached_property
    def extent_multiple(self) -> int:
        """Padding rounds each group's extent up to a multiple of this."""
        return _of_rows(self.whole, 1).stored_scales[self.whole.columnwise]

    def extent(self, rows: int) -> int:
        """The extent of a group of this many rows."""
        if self.rows_per_scale == WHOLE:
            return 1
        return round_up(ceil_div(rows, self.rows_per_scale), self.extent_multiple)

    @cached_property
    def stored_scales(self) -> Pair:
        """The oriented scales of all groups together, with room for the most padding."""
        whole, unit, multiple = self.whole, self.rows_per_scale, self.extent_multiple
        if unit == WHOLE:
            total = self.count
        else:
            spare = 0 if unit == multiple == 1 else self.count * multiple
            total = ceil_div(whole.matrix[0], unit) + spare
        return swap_if(whole.columnwise, (total, whole.stored_scales[not whole.columnwise]))

    @cached_property
    def scale_shape(self) -> tuple[int, ...]:
        if self.whole.format.is_one_block or self.whole.scale_layout == "swizzled":
            return (math.prod(self.stored_scales),)
        return swap_if(self.whole.scales_flipped, self.stored_scales)

    @cached_property
    def amax_shape(self) -> tuple[int]:
        """The amax of each group, one after the other."""
        (each,) = self.whole.amax_shape
        by_rows = self.whole.format.row_scaled and not self.whole.columnwise
        return (each if by_rows else each * self.count,)

    @cached_property
    def pairs_rows(self) -> bool:
        """Whether two rows of x share a byte of codes. A group must then start at an even row."""
        return self.whole.transposed and self.whole.format.element.codes_per_byte == 2

    def groups(self, ends: Sequence[int]) -> Iterator[Group]:
        """The groups that end at these rows, after checking that they can exist."""
        self._check(ends)
        whole, everything = self.whole, slice(None)
        packing, breadth = 1 + self.pairs_rows, self.stored_scales[not whole.columnwise]
        extent = amax = 0
        for start, end in zip((0, *ends), ends, strict=False):
            geometry, rows = _of_rows(whole, end - start), slice(start, end)
            codes = slice(ceil_div(start, packing), ceil_div(end, packing))
            data = (everything, codes) if whole.transposed else (rows, everything)
            own = slice(extent, extent := extent + self.extent(end - start))
            if len(self.scale_shape) == 1:
                scales: tuple[slice, ...] = (slice(own.start * breadth, own.stop * breadth),)
            else:
                scales = (own,) if whole.columnwise == whole.scales_flipped else (everything, own)
            yield Group(
                geometry, rows, data, scales, slice(amax, amax := amax + geometry.amax_shape[0])
            )

    def _check(self, ends: Sequence[int]) -> None:
        rows = self.whole.matrix[0]
        for index, (start, end) in enumerate(zip((0, *ends), ends, strict=False)):
            if not start <= end <= rows:
                raise ValueError(
                    f"groups must give the row at which each group ends, in rising order from 0 to "
                    f"{rows}, but group {index} runs from {start} to {end}"
                )
            if self.pairs_rows and start % 2 and end > start:
                raise ValueError(
                    f"columnwise {self.whole.format} packs two rows into a byte, so each group "
                    f"must start at an even row, but group {index} starts at {start}"
                )


@lru_cache(maxsize=4096)
def _of_rows(whole: Geometry, rows: int) -> Geometry:
    """Cached, since the back ends keep their plans by the identity of a geometry."""
    return Geometry(whole.format, (rows, whole.matrix[1]), whole.columnwise, whole.scale_layout)
