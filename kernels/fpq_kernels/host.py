"""A matrix in main memory, without torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class HostMatrix:
    """A numpy matrix together with its dtype, which may be one that numpy lacks."""

    #: It may have any strides. numpy has no bf16, so only the size of its items matters.
    array: NDArray[Any]
    #: One of `INPUT_DTYPES`.
    dtype: str

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and of columns."""
        return self.array.shape[0], self.array.shape[1]

    def __getitem__(self, window: tuple[slice, slice]) -> "HostMatrix":
        return HostMatrix(self.array[window], self.dtype)

    def to_float32(self) -> NDArray[np.float32]:
        """Returns a copy of the values as float32."""
        if self.dtype == "bfloat16":
            bits: NDArray[Any] = np.left_shift(self.array.view(np.uint16), 16, dtype=np.uint32)
            return bits.view(np.float32)
        return self.array.view(self.dtype).astype(np.float32)
