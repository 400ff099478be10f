# mypy: allow-untyped-decorators, disable-error-code="import-untyped"
"""Between fp32 and the small floats: nearest, ties to even, saturating.

The chip's conversions are written as PTX because Triton 3.6 rounds twice on sm_89, through fp16,
and has no FP4 cast. `cvt` puts its first operand in the upper half of the result.
"""

import triton
import triton.language as tl

from fpq_kernels.elements import Element

#: A sum with this many steps of a spacing has that spacing as its last place. The 68 makes its low
#: byte an E2M1 code once twice the exponent field of 2^-32 spacings, which is from 188, is added.
STEPS = tl.constexpr(1.5 * 2**23 + 68)
#: (size - noise * unit) + unit * steps, with both sums rounded upward.
_UPWARD = tl.constexpr(
    "{ .reg .f32 a; neg.f32 a, $1; fma.rp.f32 a, a, $2, $3; fma.rp.f32 $0, $2, $4, a; }"
)


@triton.jit
def bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def round_to(y: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The nearest value of the type, with no care for NaN or for the sign of zero.

    Adding 1.5 * 2^(23 - mantissa bits) times y's power of two leaves a sum whose last place is the
    type's spacing there, so the addition rounds. Subnormals share the least normal's spacing.
    """
    y = tl.clamp(y, -E.max, E.max)
    power = tl.maximum(from_bits(bits(y) & 0x7F800000), 2.0 ** (1 - E.bias))
    MAGIC: tl.constexpr = 1.5 * 2.0 ** (23 - E.mantissa_bits)
    return tl.fma(power, -MAGIC, tl.fma(power, MAGIC, y))


@triton.jit
def _step_up_at_random(y: tl.tensor, noise: tl.tensor, E: tl.constexpr) -> tl.tuple:
    """Stochastic rounding of |y|, for `noise` in [0, 2^32).

    Rounding up where the noise is below the fraction is the same as taking the noise off and
    always rounding up. Both steps round upward, so the first cannot cross a value of the type. It
    returns 2^-32 of the type's spacing at y, and the result plus `STEPS` of that spacing.
    """
    size = tl.minimum(tl.abs(y), E.max)
    DOWN: tl.constexpr = 32 + E.mantissa_bits
    LEAST: tl.constexpr = (128 - E.bias - DOWN) << 23
    unit = from_bits(tl.maximum((bits(size) & 0x7F800000) - (DOWN << 23), LEAST))
    operands = noise, unit, size, tl.full(unit.shape, STEPS * 2.0**32, tl.float32)
    return unit, tl.inline_asm_elementwise(_UPWARD, "=f,f,f,f,f", operands, tl.float32, True, 1)


@triton.jit
def round_at_random(y: tl.tensor, noise: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """One of y's two neighbours in the element type, the nearer being the likelier."""
    unit, above = _step_up_at_random(y, noise, tl.constexpr(S.element))
    return from_bits(bits(tl.fma(unit, -STEPS * 2.0**32, above)) | (bits(y) & -(2**31)))


@triton.jit
def code_of(size: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The code of a magnitude of the type. With fp32's bias, even its subnormals line up."""
    return bits(size * 2.0 ** (E.bias - 127)) >> (23 - E.mantissa_bits)


@triton.jit
def value_of(code: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The value of the code in the low bits of an int32."""
    if E.has_inf:  # E5M2 is the upper half of an fp16.
        value = (code << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        # The arithmetic shift smears the sign over the exponent bits that the mask then clears.
        KEEP: tl.constexpr = (E.nan_code << (23 - E.mantissa_bits)) - (1 << 31)
        placed = (code << (32 - E.bits) >> (8 - E.exponent_bits)) & KEEP
        value = from_bits(placed) * 2.0 ** (127 - E.bias)
        if E.has_nan:
            value = tl.where(tl.abs(value) > E.max, float("nan"), value)
    return value


@triton.jit
def _e2m1_code(y: tl.tensor) -> tl.tensor:
    """In the low byte. The code is concave in |y|: the least of three lines and 7.

    With 2^23 folded into its intercept, each line rounds to an integer in the low bits.
    """
    size = tl.abs(y)
    low = tl.minimum(bits(tl.fma(size, 2.0, 2.0**23)), bits(size + (2.0**23 + 2)))
    high = tl.minimum(bits(tl.fma(size, 0.5, 2.0**23 + 4)), 0x4B000007)
    return tl.minimum(low, high) | (bits(y) >> 28 & 8)


@triton.constexpr_function
def _encode_asm(element: Element) -> str:
    cvt = f"cvt.rn.satfinite.{element.name}x2.f32"
    if element.bits == 8:
        return f"{{ .reg .b16 a, b; {cvt} a, $2, $1; {cvt} b, $4, $3; mov.b32 $0, {{a, b}}; }}"
    pairs = " ".join(f"{cvt} {byte}, ${5 + n}, ${1 + n};" for n, byte in enumerate("abcd"))
    return f"{{ .reg .b8 a, b, c, d; {pairs} mov.b32 $0, {{a, b, c, d}}; }}"


@triton.constexpr_function
def _decode_asm(element: Element) -> str:
    cvt = f"cvt.rn.f16x2.{element.name}x2"
    if element.bits == 8:
        return f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, $2; {cvt} $0, a; {cvt} $1, b; }}"
    return f"{{ .reg .b8 a; .reg .b32 b; cvt.u8.u32 a, $2; {cvt} b, a; mov.b32 {{$0, $1}}, b; }}"


@triton.constexpr_function
def _round_asm(element: Element) -> str:
    pair = f"{element.name}x2"
    return (
        f"{{ .reg .b{2 * element.bits} a; "
        f"cvt.rn.satfinite.{pair}.f32 a, $2, $1; cvt.rn.f16x2.{pair} $0, a; }}"
    )


@triton.jit
def _pairs(x: tl.tensor) -> tl.tuple:
    """The elements of a tile at even and at odd indices."""
    return x.reshape(x.shape[0], x.shape[1], x.shape[2] // 2, 2).split()


@triton.jit
def encode(y: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A tile of products as bytes. A product that is NaN has its sign clear on an NVIDIA GPU."""
    E: tl.constexpr = S.element
    if E.bits == 4:
        even, odd = _pairs(y)
        if S.native_cast:
            data = tl.inline_asm_elementwise(
                _encode_asm(E), "=r,r,r,r,r,r,r,r,r", [even, odd], tl.uint8, True, 4
            )
        else:
            data = (_e2m1_code(odd) * 16 + _e2m1_code(even)).to(tl.uint8)
    elif S.native_cast:
        data = tl.inline_asm_elementwise(_encode_asm(E), "=r,r,r,r,r", [y], tl.uint8, True, 4)
    else:
        code = code_of(round_to(tl.abs(y), E), E) | (bits(y) >> (32 - E.bits) & (1 << E.bits - 1))
        data = tl.where(y == y, code, E.nan_code).to(tl.uint8)
    return data


@triton.jit
def encode_at_random(y: tl.tensor, noise: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`encode` with stochastic rounding."""
    if S.element.has_nan:
        data = encode(tl.where(y == y, round_at_random(y, noise, S), y), S)
    elif S.native_cast or S.element.bits > 4:
        data = encode(round_at_random(y, noise, S), S)
    else:
        unit, above = _step_up_at_random(y, noise, tl.constexpr(S.element))
        even, odd = _pairs((bits(above) + (bits(unit) >> 22)) | (bits(y) >> 28 & 8))
        data = (odd * 16 + even).to(tl.uint8)
    return data


@triton.jit
def decode(data: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A tile of bytes as fp32."""
    E: tl.constexpr = S.element
    if E.bits == 4:
        if S.native_cast:
            even, odd = tl.inline_asm_elementwise(
                _decode_asm(E), "=h,=h,r", [data.to(tl.uint32)], (tl.float16, tl.float16), True, 1
            )
        else:
            even, odd = value_of(data.to(tl.int32), E), value_of(data.to(tl.int32) >> 4, E)
        values = tl.join(even, odd).reshape(data.shape[0], S.depth, S.run)
    elif S.native_cast:
        values = tl.inline_asm_elementwise(_decode_asm(E), "=r,=r,r", [data], tl.float16, True, 4)
    else:
        values = value_of(data.to(tl.int32), E)
    return values.to(tl.float32)


@triton.jit
def nearest(y: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`round_to` the element type. The chip converts two values of a thread at a time."""
    E: tl.constexpr = S.element
    if S.native_cast:
        value = tl.inline_asm_elementwise(_round_asm(E), "=r,r,r", [y], tl.float16, True, 2)
    else:
        value = round_to(y, E)
    return value.to(tl.float32)
