"""A linear layer's three products on quantized operands, as one differentiable function."""

from typing import Any

import torch
from torch import Tensor

from fpq_kernels import fake_quantize
from fpqcli.models.emulating.seeds import next_seed
from fpqcli.settings.recipes import Formats, Pair

#: Each expert's rows are padded with zeros to a multiple of this, as grouped GEMMs need.
_ROW_MULTIPLE = 16


def product(
    x: Tensor, weight: Tensor, formats: Formats, state: Tensor, ends: Tensor | None
) -> Tensor:
    """x times the transpose of an [out, in] weight. `state` is what `next_seed` draws from.

    With `ends`, the weight is [experts, out, in], x is a matrix, and each expert takes the rows up
    to its end. Rows after the last expert's give zeros.
    """
    if torch.is_autocast_enabled(kind := x.device.type):
        x, weight = (t.to(torch.get_autocast_dtype(kind)) for t in (x, weight))
    if ends is None:
        y = _applied(x.reshape(-1, x.shape[-1]), weight, formats, state, None)
        return y.view(*x.shape[:-1], -1 if y.numel() else len(weight))
    sizes = ends.diff(prepend=ends.new_zeros(1))
    gaps = -sizes % _ROW_MULTIPLE
    rows, shifts = torch.arange(len(x), device=x.device), torch.cat([gaps[:1] * 0, gaps.cumsum(0)])
    places = rows + shifts[torch.searchsorted(ends, rows, right=True)]
    is_routed = (rows < ends[-1])[:, None]
    room = (len(x) // _ROW_MULTIPLE + len(ends) + 1) * _ROW_MULTIPLE
    padded = x.new_zeros(room, x.shape[1]).index_copy(0, places, x.where(is_routed, 0))
    y = _applied(padded, weight.contiguous(), formats, state, (ends + shifts[1:]).int())
    return y[places].where(is_routed, 0)


def _applied(
    x: Tensor, weight: Tensor, formats: Formats, state: Tensor, ends: Tensor | None
) -> Tensor:
    y: Tensor = _Products.apply(x, weight, formats, state, ends)  # type: ignore[no-untyped-call]
    return y


class _Products(torch.autograd.Function):
    """The backward pass quantizes the original operands anew, along the axis that it sums over."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, formats: Formats, state: Tensor, ends: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x, weight, state, ends)
        ctx.formats = formats
        a, b = _operands((x, weight), formats[0], (False, False), state, ends, True)
        return _multiplied(a, b.mT, ends)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (x, weight, state, ends) = gradients, ctx.saved_tensors
        of_input = of_weight = None
        if ctx.needs_input_grad[0]:
            a, b = _operands((gradient, weight), ctx.formats[1], (False, True), state, ends, False)
            of_input = _multiplied(a, b, ends)
        if ctx.needs_input_grad[1]:
            a, b = _operands((gradient, x), ctx.formats[2], (True, True), state, ends, False)
            of_weight = _multiplied(a.T, b, ends)
        return of_input, of_weight, None, None, None


def _multiplied(a: Tensor, b: Tensor, ends: Tensor | None) -> Tensor:
    return a @ b if ends is None else torch._grouped_mm(a, b, offs=ends)


def _operands(
    tensors: tuple[Tensor, Tensor],
    pair: Pair,
    ways: tuple[bool, bool],
    state: Tensor,
    ends: Tensor | None,
    is_forward: bool,
) -> list[Tensor]:
    is_random = any(fmt is not None and "sr" in fmt.split(":") for fmt in pair)
    seed = next_seed(state, own_values(tensors[0]), is_forward) if is_random else None
    return [
        x if fmt is None else _rounded(x, fmt, columnwise, 0 if seed is None else seed + n, ends)
        for n, (x, fmt, columnwise) in enumerate(zip(tensors, pair, ways, strict=True))
    ]


def own_values(x: Any) -> Tensor:
    """What this rank holds. Unlike `local_part`, it takes a gradient that is not yet reduced."""
    values: Tensor = x.to_local() if hasattr(x, "device_mesh") else x
    return values


def _rounded(x: Any, fmt: str, columnwise: bool, seed: int | Tensor, ends: Tensor | None) -> Any:
    """Each expert's weight and rows have a tensor scale of their own, as each rank's part has."""
    if hasattr(x, "device_mesh"):
        from torch.distributed.tensor import DTensor, Replicate

        x = x.redistribute(placements=[Replicate() if p.is_partial() else p for p in x.placements])
        local = _rounded(x.to_local(), fmt, columnwise, seed, ends)
        return DTensor.from_local(
            local, x.device_mesh, x.placements, shape=x.shape, stride=(x.shape[1], 1)
        )
    if x.dim() == 3:
        ends = torch.arange(1, len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
    values = x.detach().float() if x.dtype is torch.float64 else x.detach()
    found = fake_quantize(values, fmt, columnwise=columnwise, seed=seed, groups=ends).to(x.dtype)
    # Quantizing can hide NaN and Inf, which a loss scaler and a diverging run must still see.
    return found.add_(x, alpha=0)
