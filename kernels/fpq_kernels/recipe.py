"""What decides the decoded values that a matrix is compared with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.formats import Format
from fpq_kernels.geometry import Pair, Window, swap_if
from fpq_kernels.host import HostMatrix
from fpq_kernels.stored import StoredMatrix

if TYPE_CHECKING:
    from torch import Tensor

#: A number, or one int64 on the device of what is quantized, which the Triton kernels read there.
Seed: TypeAlias = "int | Tensor"
_MASK = 2**64 - 1


def random_key(seed: Seed) -> int:
    """SplitMix64's first output, so that neighbouring seeds share no bits."""
    z = (int(seed) + 0x9E3779B97F4A7C15) & _MASK
    z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    z = ((z ^ z >> 27) * 0x94D049BB133111EB) & _MASK
    return z ^ z >> 31


@dataclass(frozen=True, eq=False)
class Recipe:
    """Says how to get the decoded values that a matrix is compared with.

    They come from quantizing the matrix to `format`, or from `source` if that is set.
    """

    format: Format
    columnwise: bool = False
    seed: int = 0
    #: Fixes the amax: one value, or one for each oriented row of a row-scaled format.
    amax: NDArray[np.float32] | None = None
    #: Where the oriented matrix starts within a larger one.
    origin: Pair = (0, 0)

    #: Reads a window of a matrix that is already quantized, or of a plain one to compare with.
    source: Callable[[Window], StoredMatrix | HostMatrix] | None = None
    #: What `source` gave for this window.
    stored: StoredMatrix | HostMatrix | None = None
    #: Set if there is no original, so the matrix being measured is the stored one, decoded.
    alone: bool = False
    #: For a format that searches: the result of `column_weights`, one for each oriented column.
    weights: NDArray[np.float32] | None = None

    @property
    def needs_whole_columns(self) -> bool:
        """Whether the untransposed matrix must be read in bands of columns."""
        return self.columnwise and self.format.needs_whole_rows

    def for_window(self, rows: slice, cols: slice) -> "Recipe":
        """Returns the recipe that gives a window the same bytes that it has within the whole."""
        amax = self.amax
        if amax is not None and self.format.row_scaled:
            amax = amax[cols if self.columnwise else rows]
        origin = swap_if(self.columnwise, (rows.start, cols.start))
        stored = None if self.source is None else self.source((rows, cols))
        weights = None if self.weights is None else self.weights[rows if self.columnwise else cols]
        return Recipe(
            self.format,
            self.columnwise,
            self.seed,
            amax,
            origin,
            self.source,
            stored,
            self.alone,
            weights,
        )
