"""Exact fp32 arithmetic that torch does not spell directly."""

import torch
from torch import Tensor

EXPONENT = 0x7F800000


def bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def from_bits(x: Tensor) -> Tensor:
    return x.view(torch.float32)


def divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """True division. With a Python number on either side, torch may multiply by a reciprocal."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    a, b = (x if isinstance(x, Tensor) else like.new_full((), x) for x in (a, b))
    return torch.div(a, b)


def power_of_two(exponent: Tensor) -> Tensor:
    """2^exponent for integers from -127, a subnormal, to 127."""
    return from_bits(((exponent.int() + 127) << 23).clamp(min=1 << 22))
