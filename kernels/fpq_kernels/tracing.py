"""`quantize` and `dequantize` as custom operators, for torch.compile.

The compiler sees only their shapes, and the compiled graph makes the eager call. Eager calls never
come here, since an operator's dispatch costs more than a small call does.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fpq_kernels import api
from fpq_kernels.arguments import checked_number, implied_shape
from fpq_kernels.formats import parse_format
from fpq_kernels.geometry import Geometry


def quantize(
    x: Tensor,
    format: str,
    columnwise: bool,
    scale_layout: str,
    amax: float | Tensor | None,
    seed: int | None,
    out: Sequence[Tensor] | None,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    seed = 0 if seed is None else seed
    if not -(2**63) <= seed < 2**63:  # An operator takes an int64, and only 64 bits count.
        seed = (seed + 2**63) % 2**64 - 2**63
    if amax is not None and not isinstance(amax, Tensor):
        amax = checked_number(amax)
    how = format, bool(columnwise), scale_layout, _as_tensor(amax, x), seed, backend
    if out is None:
        data, scale_inv, used = _quantize(x.detach(), *how)
        return data, scale_inv, used
    data, scale_inv, used = out
    # Inductor fails on an operator that writes to E8M0, so those scales go in as bytes.
    as_bytes = scale_inv.dtype is torch.float8_e8m0fnu
    scales = scale_inv.view(torch.uint8) if as_bytes else scale_inv
    _quantize_into(x.detach(), data, scales, used, as_bytes, *how)
    return data, scale_inv, used


def dequantize(
    data: Tensor,
    scale_inv: Tensor,
    amax: float | Tensor | None,
    format: str,
    columnwise: bool,
    scale_layout: str,
    shape: Sequence[int] | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    sizes = None if shape is None else list(shape)
    how = format, bool(columnwise), scale_layout, sizes, dtype, backend
    values: Tensor = _dequantize(data.detach(), scale_inv.detach(), _as_tensor(amax, data), *how)
    return values


def _as_tensor(amax: float | Tensor | None, beside: Tensor) -> Tensor | None:
    if amax is None or isinstance(amax, Tensor):
        return None if amax is None else amax.detach()
    # A product stays symbolic, where `full` would compile again for each value.
    return beside.new_ones((), dtype=torch.float32) * amax


@torch.library.custom_op("fpq::quantize", mutates_args=())
def _quantize(
    x: Tensor,
    format: str,
    columnwise: bool,
    scale_layout: str,
    amax: Tensor | None,
    seed: int,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return api.quantize(
        x,
        format,
        columnwise=columnwise,
        scale_layout=scale_layout,
        amax=amax,
        seed=seed,
        backend=backend,
    )


@_quantize.register_fake
def _quantized_shapes(
    x: Tensor, format: str, columnwise: bool, scale_layout: str, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    fmt = parse_format(format)
    geometry = Geometry(fmt, tuple(x.shape), columnwise, scale_layout)
    return (
        x.new_empty(geometry.data_shape, dtype=getattr(torch, fmt.element.dtype)),
        x.new_empty(geometry.scale_shape, dtype=getattr(torch, fmt.scale_dtype)),
        x.new_empty(geometry.amax_shape, dtype=torch.float32),
    )


@torch.library.custom_op("fpq::quantize_into", mutates_args=("data", "scale_inv", "used"))
def _quantize_into(
    x: Tensor,
    data: Tensor,
    scale_inv: Tensor,
    used: Tensor,
    as_bytes: bool,
    format: str,
    columnwise: bool,
    scale_layout: str,
    amax: Tensor | None,
    seed: int,
    backend: str | None,
) -> None:
    api.quantize(
        x,
        format,
        columnwise=columnwise,
        scale_layout=scale_layout,
        amax=amax,
        seed=seed,
        out=(data, scale_inv.view(torch.float8_e8m0fnu) if as_bytes else scale_inv, used),
        backend=backend,
    )


@torch.library.custom_op("fpq::dequantize", mutates_args=())
def _dequantize(
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    format: str,
    columnwise: bool,
    scale_layout: str,
    shape: Sequence[int] | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    return api.dequantize(
        data,
        scale_inv,
        amax,
        format,
        columnwise=columnwise,
        scale_layout=scale_layout,
        shape=shape,
        dtype=dtype,
        backend=backend,
    )


@_dequantize.register_fake
def _dequantized_shape(
    data: Tensor,
    scale_inv: Tensor,
    amax: Tensor | None,
    format: str,
    columnwise: bool,
    scale_layout: str,
    shape: Sequence[int] | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    if shape is None:
        shape = implied_shape(data, parse_format(format), columnwise)
    return data.new_empty(shape, dtype=dtype)
