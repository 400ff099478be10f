"""Checks the `amax` argument of the public functions, and puts it where the back ends read it."""

from numbers import Real

import torch
from torch import Tensor

from fpq_kernels.arguments import Call, plain_tensor
from fpq_kernels.elements import FLOAT32_MAX
from fpq_kernels.formats import FormatError


def checked_number(amax: float) -> float:
    if not 0 <= amax <= FLOAT32_MAX:
        raise ValueError(f"amax must be finite in fp32 and not negative, not {amax}")
    return amax


def _checked_amax(amax: float | Tensor, call: Call) -> float | Tensor:
    """A number, or a tensor whose magnitudes broadcast to the result's amax."""
    fmt = call.geometry.format
    if not fmt.has_tensor_scale:
        raise FormatError(f"{fmt} has no tensor scale, so it takes no amax.")
    if isinstance(amax, Real):
        return abs(float(checked_number(amax)))
    values = _amax_values(amax).float()
    (count,) = call.results[2].shape
    if len(values) not in (1, count):
        each = "row" if fmt.row_scaled else "group"
        wanted = "one value" if count == 1 else f"one value or {count}, one for each {each}"
        raise ValueError(f"amax must have {wanted}, not {len(values)}")
    # Looking at the values on a GPU would synchronise.
    if values.is_cpu and not bool(((values >= 0) & values.isfinite()).all()):
        raise ValueError("amax must be finite and not negative")
    # As a number it travels with the launch. A CUDA graph would capture a copy from freed memory.
    return abs(values.item()) if values.is_cpu and len(values) == 1 else values


def store_amax(amax: float | Tensor, call: Call, result: Tensor) -> None:
    """Checks a given amax, and writes it to the call's result.

    It neither waits for a GPU nor, from fp32 on the same device, allocates.
    """
    amax = _checked_amax(amax, call)
    if not isinstance(amax, Tensor):
        result.fill_(amax)
    elif amax.device == result.device:
        torch.abs(amax.expand(result.shape), out=result)
    else:
        result.copy_(amax.abs(), non_blocking=not result.is_cpu)


def amax_tensor(amax: float | Tensor | None, call: Call) -> Tensor | None:
    """A given amax as the back ends take it, for a call that has no results to hold it."""
    if amax is None:
        return None
    result = torch.empty(call.geometry.amax_shape, dtype=torch.float32, device=call.device)
    store_amax(amax, call, result)
    return result


def decoding_amax(amax: float | Tensor | None, call: Call) -> Tensor | None:
    """The amax that `dequantize` was given, or None for a format that does not decode by one."""
    shape, fmt = call.results[2].shape, call.geometry.format
    if fmt.rule != "two_level":
        return None
    if isinstance(amax, Tensor) and amax.is_cpu and not call.on_cpu and amax.numel() == 1:
        amax = amax.item()  # Copying it would wait for the GPU.
    if isinstance(amax, Real):
        amax = torch.full(shape, float(amax), dtype=torch.float32, device=call.device)
    amax = _amax_values(amax).to(call.device, torch.float32)
    if len(amax) not in (1, *shape):
        raise ValueError(f"amax has {len(amax)} values, but {fmt} needs {shape[0]}")
    return amax.expand(shape).contiguous()


def _amax_values(amax: object) -> Tensor:
    if not isinstance(amax, Tensor) or amax.is_complex():
        kind = amax.dtype if isinstance(amax, Tensor) else type(amax).__name__
        raise TypeError(f"amax must be a real number or a torch.Tensor of them, not {kind}")
    return plain_tensor(amax, "amax").detach().reshape(-1)
