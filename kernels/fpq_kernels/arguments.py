"""Checks the functional API's arguments, so that the back ends can trust them."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpq_kernels.backend import Backend, Results, select_backend
from fpq_kernels.elements import INPUT_DTYPES, dtype_name
from fpq_kernels.formats import parse_format
from fpq_kernels.geometry import Geometry, stores_transpose
from fpq_kernels.groups import GroupedGeometry
from fpq_kernels.recipe import Seed
from fpq_kernels.shortcuts import Allocator, allocator, lookalike_test

_STRIDED = torch.strided
#: From this size on, page faults take longer than the kernels do.
_LARGE_ITEMS = 1 << 22


@dataclass(frozen=True, slots=True)
class Result:
    """One of the contiguous tensors that `quantize` returns."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _result(name: str, shape: tuple[int, ...], dtype: str) -> Result:
    return Result(name, shape, _strides(shape), getattr(torch, dtype))


def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))


@dataclass(slots=True)
class Call:
    """What follows from a call's format, shape, dtype and device."""

    geometry: Geometry
    backend: Backend[Any]
    device: torch.device
    on_cpu: bool
    results: tuple[Result, Result, Result]
    empty: Allocator
    #: Recognises tensors that are just like the first `out` that passed its checks.
    is_known_out: Callable[..., bool] | None = field(default=None, init=False)


def checked_call(
    spelling: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    columnwise: bool,
    scale_layout: str,
    backend: str | None,
) -> Call:
    """`prepare`, for arguments that may be of any type."""
    if columnwise is not False and columnwise is not True:
        columnwise = checked_flag(columnwise, "columnwise")
    try:
        return prepare(spelling, shape, dtype, device, columnwise, scale_layout, backend)
    except TypeError:
        # The cache cannot hash a list, and its error does not say which argument is one.
        _check_types(spelling, dtype, scale_layout, backend)
        raise


def _check_types(spelling: object, dtype: object, scale_layout: object, backend: object) -> None:
    for name, value, kind, wanted in (
        ("format", spelling, str, "a string such as 'nvfp4'"),
        ("dtype", dtype, torch.dtype, "a torch.dtype"),
        ("scale_layout", scale_layout, str, "a string such as 'swizzled'"),
        ("backend", "" if backend is None else backend, str, "a string such as 'cpu', or None"),
    ):
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}") from None


@lru_cache(maxsize=4096)
def prepare(
    spelling: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    columnwise: bool,
    scale_layout: str,
    backend: str | None,
) -> Call:
    _check_types(spelling, dtype, scale_layout, backend)
    fmt = parse_format(spelling)
    if dtype_name(dtype) not in INPUT_DTYPES:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, not {dtype}")
    geometry = Geometry(fmt, tuple(shape), columnwise, scale_layout)
    results = (
        _result("data", geometry.data_shape, fmt.element.dtype),
        _result("scale_inv", geometry.scale_shape, fmt.scale_dtype),
        _result("amax", geometry.amax_shape, "float32"),
    )
    kernels = select_backend(backend, str(device))
    is_large = kernels.name == "cpu" and math.prod(shape) >= _LARGE_ITEMS
    empty = _empty_in_huge_pages if is_large else allocator(device)
    return Call(geometry, kernels, device, device.type == "cpu", results, empty)


def _empty_in_huge_pages(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    from fpq_kernels.cpu._native import prefer_huge_pages

    empty = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if empty.nbytes >= _LARGE_ITEMS:
        prefer_huge_pages(empty.data_ptr(), empty.nbytes)
    return empty


def with_groups(call: Call, count: int) -> tuple[Call, GroupedGeometry]:
    """The same call with the results of `count` groups, and their layout."""
    grouped = _grouped(call.geometry, count)
    fmt = call.geometry.format
    scale_inv = _result("scale_inv", grouped.scale_shape, fmt.scale_dtype)
    amax = _result("amax", grouped.amax_shape, "float32")
    return replace(call, results=(call.results[0], scale_inv, amax)), grouped


_grouped = lru_cache(maxsize=1024)(GroupedGeometry)


def checked_groups(groups: object, x: Tensor) -> Tensor:
    """The offsets as a contiguous tensor. Their values are the back end's to look at."""
    ends = plain_tensor(groups, "groups")
    if ends.dtype is not torch.int32:
        raise TypeError(f"groups must be an int32 tensor, not {ends.dtype}")
    if ends.dim() != 1 or len(ends) == 0:
        raise ValueError(
            f"groups must have one axis and an entry for each group, not shape {list(ends.shape)}"
        )
    if ends.device != x.device:
        raise ValueError(f"x is on {x.device} but groups is on {ends.device}")
    if x.dim() < 2:
        raise ValueError(f"groups cuts the rows of a matrix, but x has shape {list(x.shape)}")
    return ends.contiguous()


def checked_flag(value: object, name: str) -> bool:
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape must be a sequence of integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must have no negative sizes, not {list(sizes)}")
    return sizes


def checked_list(items: object, name: str) -> list[Any]:
    """Refuses a lone string or tensor, whose parts would pass for the items."""
    if isinstance(items, str | Tensor) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list, not {type(items).__name__}")
    return list(items)


def plain_tensor(x: object, name: str) -> Tensor:
    """A tensor whose memory holds its values."""
    if type(x) is not Tensor:
        x = _plain_subclass(x, name)
    if x.layout is not _STRIDED or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    return x.resolve_neg() if x.is_neg() else x


def _plain_subclass(x: object, name: str) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} must be a plain tensor, not a {type(x).__name__}. A tensor that is already "
            "quantized can be measured by measure(x), with no format"
        )
    return x


