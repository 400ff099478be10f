"""Bytes that a calibration has already chosen, for the writer to take in place of its own."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Encoded(NamedTuple):
    """One weight in its group's format, as the three results of `fpq_kernels.quantize`."""

    #: The bytes of [out, in] codes. FP4 has two to a byte.
    codes: NDArray[np.uint8]
    #: The bytes of [out, blocks] compact block scales.
    scales: NDArray[np.uint8]
    #: What an NVFP4 tensor scale derives from. The weights of one group must agree on it.
    amax: float = 0.0


#: Called once with the name of each weight to be quantized. It returns None to leave the weight
#: to the writer.
Provider = Callable[[str], Encoded | None]


class CacheScales(NamedTuple):
    """What one attention layer's FP8 keys and values are multiplied by when they are read."""

    key: float
    value: float
