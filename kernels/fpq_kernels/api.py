"""The public functions that quantize and decode a tensor. docs/api.md is their manual."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fpq_kernels import eager
from fpq_kernels.arguments import (
    checked_out_pair,
)
from fpq_kernels.backend import Results


def quantize(
    x: Tensor,
    format: str,
    *,
    columnwise: bool = False,
    scale_layout: str = "compact",
    amax: float | Tensor | None = None,
    seed: int | Tensor | None = None,
    groups: Tensor | None = None,
    out: Sequence[Tensor] | None = None,
    backend: str | None = None,
) -> Results:
    """Quantizes x, viewed as a matrix by flattening its leading axes.

    Args:
        x: bf16, fp16 or fp32, of any shape and strides.
        format: `NAME[:OPTION...]`, such as `"mxfp8"` or `"nvfp4:2d"`.
        columnwise: Blocks run down the columns.
        scale_layout: `"compact"`, `"padded"` or `"swizzled"`.
        amax: Fixes the tensor scale. Formats without one refuse it.
        seed: For stochastic rounding. None draws a fresh one from torch's generator. A tensor on
            x's device is read there, so a CUDA graph follows its changes.
        groups: int32, on x's device: the row at which each expert's rows end. Each group is
            quantized by itself, and the results are laid out as grouped GEMMs read them.
        out: An earlier call's results, to be overwritten.
        backend: By default, the fastest for x's device.

    Returns:
        data, scale_inv and amax: the one scaled with, or else the observed one.
    """
    if is_dynamo_compiling():
        from fpq_kernels import tracing

        how = columnwise, scale_layout, amax, seed, groups, out, backend
        return tracing.quantize(x, format, *how)
    return eager.quantize(x, format, columnwise, scale_layout, amax, seed, groups, out, backend)


def quantize_both(
    x: Tensor,
    format: str,
    *,
    columnwise_format: str | None = None,
    scale_layout: str = "compact",
    amax: float | Tensor | None = None,
    seed: int | Tensor | None = None,
    groups: Tensor | None = None,
    out: Sequence[Sequence[Tensor]] | None = None,
    backend: str | None = None,
) -> tuple[Results, Results]:
    """The rowwise and the columnwise results of `quantize`, from one pass over x.

    `columnwise_format` defaults to `format`. `amax` goes to each format that has a tensor scale,
    and `out` is the pair that an earlier call returned.
    """
    formats = format, format if columnwise_format is None else columnwise_format
    outs = checked_out_pair(out)
    if is_dynamo_compiling():
        from fpq_kernels import tracing

        return tracing.quantize_both(x, formats, scale_layout, amax, seed, groups, outs, backend)
    return eager.quantize_both(x, formats, scale_layout, amax, seed, groups, outs, backend)


def fake_quantize(
    x: Tensor,
    format: str,
    *,
    columnwise: bool = False,
    amax: float | Tensor | None = None,
    seed: int | Tensor | None = None,
    groups: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`dequantize(quantize(x))` in one pass and in x's dtype, with a straight-through gradient."""
    if is_dynamo_compiling():
        from fpq_kernels import tracing

        return tracing.fake_quantize(x, format, columnwise, amax, seed, groups, backend)
    return eager.fake_quantize(x, format, columnwise, amax, seed, groups, backend)


def dequantize(
    data: Tensor,
    scale_inv: Tensor,
    amax: float | Tensor | None,
    format: str,
    *,
    columnwise: bool = False,
    scale_layout: str = "compact",
    shape: Sequence[int] | None = None,
    dtype: torch.dtype = torch.float32,
    groups: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Decodes the results of `quantize`, undoing any transpose and Hadamard transform.

    `shape` is that of the original. It is needed where the data does not tell it: an odd number of
    FP4 codes to a row, or leading axes that a transpose flattened. Only NVFP4 reads `amax`.
    """
    how = columnwise, scale_layout, shape, dtype, groups, backend
    if is_dynamo_compiling():
        from fpq_kernels import tracing

        return tracing.dequantize(data, scale_inv, amax, format, *how)
    return eager.dequantize(data, scale_inv, amax, format, *how)
