"""Sums in fp64, straight from their definitions."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fpq_kernels.formats import Format
from fpq_kernels.reference.blocking import by_tile, from_runs, tile_height, to_runs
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


class Comparison:
    """Finite values x beside their decoded values q."""

    def __init__(self, x: Tensor, quantized: Quantized, fmt: Format) -> None:
        self.format, self.quantized = fmt, quantized
        self.x = x.double()
        # A q that overflows fp32 was rounded up to 2^128, and is measured as that.
        q = dequantize(quantized.elements, quantized.scales.decode, fmt)
        self.q = q.double().clamp(-(2.0**128), 2.0**128)
        self.error = self._block_totals((self.x - self.q) ** 2)
        self.signal = self._block_totals(self.x**2)

    def sums(self, nonfinite: int) -> Sums:
        x, q, fmt, quantized = self.x, self.q, self.format, self.quantized
        held, live = self.signal > 0, self._block_totals(q.abs()) > 0
        too_large = to_runs(quantized.scaled.abs(), fmt) > fmt.element.overflow_threshold
        overflow = from_runs(too_large & (quantized.scales.decode[..., None] > 0), x.shape[1])
        errors = ErrorSums(
            count=x.numel(),
            nonfinite=nonfinite,
            xx=float(self.signal.sum()),
            xq=float(self._block_totals(x * q).sum()),
            qq=float(self._block_totals(q * q).sum()),
            error=float(self.error.sum()),
            block_ratio=float((self.error[held] / self.signal[held]).sum()),
            held_blocks=int(held.sum()),
            underflow=int(((x != 0) & (q == 0)).sum()),
            overflow=int(overflow.sum()),
            max_error=float((x - q).abs().max()),
            amax=float(x.abs().max()),
        )
        decode = self._per_block(quantized.scales.decode)
        scales, counts = torch.unique(decode[live], return_counts=True)
        return Sums(
            errors,
            replace(
                ScaleSums.of(scales.cpu().numpy(), counts.cpu().numpy(), fmt.has_free_scales),
                block_count=held.numel(),
                flushed_blocks=int((held & ~live).sum()),
                global_scale=tensor_scale(fmt, quantized.amax.cpu().numpy()),
            ),
        )

    def block_sums(self) -> BlockSums:
        fmt, scales = self.format, self.quantized.scales
        size = to_runs(self.x.abs().float(), fmt)
        least = size.masked_fill(size == 0, math.inf).amin(dim=2)
        code = scales.code if fmt.scale_bytes == 1 else torch.zeros_like(scales.code).byte()
        arrays = (
            self._per_block(scales.decode),
            self._per_block(code),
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
