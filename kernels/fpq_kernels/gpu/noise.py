# mypy: allow-untyped-decorators, disable-error-code="import-untyped"
"""Random numbers for stochastic rounding, as in fpq_kernels/reference/noise.py."""

import triton
import triton.language as tl

from fpq_kernels.gpu import tiles


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _key_of(seed: tl.tensor) -> tl.tensor:
    """As `recipe.random_key`."""
    z = seed.to(tl.uint64) + 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return (z ^ z >> 31).to(tl.int64)


@triton.jit
def uniform(noise: tl.tuple, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """24 random bits for each element of a tile, as an fp32 in [0, 2^32)."""
    key, first_row, first_col, seed = noise
    if seed != 0:
        key = _key_of(tl.load(seed.to(tl.pointer_type(tl.int64))))
    row, col = tiles.own_firsts(place, S)
    rows = (row + first_row).to(tl.uint32)[:, None] + tl.arange(0, S.depth).to(tl.uint32)[None, :]
    row_keys = _mix(_mix(rows ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    starts = row_keys + ((col + first_col).to(tl.uint32) * 0x9E3779B9)[:, None]
    steps = tl.arange(0, S.run).to(tl.uint32) * 0x9E3779B9
    return (_mix(starts[:, :, None] + steps[None, None, :]) & 0xFFFFFF00).to(tl.float32)
