"""The one form that every already-quantized tensor is read into."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

#: The heights and widths of blocks that the kernels can decode, besides 1 and WHOLE.
BLOCK_SIDES = (16, 32, 64, 128)


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """The codes and scales of an already-quantized matrix, oriented so blocks run along rows.

    The arrays may have any strides. The back ends that are built on torch also take them as
    tensors.
    """

    #: FP4 has two codes to a byte, the even index in the low half.
    codes: NDArray[np.uint8]
    #: The columns of the matrix.
    cols: int
    #: The scales without padding. They are whole multipliers, or bytes that index `table`.
    scales: NDArray[np.float32] | NDArray[np.uint8]
    table: NDArray[np.float32] | None = None
    #: How many rows share a row of `scales`. Some files repeat a tile's scale for each row.
    scale_rows: int = 1
    #: This is only reported, since the scales and the table already include it.
    tensor_scale: float | None = None
    #: Decoded values are multiplied by these, to undo a rescaling of the original's columns.
    column_factors: NDArray[np.float32] | None = None
