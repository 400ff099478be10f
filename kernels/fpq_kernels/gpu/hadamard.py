# mypy: allow-untyped-decorators, disable-error-code="import-untyped"
"""The random Hadamard transform of each run of 16, as in fpq_kernels/reference/hadamard.py."""

import triton
import triton.language as tl

from fpq_kernels import elements
from fpq_kernels.gpu import tiles

BFLOAT16_MAX = tl.constexpr(elements.BFLOAT16_MAX)
FLOAT32_MAX = tl.constexpr(elements.FLOAT32_MAX)
#: Rounds two fp32 values to bf16 in one instruction, and widens each again.
_ROUND_PAIR = tl.constexpr(
    "{ .reg .b32 a; cvt.rn.bf16x2.f32 a, $3, $2; shl.b32 $0, a, 16; and.b32 $1, a, 0xffff0000; }"
)


@triton.jit
def _signs(SIZE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    negated = (S.format.hadamard_signs >> tl.arange(0, 16)[None, None, :]) & 1
    return tl.where(negated == 1, -SIZE, SIZE)


@triton.jit
def _butterflies(x: tl.tensor) -> tl.tensor:
    """Each stage pairs neighbours, and puts their sums before their differences.

    That brings the next bit of the index to the bottom, and after four stages all is in order.
    """
    for _ in tl.static_range(4):
        a, b = x.reshape(x.shape[0], x.shape[1], 8, 2).split()
        x = tl.join(a + b, a - b).permute(0, 1, 3, 2).reshape(x.shape)
    return x


@triton.jit
def _on_full_runs(changed: tl.tensor, x: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """A last run of fewer than 16 has no room for 16 outputs, and stays as it is."""
    if S.ragged:
        _, col = tiles.own_firsts(place, S)
        changed = tl.where((col + 16 <= place[3])[:, None, None], changed, x)
    return changed


@triton.jit
def _saturate(x: tl.tensor) -> tl.tensor:
    """Inf becomes the largest fp32, and NaN stays."""
    return tl.clamp(x, -FLOAT32_MAX, FLOAT32_MAX, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _rounded(quarter: tl.tensor) -> tl.tensor:
    """Four times its argument, rounded to bf16. Finite values saturate, and -0 becomes +0."""
    whole = tl.clamp(tl.fma(quarter, 4.0, 0.0), -BFLOAT16_MAX, BFLOAT16_MAX)
    rounded = tl.inline_asm_elementwise(_ROUND_PAIR, "=r,=r,r,r", [whole], tl.float32, True, 2)
    # So small a part of a finite value changes nothing, but NaN and Inf come through.
    return tl.fma(quarter, 2.0**-100, rounded)


@triton.jit
def rotate(x: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """What is quantized: the transform of x, or x itself in a format without one."""
    if S.format.rht:
        x = _on_full_runs(_rounded(_butterflies(x * _signs(1 / 16, S))), x, place, S)
    return x


@triton.jit
def rotated_amax(x: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The amax of each run of `rotate`. Rounding keeps order, so only the largest is rounded."""
    amax = tiles.run_amax(x)
    if S.format.rht:
        largest = _rounded(tiles.run_amax(_butterflies(x * _signs(1 / 16, S))))
        amax = _on_full_runs(largest[:, :, None], amax[:, :, None], place, S).reshape(amax.shape)
    return amax


@triton.jit
def unrotate(q: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    if S.format.rht:
        quarter = _butterflies(_saturate(q) * (1 / 16))
        q = _on_full_runs(_saturate(quarter * _signs(4.0, S)), q, place, S)
    return q
