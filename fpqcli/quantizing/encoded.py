"""Bytes that a calibration has already chosen, for the writer to take in place of its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor


class Encoded(NamedTuple):
    """One weight in its group's format, as the three results of `fpq_kernels.quantize`."""

    #: The bytes of [out, in] codes. FP4 has two to a byte.
    codes: NDArray[np.uint8]
    #: The bytes of [out, blocks] compact block scales.
    scales: NDArray[np.uint8]
    #: What an NVFP4 tensor scale derives from. The weights of one group must agree on it.
    amax: float = 0.0
    #: Why the search stood in for the method that was asked for, if it did.
    fallback: str = ""

    @classmethod
    def of(cls, codes: "Tensor", scales: "Tensor", amax: float) -> "Encoded":
        """Copies torch's tensors, which may be on a GPU."""
        import torch

        data, scale_inv = (t.contiguous().view(torch.uint8).cpu().numpy() for t in (codes, scales))
        return cls(data, scale_inv, amax)


#: Gives the bytes of the weight of this name, or None if its format is to round it.
Provider = Callable[[str], Encoded | None]


class CacheScales(NamedTuple):
    """What one attention layer's FP8 keys and values are multiplied by when they are read."""

    #: The number of its block, and what the checkpoint calls its attention module.
    block: int
    module: str
    key: float
    value: float
