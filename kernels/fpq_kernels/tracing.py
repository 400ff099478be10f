"""The quantizing functions as custom operators, for torch.compile.

The compiler sees only their shapes, and the compiled graph makes the eager call. Eager calls never
come here, since an operator's dispatch costs more than a small call does.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fpq_kernels import eager
from fpq_kernels.arguments import checked_flag, checked_seed, drawn_seed, implied_shape
from fpq_kernels.backend import Results
from fpq_kernels.formats import parse_format
from fpq_kernels.geometry import Geometry
from fpq_kernels.given_amax import checked_number
from fpq_kernels.groups import GroupedGeometry

#: The scale layout, amax, given seed, drawn seed, groups and back end of a call.
_How = tuple[str, Tensor | None, int, Tensor | None, Tensor | None, str | None]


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
    how = scale_layout, _given_amax(amax, x), *_seeds(seed, x, format), groups, backend
    return _quantized(x, [format], _flag(columnwise), how, [out])[0]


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
    how = scale_layout, _given_amax(amax, x), *_seeds(seed, x, *formats), groups, backend
    rowwise, columnwise = _quantized(x, formats, False, how, outs)
    return rowwise, columnwise


def fake_quantize(
    x: Tensor,
    format: str,
    columnwise: bool,
    amax: float | Tensor | None,
    seed: int | Tensor | None,
    groups: Tensor | None,
    backend: str | None,
) -> Tensor:
    how = _flag(columnwise), _given_amax(amax, x), *_seeds(seed, x, format), groups, backend
    values: Tensor = _fake_quantize(x, format, *how)
    return values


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
    sizes = None if shape is None else list(shape)
    how = format, _flag(columnwise), scale_layout, sizes, dtype, groups, backend
    values: Tensor = _dequantize(data.detach(), scale_inv.detach(), _as_tensor(amax, data), *how)
    return values


def _quantized(
    x: Tensor,
    formats: Sequence[str],
    columnwise: bool,
    how: _How,
    outs: Sequence[Sequence[Tensor] | None],
) -> list[Results]:
    """The operators take one format, or two for `quantize_both`, and flat lists of tensors."""
    spelled = ",".join(formats)
    flat = [tensor for out in outs for tensor in out or ()]
    if flat:
        # Inductor fails on an operator that writes to E8M0, so those scales go in as bytes.
        written = [t.view(torch.uint8) if t.dtype is torch.float8_e8m0fnu else t for t in flat]
        _quantize_into(x.detach(), written, spelled, columnwise, *how)
    else:
        flat = _quantize(x.detach(), spelled, columnwise, *how)
    return [(flat[n], flat[n + 1], flat[n + 2]) for n in range(0, len(flat), 3)]


def _is_wrong_constant(value: object) -> bool:
    """The compiler turns numpy's scalars into arrays, so only Python's own can be judged here."""
    return isinstance(value, str | float | list | tuple)


def _flag(columnwise: bool) -> bool:
    if _is_wrong_constant(columnwise):
        checked_flag(columnwise, "columnwise")
    return bool(columnwise)


def _seeds(seed: int | Tensor | None, x: Tensor, *formats: str) -> tuple[int, Tensor | None]:
    """The seed as a number, and as a tensor that takes its place if there is one.

    A fresh seed is drawn outside the operator, so the compiler knows that two calls differ, and
    that a recomputed call must round as the first did.
    """
    if isinstance(seed, Tensor):
        return 0, seed
    is_drawn = seed is None and _any_stochastic(*formats)
    return _int64(seed), drawn_seed(x.device) if is_drawn else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _any_stochastic(*formats: str) -> bool:
    return any(parse_format(name).stochastic for name in formats)


def _int64(seed: int | None) -> int:
    """An operator takes an int64, and only 64 bits of a seed count."""
    if seed is None or _is_wrong_constant(seed):
        return checked_seed(seed)
    return seed if -(2**63) <= seed < 2**63 else (seed + 2**63) % 2**64 - 2**63


def _given_amax(amax: float | Tensor | None, x: Tensor) -> Tensor | None:
    return _as_tensor(amax if amax is None or isinstance(amax, Tensor) else checked_number(amax), x)


def _as_tensor(amax: float | Tensor | None, beside: Tensor) -> Tensor | None:
    if amax is None or isinstance(amax, Tensor):
        return None if amax is None else amax.detach()
    # A product stays symbolic, where `full` would compile again for each value.
    return beside.new_ones((), dtype=torch.float32) * amax


def _call(
    x: Tensor, formats: str, columnwise: bool, how: _How, out: Sequence[Tensor] | None
) -> list[Tensor]:
    names, (scale_layout, amax, seed, drawn, groups, backend) = formats.split(","), how
    given = scale_layout, amax, seed if drawn is None else drawn, groups
    if len(names) == 1:
        return list(eager.quantize(x, formats, columnwise, *given, out, backend))
    outs = (None, None) if out is None else (out[:3], out[3:])
    rowwise, other = eager.quantize_both(x, names, *given, outs, backend)
    return [*rowwise, *other]


@torch.library.custom_op("fpq::quantize", mutates_args=())
def _quantize(
    x: Tensor,
    formats: str,
    columnwise: bool,
    scale_layout: str,
    amax: Tensor | None,
    seed: int,
    drawn: Tensor | None,
    groups: Tensor | None,
    backend: str | None,
) -> list[Tensor]:
    return _call(x, formats, columnwise, (scale_layout, amax, seed, drawn, groups, backend), None)


@_quantize.register_fake
def _quantized_shapes(
    x: Tensor,
    formats: str,
    columnwise: bool,
    scale_layout: str,
    amax: Tensor | None,
    seed: int,
    drawn: Tensor | None,
    groups: Tensor | None,
    backend: str | None,
) -> list[Tensor]:
    results = []
    for index, fmt in enumerate(map(parse_format, formats.split(","))):
        whole = Geometry(fmt, tuple(x.shape), columnwise or index == 1, scale_layout)
        layout = whole if groups is None else GroupedGeometry(whole, groups.shape[0])
        results += [
            x.new_empty(whole.data_shape, dtype=getattr(torch, fmt.element.dtype)),
            x.new_empty(layout.scale_shape, dtype=getattr(torch, fmt.scale_dtype)),
            x.new_empty(layout.amax_shape, dtype=torch.float32),
        ]
    return results


@torch.library.custom_op("fpq::quantize_into", mutates_args=("out",))
def _quantize_into(
    x: Tensor,
    out: list[Tensor],
    formats: str,
    columnwise: bool,
    scale_layout: str,
    amax: Tensor | None,
    seed: int,
    drawn: Tensor | None,
    groups: Tensor | None,
    backend: str | None,
) -> None:
    typed = list(out)
    for index, fmt in enumerate(map(parse_format, formats.split(","))):
        if fmt.scale_dtype == "float8_e8m0fnu" and out[3 * index + 1].dtype is torch.uint8:
            typed[3 * index + 1] = out[3 * index + 1].view(torch.float8_e8m0fnu)
    _call(x, formats, columnwise, (scale_layout, amax, seed, drawn, groups, backend), typed)


@torch.library.custom_op("fpq::fake_quantize", mutates_args=())
def _fake_quantize(
    x: Tensor,
    format: str,
    columnwise: bool,
    amax: Tensor | None,
    seed: int,
    drawn: Tensor | None,
    groups: Tensor | None,
    backend: str | None,
) -> Tensor:
    how = amax, seed if drawn is None else drawn, groups, backend
    return eager.fake_quantize(x.detach(), format, columnwise, *how)


@_fake_quantize.register_fake
def _fake_quantized_shape(x: Tensor, format: str, *_: object) -> Tensor:
    parse_format(format)  # A wrong format is reported while tracing, not when the graph runs.
    return x.new_empty(x.shape)


def _straight_through(_: object, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return gradient, *[None] * 7


_fake_quantize.register_autograd(_straight_through)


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
    groups: Tensor | None,
    backend: str | None,
) -> Tensor:
    how = columnwise, scale_layout, shape, dtype, groups, backend
    return eager.dequantize(data, scale_inv, amax, format, *how)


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
    groups: Tensor | None,
    backend: str | None,
) -> Tensor:
    if shape is None:
        shape = implied_shape(data, format, columnwise)
    return data.new_empty(shape, dtype=dtype)
