"""What the functions of `api` do outside torch.compile, and what its compiled graphs call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpq_kernels.arguments import (
    Call,
    allocate,
    allocate_values,
    checked_call,
    checked_groups,
    checked_out,
    checked_shape,
    checked_stored,
    implied_shape,
    plain_tensor,
    rounding_seed,
    with_groups,
)
from fpq_kernels.backend import Results, Target
from fpq_kernels.given_amax import amax_tensor, decoding_amax, store_amax
from fpq_kernels.recipe import Seed


def quantize(
    x: Tensor,
    format: str,
    columnwise: bool,
    scale_layout: str,
    amax: float | Tensor | None,
    seed: int | Tensor | None,
    groups: Tensor | None,
    out: Sequence[Tensor] | None,
    backend: str | None,
) -> Results:
    x = plain_tensor(x, "x")
    call = checked_call(format, x.shape, x.dtype, x.device, columnwise, scale_layout, backend)
    seed = rounding_seed(seed, call)
    if groups is not None:
        return _quantize_groups(x, groups, [call], [amax], [out], seed)[0]
    results = _results(call, amax, out)
    call.backend.quantize(x, call.geometry, results, amax is not None, seed)
    return results


def quantize_both(
    x: Tensor,
    formats: Sequence[str],
    scale_layout: str,
    amax: float | Tensor | None,
    seed: int | Tensor | None,
    groups: Tensor | None,
    outs: Sequence[Sequence[Tensor] | None],
    backend: str | None,
) -> tuple[Results, Results]:
    x = plain_tensor(x, "x")
    calls = [
        checked_call(name, x.shape, x.dtype, x.device, columnwise, scale_layout, backend)
        for name, columnwise in zip(formats, (False, True), strict=True)
    ]
    scaled = [call.geometry.format.has_tensor_scale for call in calls]
    # If neither format takes an amax, the first refuses it.
    amaxes = [amax if takes or not any(scaled) else None for takes in scaled]
    seed = rounding_seed(seed, *calls)
    if groups is not None:
        rowwise, columnwise = _quantize_groups(x, groups, calls, amaxes, outs, seed)
        return rowwise, columnwise
    targets = [
        Target(call.geometry, _results(call, given, into), given is not None)
        for call, given, into in zip(calls, amaxes, outs, strict=True)
    ]
    calls[0].backend.quantize_both(x, targets, seed)
    return targets[0].out, targets[1].out


def fake_quantize(
    x: Tensor,
    format: str,
    columnwise: bool,
    amax: float | Tensor | None,
    seed: int | Tensor | None,
    groups: Tensor | None,
    backend: str | None,
) -> Tensor:
    x = plain_tensor(x, "x")
    if x.requires_grad and torch.is_grad_enabled():
        how = columnwise, amax, seed, groups, backend
        y: Tensor = _StraightThrough.apply(x, format, how)  # type: ignore[no-untyped-call]
        return y
    if groups is not None:
        stored = quantize(x, format, columnwise, "compact", amax, seed, groups, None, backend)
        return dequantize(*stored, format, columnwise, "compact", x.shape, x.dtype, groups, backend)
    call = checked_call(format, x.shape, x.dtype, x.device, columnwise, "compact", backend)
    out = allocate_values(call, x.dtype)
    seed = rounding_seed(seed, call)
    call.backend.fake_quantize(x, call.geometry, out, amax_tensor(amax, call), seed)
    return out


def dequantize(
    data: Tensor,
    scale_inv: Tensor,
    amax: float | Tensor | None,
    format: str,
    columnwise: bool,
    scale_layout: str,
    shape: Sequence[int] | None,
    dtype: torch.dtype,
    groups: Tensor | None,
    backend: str | None,
) -> Tensor:
    data, scale_inv = plain_tensor(data, "data"), plain_tensor(scale_inv, "scale_inv")
    shape = implied_shape(data, format, columnwise) if shape is None else checked_shape(shape)
    call = checked_call(format, shape, dtype, data.device, columnwise, scale_layout, backend)
    out = allocate_values(call, dtype)
    if groups is None:
        stored = *checked_stored(data, scale_inv, call), decoding_amax(amax, call)
        call.backend.dequantize(stored, call.geometry, out)
        return out
    ends = checked_groups(groups, out)
    call, grouped = with_groups(call, len(ends))
    stored = *checked_stored(data, scale_inv, call), decoding_amax(amax, call)
    call.backend.dequantize_groups(stored, ends, grouped, out)
    return out


class _StraightThrough(torch.autograd.Function):
    """`fake_quantize` with the gradient of the identity."""

    @staticmethod
    def forward(x: Tensor, format: str, how: tuple[Any, ...]) -> Tensor:
        return fake_quantize(x, format, *how)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """The gradient needs nothing saved. `torch.func` asks for this method all the same."""

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0], None, None


def _results(call: Call, amax: float | Tensor | None, out: Sequence[Tensor] | None) -> Results:
    """The tensors that a call fills, with any given amax already in its place."""
    results = allocate(call) if out is None else checked_out(out, call)
    if amax is not None:
        store_amax(amax, call, results[2])
    return results


def _quantize_groups(
    x: Tensor,
    groups: Tensor,
    calls: Sequence[Call],
    amaxes: Sequence[float | Tensor | None],
    outs: Sequence[Sequence[Tensor] | None],
    seed: Seed,
) -> list[Results]:
    ends = checked_groups(groups, x)
    targets = []
    for plain, amax, out in zip(calls, amaxes, outs, strict=True):
        call, grouped = with_groups(plain, len(ends))
        targets.append(Target(grouped, _results(call, amax, out), amax is not None))
    calls[0].backend.quantize_groups(x, ends, targets, seed)
    return [target.out for target in targets]
