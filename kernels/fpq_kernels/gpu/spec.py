"""Everything that a kernel is compiled for. Shapes, strides and scale layouts are arguments."""

from dataclasses import dataclass
from typing import Literal

from fpq_kernels.elements import E4M3, Element

THREADS = 128
TILE_COLS = 128
#: The rows that a thread of an aligned kernel takes, and so the width of a vector across them.
DEPTH = 4
#: The widest load or store.
VECTOR_BYTES = 16

#: Which way an oriented matrix is contiguous and aligned: along its rows, across them, or neither.
Walk = Literal["along", "across", "strided"]


@dataclass(frozen=True)
class Spec:
    """A program takes one tile, and each of its threads `run` columns of `depth` adjacent rows."""

    #: The compute capability, such as 90.
    arch: int
    dtype: str = "float32"
    walk: Walk = "strided"
    data_walk: Walk = "strided"
    element: Element = E4M3
    two_level: bool = False
    block_rows: int = 1
    block_cols: int = 16
    run: int = 16

    @property
    def aligned(self) -> bool:
        return self.walk != "strided"

    @property
    def depth(self) -> int:
        return DEPTH if self.aligned else 1

    @property
    def runs(self) -> int:
        """Threads side by side in a tile."""
        return TILE_COLS // self.run

    @property
    def groups(self) -> int:
        """Threads one above the other in a tile."""
        return THREADS // self.runs

    @property
    def tile_rows(self) -> int:
        return self.groups * self.depth

    @property
    def sharers(self) -> int:
        """How many threads hold a part of one block. They are in one warp."""
        if self.block_rows > 1:
            return self.block_rows // self.depth
        return self.block_cols // self.run

    @property
    def sharer_gap(self) -> int:
        """From one of those threads to the next."""
        if self.block_rows > 1:
            return self.runs if self.walk == "along" else 1
        return 1 if self.walk == "along" else self.groups

    @property
    def native_cast(self) -> bool:
        """Whether the chip converts to and from the element type."""
        return self.arch >= (89 if self.element.bits == 8 else 100)

    @property
    def cache_key(self) -> str:
        """For Triton's cache on disk, which sees the kernels' source but not this file's."""
        derived = self.depth, self.groups, self.sharers, self.sharer_gap, self.native_cast
        return f"{self!r} {derived}"
