"""From a block's amax to its scale, by each rule."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fpq_kernels.elements import FLOAT32_MAX
from fpq_kernels.formats import Format
from fpq_kernels.reference import casts
from fpq_kernels.reference.blocking import by_tile, for_each_row
from fpq_kernels.reference.fp32 import EXPONENT, bits, divide, from_bits, power_of_two

_MANTISSA = 2**23 - 1


class Scales(NamedTuple):
    """Each is [rows, blocks]: the rows of a tile repeat its scale."""

    #: As stored: uint8, or fp32.
    code: Tensor
    #: Value to element.
    encode: Tensor
    #: Element to value, the tensor scale included.
    decode: Tensor


def power_of_two_scales(fmt: Format, block_amax: Tensor) -> Scales:
    """MX formats. E8M0 byte b means 2^(b - 127)."""
    element = fmt.element
    if fmt.rule == "rceil":
        ratio = block_amax * (1 / element.max)
        byte = ((bits(ratio) + _MANTISSA) >> 23).masked_fill(ratio <= 2.0**-127, 0)
    else:
        carry = {"floor": 0, "ceil": _MANTISSA, "even": 1 << (22 - element.mantissa_bits)}
        byte = ((bits(block_amax) + carry[fmt.rule]) >> 23) - element.emax
    return _e8m0_scales(byte.clamp(0, 254))


def _e8m0_scales(byte: Tensor) -> Scales:
    return Scales(byte.to(torch.uint8), power_of_two(127 - byte), power_of_two(byte - 127))


def fp32_scales(fmt: Format, block_amax: Tensor, dtype: str) -> Scales:
    encode = divide(fmt.element.max, block_amax)
    encode = encode.masked_fill(encode.isinf(), fmt.encode_cap(dtype))
    encode = torch.where((block_amax > 0) & block_amax.isfinite(), encode, 1.0)
    if fmt.rule == "pow2":
        encode = from_bits(bits(encode) & EXPONENT)
    decode = divide(1.0, encode)
    return Scales(decode, encode, decode)


def two_level_scales(fmt: Format, block_amax: Tensor, amax: Tensor, runs: Tensor) -> Scales:
    """NVFP4: a byte for each block, under an fp32 scale from `amax`, which is [1 or rows, 1]."""
    element, kind = fmt.element, fmt.scale_element
    full_range = element.max * fmt.scale_max
    to_range = _to_range(fmt, amax)

    def nearest(ideal: Tensor) -> Scales:
        return scales_of_codes(fmt, casts.encode(kind, casts.round_to(kind, ideal)), amax)

    def error(scales: Scales) -> Tensor:
        scale = casts.decode(fmt.scale_element, scales.code)[..., None]
        y = runs * scales.encode[..., None]
        q = casts.round_to(element, y.masked_fill(y.isnan(), element.max))
        deltas = divide((q * scale) * amax[..., None], full_range) - runs
        total = torch.zeros_like(block_amax)
        for delta in deltas.unbind(-1):
            total = total + (delta * delta if fmt.four_over_six == "mse" else delta.abs())
        tiles = by_tile(total, fmt)
        while (half := tiles.shape[1] // 2) > 0:
            tiles = tiles[:, :half] + tiles[:, half:]
        return for_each_row(tiles[:, 0], fmt, len(runs))

    if not fmt.four_over_six:
        return nearest(block_amax * (to_range * (1 / element.max)))
    ideal = divide(block_amax, element.max) * to_range
    six, four = nearest(ideal), nearest(ideal * 1.5)
    better = error(four) < error(six)
    return Scales(*(torch.where(better, a, b) for a, b in zip(four, six, strict=True)))


def _to_range(fmt: Format, amax: Tensor) -> Tensor:
    """The factor that maps a tensor's amax to the largest element under the largest scale."""
    to_range = divide(fmt.element.max * fmt.scale_max, amax).clamp(max=FLOAT32_MAX)
    return torch.where((amax > 0) & (to_range > 0), to_range, 1.0)


def scales_of_codes(fmt: Format, code: Tensor, amax: Tensor) -> Scales:
    """The multipliers that one-byte scale codes stand for. Only NVFP4 reads `amax`."""
    if not fmt.has_tensor_scale:
        return _e8m0_scales(code)
    scale = casts.decode(fmt.scale_element, code)
    encode = divide(1.0, scale * divide(1.0, _to_range(fmt, amax))).clamp(max=FLOAT32_MAX)
    return Scales(code.to(torch.uint8), encode, decode_scales(fmt, code, amax))


def decode_scales(fmt: Format, code: Tensor, amax: Tensor | None) -> Tensor:
    """The whole multiplier from element to value."""
    if fmt.scale_dtype == "float32":
        return code
    if amax is None:
        return power_of_two(code.int() - 127).masked_fill(code == 255, math.nan)
    # Scale times amax can overflow though the result cannot. A power of two changes no bit.
    headroom = torch.where(amax > 2.0**100, 2.0**20, torch.ones_like(amax))
    per_range = 1 / (fmt.element.max * fmt.scale_max)
    return ((casts.decode(fmt.scale_element, code) * (amax / headroom)) * per_range) * headroom
