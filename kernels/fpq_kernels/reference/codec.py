"""Quantization and decoding of an oriented fp32 matrix."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fpq_kernels.formats import Format
from fpq_kernels.geometry import Pair
from fpq_kernels.recipe import Seed
from fpq_kernels.reference import casts, hadamard, noise
from fpq_kernels.reference.blocking import by_tile, for_each_row, from_runs, to_runs
from fpq_kernels.reference.scales import Scales, fp32_scales, power_of_two_scales, two_level_scales
from fpq_kernels.reference.search import searched_scales


class Quantized(NamedTuple):
    #: Values times their block's multiplier, before the cast.
    scaled: Tensor
    #: The same after it.
    elements: Tensor
    scales: Scales
    #: What the tensor scale derives from, or else the observed one.
    amax: Tensor


def sizes(x: Tensor) -> Tensor:
    """Magnitudes for an amax, which skips NaN."""
    return x.abs().nan_to_num(nan=0.0, posinf=math.inf)


def tensor_amax(x: Tensor, fmt: Format) -> Tensor:
    """Of values that have been through any Hadamard transform."""
    if x.numel() == 0:
        return x.new_zeros(len(x) if fmt.row_scaled else 1)
    return sizes(x).amax(dim=1) if fmt.row_scaled else sizes(x).amax().reshape(1)


def transformed(x: Tensor, fmt: Format) -> Tensor:
    return hadamard.rotate(x, fmt.hadamard_signs) if fmt.rht else x


def quantize(
    x: Tensor,
    fmt: Format,
    dtype: str,
    amax: Tensor | None,
    seed: Seed,
    origin: Pair = (0, 0),
    weights: Tensor | None = None,
) -> Quantized:
    """`dtype` is the one that x had before it was widened. Only the search reads `weights`."""
    rows, cols = x.shape
    x = transformed(x, fmt)
    if amax is None:
        amax = tensor_amax(x, fmt)
    runs = to_runs(x, fmt)
    block_amax = for_each_row(by_tile(sizes(runs).amax(dim=2), fmt).amax(dim=1), fmt, rows)

    if fmt.rule == "two_level":
        scales = two_level_scales(fmt, block_amax, amax[:, None], runs)
    elif fmt.is_one_block:
        scales = fp32_scales(fmt, amax[:, None], dtype)
    elif fmt.scale_dtype == "float32":
        scales = fp32_scales(fmt, block_amax, dtype)
    else:
        scales = power_of_two_scales(fmt, block_amax)
    if fmt.search:
        scales = searched_scales(fmt, scales, runs, amax[:, None], weights)

    scaled = from_runs(runs * scales.encode[..., None], cols)
    uniform = noise.uniform(seed, origin, (rows, cols), x.device) if fmt.stochastic else None
    return Quantized(scaled, casts.round_to(fmt.element, scaled, uniform), scales, amax)


def dequantize(elements: Tensor, decode: Tensor, fmt: Format) -> Tensor:
    values: Tensor = torch.mul(to_runs(elements, fmt), decode[..., None])
    values = from_runs(values, elements.shape[1])
    return hadamard.unrotate(values, fmt.hadamard_signs) if fmt.rht else values
