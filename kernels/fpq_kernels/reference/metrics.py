"""Sums in fp64, straight from their definitions."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fpq_kernels.formats import Format
from fpq_kernels.reference.blocking import by_tile, tile_height, to_runs
from fpq_kernels.reference.codec import Quantized, dequantize
from fpq_kernels.scale_tables import tensor_scale
from fpq_kernels.sums import BlockSums, ErrorSums, Moments, ScaleSums, Sums, ValueSums


def finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0.0, 0.0, 0.0)


def value_sums(values: Tensor) -> ValueSums:
    x = finite(values).double()
    mean = x.mean().clamp(x.min(), x.max())
    m2, m3, m4 = (float(((x - mean) ** power).sum()) for power in (2, 3, 4))
    return ValueSums(
        Moments(x.numel(), float(mean), m2, m3, m4),
        nonfinite=int((~values.isfinite()).sum()),
        l1=float(x.abs().sum()),
        min=float(x.min()),
        max=float(x.max()),
        least=float(x.abs().masked_fill(x == 0, math.inf).min()),
    )


class Decoded(NamedTuple):
    """What an oriented matrix is compared with."""

    values: Tensor
    #: [1 or rows, blocks]: whole multipliers, and the bytes that stand for them.
    scale: Tensor
    scale_code: Tensor
    #: Where the original would round past the largest code.
    too_large: Tensor
    tensor_scale: float | None
    free_scales: bool
    #: Where data is known to have been, even if the original is all zeros.
    held: Tensor | None = None
    nonfinite: int = 0


def simulated(quantized: Quantized, fmt: Format) -> Decoded:
    scales = quantized.scales
    return Decoded(
        dequantize(quantized.elements, scales.decode, fmt),
        scales.decode,
        scales.code if fmt.scale_bytes == 1 else torch.zeros_like(scales.code).byte(),
        quantized.scaled.abs() > fmt.element.overflow_threshold,
        tensor_scale(fmt, quantized.amax.cpu().numpy()),
        fmt.has_free_scales,
    )


class Comparison:
    """Finite values x beside their decoded values q."""

    def __init__(self, x: Tensor, decoded: Decoded, fmt: Format) -> None:
        self.format, self.decoded = fmt, decoded
        self.x = x.double()
        # A q that overflows fp32 was rounded up to 2^128, and is measured as that.
        self.q = decoded.values.double().clamp(-(2.0**128), 2.0**128)
        self.error = self._block_totals((self.x - self.q) ** 2)
        self.signal = self._block_totals(self.x**2)

    def sums(self, nonfinite: int) -> Sums:
        x, q, fmt, decoded = self.x, self.q, self.format, self.decoded
        held = nonzero = self.signal > 0
        if decoded.held is not None:
            held = held | (self._block_totals(decoded.held.double()) > 0)
        live = self._block_totals(q.abs()) > 0
        overflow = to_runs(decoded.too_large, fmt) & (decoded.scale[..., None] > 0)
        errors = ErrorSums(
            count=x.numel(),
            nonfinite=max(nonfinite, decoded.nonfinite),
            xx=float(self.signal.sum()),
            xq=float(self._block_totals(x * q).sum()),
            qq=float(self._block_totals(q * q).sum()),
            error=float(self.error.sum()),
            block_ratio=float((self.error[nonzero] / self.signal[nonzero]).sum()),
            held_blocks=int(held.sum()),
            underflow=int(((x != 0) & (q == 0)).sum()),
            overflow=int(overflow.sum()),
            max_error=float((x - q).abs().max()),
            amax=float(x.abs().max()),
        )
        scales, counts = torch.unique(self._per_block(decoded.scale)[live], return_counts=True)
        return Sums(
            errors,
            replace(
                ScaleSums.of(scales.cpu().numpy(), counts.cpu().numpy(), decoded.free_scales),
                block_count=held.numel(),
                flushed_blocks=int((held & ~live).sum()),
                global_scale=decoded.tensor_scale,
            ),
        )

    def block_sums(self) -> BlockSums:
        fmt = self.format
        size = to_runs(self.x.abs().float(), fmt)
        least = size.masked_fill(size == 0, math.inf).amin(dim=2)
        arrays = (
            self._per_block(self.decoded.scale),
            self._per_block(self.decoded.scale_code),
            by_tile(size.amax(dim=2), fmt).amax(dim=1),
            by_tile(least, fmt, math.inf).amin(dim=1),
            self.error,
            self.signal,
        )
        return BlockSums(*(array.cpu().numpy() for array in arrays))

    def _block_totals(self, terms: Tensor) -> Tensor:
        return by_tile(to_runs(terms, self.format).sum(dim=2), self.format).sum(dim=1)

    def _per_block(self, per_row: Tensor) -> Tensor:
        return per_row.expand(len(self.x), -1)[:: tile_height(self.format)]
