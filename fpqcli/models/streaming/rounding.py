"""Ways to give a band of a weight the values that a quantized checkpoint would decode to."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.checked import dequantize, fake_quantize, search_quantize
from fpq_kernels.internal import Format


def by_format(
    fmt: Format, amax: float, importance: NDArray[np.float64] | None, _: slice, x: Tensor
) -> Tensor:
    """Rounds as the format does. `importance` is each input's mean square, for a scale search."""
    # The Hadamard transform changes the amax, so that format finds its own.
    given = amax if fmt.has_one_amax and not fmt.rht else None
    if importance is None or not fmt.search:
        return fake_quantize(x, fmt, given)
    found = search_quantize(x, fmt, given, torch.from_numpy(importance))
    return dequantize(*found, fmt)


def from_bytes(
    fmt: Format,
    codes: NDArray[np.uint8],
    scales: NDArray[np.uint8],
    amax: float,
    device: torch.device,
) -> Tensor:
    """Decodes bytes that a calibration chose."""
    data, scale_inv = (torch.tensor(array, device=device) for array in (codes, scales))
    dtypes = getattr(torch, fmt.element.dtype), getattr(torch, fmt.scale_dtype)
    return dequantize(data.view(dtypes[0]), scale_inv.view(dtypes[1]), amax, fmt)