def checked_seed(seed: int | None) -> int:
    try:
        return 0 if seed is None else operator.index(seed)
    except TypeError:
        raise TypeError(f"seed must be an integer, not {type(seed).__name__}") from None


def rounding_seed(seed: int | Tensor | None, *calls: Call) -> Seed:
    """The seed that was given, or else a fresh one if any of the calls rounds stochastically."""
    if isinstance(seed, Tensor):
        return _tensor_seed(seed, calls[0].device)
    if seed is not None:
        return checked_seed(seed)
    for call in calls:
        if call.geometry.format.stochastic:
            # A number would be captured with a CUDA graph, and every replay would repeat its noise.
            if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return drawn_seed(call.device)
            return int(drawn_seed("cpu"))
    return 0


def _tensor_seed(seed: Tensor, device: torch.device) -> Seed:
    seed = plain_tensor(seed, "seed")
    if seed.numel() != 1 or seed.is_floating_point() or seed.is_complex():
        raise TypeError(f"seed must be one integer, not {_described(seed)}")
    if seed.device == device:
        return seed.long()
    if not seed.is_cpu:
        raise ValueError(f"x is on {device} but seed is on {seed.device}")
    return int(seed)


def drawn_seed(device: torch.device | str) -> Tensor:
    """Draws a seed from torch's generator for that device."""
    return torch.randint(2**62, (), device=device)


def allocate(call: Call) -> Results:
    empty = call.empty
    data, scale_inv, amax = call.results
    return (
        empty(data.shape, data.strides, data.dtype),
        empty(scale_inv.shape, scale_inv.strides, scale_inv.dtype),
        empty(amax.shape, amax.strides, amax.dtype),
    )


def allocate_values(call: Call, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor of the shape that was quantized."""
    return call.empty(call.geometry.shape, _strides(call.geometry.shape), dtype)


def checked_out(out: Sequence[Tensor], call: Call) -> Results:
    try:
        a, b, c = out
    except (TypeError, ValueError):
        raise TypeError("out must be the (data, scale_inv, amax) of an earlier call") from None
    is_known = call.is_known_out
    if is_known is not None and is_known(a, b, c):
        return a, b, c
    device = call.device
    data, scale_inv, amax = call.results
    for tensor, result in ((a, data), (b, scale_inv), (c, amax)):
        if not (
            type(tensor) is Tensor
            and tensor.dtype is result.dtype
            and tensor.shape == result.shape
            and (tensor.is_cpu if call.on_cpu else tensor.device == device)
            and tensor.is_contiguous()
        ):
            raise ValueError(
                f"out's {result.name} must be a contiguous {result.dtype} tensor of shape "
                f"{list(result.shape)} on {device}, not {_described(tensor)}"
            )
    if is_known is None:
        call.is_known_out = lookalike_test(a, b, c)
    return a, b, c


def checked_out_pair(out: Sequence[Sequence[Tensor]] | None) -> Sequence[Sequence[Tensor] | None]:
    if out is None:
        return None, None
    if not isinstance(out, Sequence) or len(out) != 2:
        raise TypeError("out must be the (rowwise, columnwise) of an earlier call")
    if any(
        a is b for a, b in zip(*(o if isinstance(o, Sequence) else () for o in out), strict=False)
    ):
        raise ValueError("the rowwise and the columnwise results in out must not share a tensor")
    return out


def implied_shape(data: Tensor, spelling: str, columnwise: bool) -> tuple[int, ...]:
    """The shape of what was quantized, as far as its data tells."""
    _check_types(spelling, data.dtype, "", None)
    fmt = parse_format(spelling)
    shape = tuple(data.shape)
    if fmt.element.codes_per_byte == 2 and shape:
        shape = (*shape[:-1], shape[-1] * 2)
    if not stores_transpose(fmt, checked_flag(columnwise, "columnwise")):
        return shape
    if len(shape) != 2:
        raise ValueError(f"columnwise {fmt} data has two axes, not {len(shape)}")
    return shape[::-1]


def checked_stored(data: Tensor, scale_inv: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    """Contiguous data and scales of the right sizes. Codes may come as uint8."""
    geometry = call.geometry
    fmt = geometry.format
    for tensor, result in zip((data, scale_inv), call.results, strict=False):
        name, shape, dtype = result.name, result.shape, result.dtype
        dtypes = {dtype, torch.uint8} if dtype.itemsize == 1 else {dtype}
        if name == "data" and fmt.element.codes_per_byte == 2:
            dtypes.add(torch.float4_e2m1fn_x2)
        if tensor.dtype not in dtypes:
            raise TypeError(f"{fmt} {name} must be {dtype}, not {tensor.dtype}")
        if tensor.device != call.device:
            raise ValueError(f"data is on {call.device} but {name} is on {tensor.device}")
        # Flat scales are commonly carried in some other shape, and data with its axes flattened.
        same_order = len(shape) <= 1 or (name == "data" and tensor.shape[-1:] == shape[-1:])
        if tensor.shape != shape and not (same_order and tensor.numel() == math.prod(shape)):
            orientation = "columnwise" if geometry.columnwise else "rowwise"
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but {orientation} {fmt} of shape "
                f"{list(geometry.shape)} with {geometry.scale_layout} scales has {list(shape)}. "
                "Pass the columnwise, scale_layout and shape that it was quantized with."
            )
    return data.contiguous(), scale_inv.contiguous()


def _described(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    kind = "" if value.is_contiguous() else "strided "
    what = f"{kind}{value.dtype} {type(value).__name__}"
    return f"a {what} of shape {list(value.shape)} on {value.device}"
