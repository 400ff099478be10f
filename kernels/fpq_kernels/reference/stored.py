"""Decodes a tensor that was quantized elsewhere."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.formats import Format
from fpq_kernels.reference import casts, codec
from fpq_kernels.reference.blocking import from_runs, to_runs
from fpq_kernels.reference.metrics import Decoded, finite
from fpq_kernels.stored import StoredMatrix


class Decoding:
    def __init__(self, stored: StoredMatrix, fmt: Format, device: torch.device) -> None:
        def tensor(array: NDArray[Any] | Tensor) -> Tensor:
            # A copy, since torch takes no array that is read-only.
            return torch.as_tensor(array if isinstance(array, Tensor) else np.array(array)).to(
                device
            )

        self.stored, self.format = stored, fmt
        self.codes = casts.unpack(fmt.element, tensor(stored.codes), stored.cols)
        scales = tensor(stored.scales)
        if not fmt.is_one_block:
            scales = scales[torch.arange(len(self.codes), device=device) // stored.scale_rows]
        self.scale_code = torch.zeros_like(scales).byte() if stored.table is None else scales
        self.scale = scales if stored.table is None else tensor(stored.table)[scales.long()]
        factors = stored.column_factors
        self.factors = tensor(np.ones(1, np.float32) if factors is None else factors)
        self.elements = casts.decode(fmt.element, self.codes)
        self.values = codec.dequantize(self.elements, self.scale, fmt) * self.factors

    def beside(self, x: Tensor, alone: bool) -> Decoded:
        fmt = self.format
        runs = to_runs(torch.ones_like(x), fmt) * self.scale.abs()[..., None]
        scale = from_runs(runs, x.shape[1])
        limit = (scale * fmt.element.overflow_threshold) * abs(self.factors)
        return Decoded(
            finite(self.values),
            self.scale.abs(),
            self.scale_code,
            codec.transformed(x, fmt).abs() > limit,
            self.stored.tensor_scale,
            free_scales=self.stored.table is None,
            held=(self.elements != 0) & (scale == 0) if alone else None,
            nonfinite=int((~self.values.isfinite()).sum()),
        )


def plain(values: Tensor, fmt: Format) -> Decoded:
    """Plain values have no scales, and nothing in them clips."""
    scale = torch.zeros_like(to_runs(values, fmt)[..., 0])
    nonfinite = int((~values.isfinite()).sum())
    never = torch.zeros_like(values).bool()
    return Decoded(finite(values), scale, scale.byte(), never, None, True, None, nonfinite)
