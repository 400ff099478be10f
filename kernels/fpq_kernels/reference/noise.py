"""Random numbers for stochastic rounding: a pure function of the seed and an element's place."""

import torch
from torch import Tensor

from fpq_kernels.geometry import Pair
from fpq_kernels.recipe import Seed, random_key

_MASK = 2**32 - 1


def _times(x: Tensor, factor: int) -> Tensor:
    """x * factor modulo 2^32. The factor's signed form keeps the product within int64."""
    return (x * (factor - 2**32)) & _MASK


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = _times(x ^ x >> 16, 0x85EBCA6B)
    x = _times(x ^ x >> 13, 0xC2B2AE35)
    return x ^ x >> 16


def uniform(seed: Seed, origin: Pair, shape: Pair, device: torch.device) -> Tensor:
    """24 random bits in [0, 1) for each element of the oriented matrix."""
    key = 0 if device.type == "meta" else random_key(seed)
    rows, cols = (
        torch.arange(first, first + size, device=device) & _MASK
        for first, size in zip(origin, shape, strict=True)
    )
    row_keys = _mix((_mix(rows ^ (key & _MASK)) + (key >> 32)) & _MASK)
    random = _mix((row_keys[:, None] + _times(cols, 0x9E3779B9)) & _MASK)
    return (random >> 8).float() * 2.0**-24
