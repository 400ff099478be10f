"""Between fp32 and the small floats."""

import math

import torch
from torch import Tensor

from fpq_kernels.elements import Element
from fpq_kernels.reference.fp32 import bits, power_of_two


def _exponent(element: Element, size: Tensor) -> Tensor:
    """floor(log2(size)), but no less than the smallest normal's: subnormals share its spacing."""
    return ((bits(size) >> 23) - 127).clamp(1 - element.bias, element.emax)


def round_to(element: Element, y: Tensor, noise: Tensor | None = None) -> Tensor:
    """The nearest value of the type, ties to even, saturating. NaN stays NaN.

    With `noise`, uniform in [0, 1), one of the two neighbours, the nearer being the likelier.
    """
    size = y.abs().clamp(max=element.max)
    spacing = power_of_two(_exponent(element, size) - element.mantissa_bits)
    steps = size / spacing
    whole = steps.round() if noise is None else steps.floor() + (noise < steps - steps.floor())
    return (whole * spacing).copysign(y)


def encode(element: Element, value: Tensor) -> Tensor:
    """The code of a value of the type. Negative zero keeps its sign."""
    size = value.abs().nan_to_num(0.0)
    exponent = _exponent(element, size)
    steps = (size / power_of_two(exponent - element.mantissa_bits)).int()
    code = steps + ((exponent + element.bias - 1) << element.mantissa_bits)
    code |= value.signbit().int() << (element.bits - 1)
    return code.masked_fill(value.isnan(), element.nan_code).to(torch.uint8)


def decode(element: Element, code: Tensor) -> Tensor:
    code = code.int()
    mantissa = code & ((1 << element.mantissa_bits) - 1)
    field = (code >> element.mantissa_bits) & ((1 << element.exponent_bits) - 1)
    significand = mantissa + ((field > 0).int() << element.mantissa_bits)
    size = significand * power_of_two(field.clamp(min=1) - element.bias - element.mantissa_bits)
    special = size > element.max
    size = size.masked_fill(special, math.nan)
    if element.has_inf:
        size = size.masked_fill(special & (mantissa == 0), math.inf)
    return torch.where((code >> (element.bits - 1)) & 1 == 1, -size, size)


def pack(element: Element, codes: Tensor) -> Tensor:
    """FP4 goes two codes to a byte, the even index in the low half."""
    if element.codes_per_byte == 1:
        return codes
    codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def unpack(element: Element, data: Tensor, cols: int) -> Tensor:
    if element.codes_per_byte == 1:
        return data
    return torch.stack([data & 0xF, data >> 4], dim=-1).flatten(1)[:, :cols]
