# mypy: allow-untyped-decorators, disable-error-code="import-untyped"
"""From a block's amax to its scale. fpq_kernels/reference/scales.py is the specification.

Every operation is one fp32 operation, in the reference's order. Triton's `/` is approximate.
"""

import triton
import triton.language as tl

from fpq_kernels import elements
from fpq_kernels.gpu.casts import bits, code_of, from_bits, round_to, value_of

E4M3 = tl.constexpr(elements.E4M3)
FLOAT32_MAX = tl.constexpr(elements.FLOAT32_MAX)
#: The product of NVFP4's largest element and largest scale.
FULL_RANGE = tl.constexpr(elements.E2M1.max * elements.E4M3.max)


@triton.jit
def _power_of_two(byte: tl.tensor) -> tl.tensor:
    """E8M0. Byte 0 is 2^-127, an fp32 subnormal."""
    return from_bits(tl.maximum(byte << 23, 1 << 22))


@triton.jit
def _under_tensor_scale(scale: tl.tensor, amax: tl.tensor) -> tl.tensor:
    """Scale times amax can overflow though the result cannot. A power of two changes no bit."""
    large = amax > 2.0**100
    lowered = amax * tl.where(large, 2.0**-16, 1.0)
    return scale * lowered * (1 / FULL_RANGE) * tl.where(large, 2.0**16, 1.0)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """The same bits as `tl.div_rn(1.0, x)`, in fewer instructions."""
    return tl.inline_asm_elementwise("rcp.rn.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def to_full_range(amax: tl.tensor) -> tl.tensor:
    """NVFP4's multiplier for the whole tensor. `plans.to_full_range` is the same on the host."""
    to_range = tl.minimum(tl.div_rn(FULL_RANGE, amax), FLOAT32_MAX)
    return tl.where((amax > 0) & (to_range > 0), to_range, 1.0)


@triton.jit
def choose(block_amax: tl.tensor, tensor: tl.tuple, rule: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The scale byte, the multiplier from value to element, and the whole one back.

    Only NVFP4 reads `tensor`: the amax and `to_full_range` of it. Only MX formats read `rule`,
    which is from `plans.scale_rule`.
    """
    if S.two_level:
        amax, to_range = tensor
        scale = round_to(block_amax * (to_range * (1 / S.element.max)), E4M3)
        code = code_of(scale, E4M3)
        encode = tl.minimum(_reciprocal(scale * _reciprocal(to_range)), FLOAT32_MAX)
        decode = _under_tensor_scale(scale, amax)
    else:
        factor, carry, emax = rule
        ratio = bits(block_amax * factor)
        code = tl.where(ratio > 1 << 22, (ratio + carry) >> 23, 0) - emax
        code = tl.minimum(tl.maximum(code, 0), 254)
        encode, decode = _power_of_two(254 - code), _power_of_two(code)
    return code, encode, decode


@triton.jit
def multiplier(code: tl.tensor, amax: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """From element to value, for any stored byte."""
    if S.two_level:
        decode = _under_tensor_scale(value_of(code, E4M3), amax)
    else:
        decode = tl.where(code == 255, float("nan"), _power_of_two(code))
    return decode
