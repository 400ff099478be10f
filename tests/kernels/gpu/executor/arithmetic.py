"""What the instructions that touch only registers compute, after NVIDIA's PTX ISA manual.

Opcodes are matched whole, so a modifier that would change a result (.ftz, .approx, .rz) is refused.
The small floats come from ml_dtypes, which shares nothing with the kernels.
"""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce

import ml_dtypes
import numpy as np

from gpu.executor.program import PtxError

TYPES = {
    "pred": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"u{bits // 8}") for kind in "bu" for bits in (8, 16, 32, 64)},
}
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
SMALL = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
INTEGER, BITS, FLOAT = "([su](?:16|32|64))", "(b16|b32|b64)", "(f32|f64)"


@dataclass(frozen=True)
class Meaning:
    function: Callable[..., np.ndarray]
    #: The type of each source. The last serves for any further ones.
    sources: tuple[str, ...]


def unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(UNSIGNED[x.itemsize])


def canonical(x: np.ndarray) -> np.ndarray:
    """An NVIDIA GPU's arithmetic gives one NaN, with its sign clear."""
    nan = x != x
    if not nan.any():
        return x
    one_nan = UNSIGNED[x.itemsize].type(2 ** (8 * x.itemsize - 1) - 1)
    return np.where(nan, one_nan, unsigned(x)).view(x.dtype)


def fma(a, b, c):
    """Exact for fp32: the fp64 sum is rounded to odd first. fp64 may be off in its last place."""
    if a.dtype == np.float64:
        return a * b + c
    product, c = a.astype(np.float64) * b, c.astype(np.float64)
    total = product + c
    c_kept = total - product
    lost = (product - (total - c_kept)) + (c - c_kept)
    nudge = (np.abs(lost) > 0) & (unsigned(total) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(np.float32)


def fma_upward(a, b, c):
    """fp32, rounded toward +Inf."""
    product, nearest = a.astype(np.float64) * b, fma(a, b, c)
    total = product + c
    c_kept = total - product
    lost = (product - (total - c_kept)) + (c - c_kept)
    too_low = (total > nearest) | ((total == nearest) & (lost > 0))
    return canonical(np.where(too_low, np.nextafter(nearest, np.float32(np.inf)), nearest))


def extreme(name, a, b):
    """Skips NaN, and orders -0 below +0."""
    pick, zeros = (np.fmax, operator.and_) if name == "max" else (np.fmin, operator.or_)
    tie = zeros(unsigned(a), unsigned(b)).view(a.dtype)
    return canonical(np.where(a == b, tie, np.where(a != a, b, np.where(b != b, a, pick(a, b)))))


def rough_quotient(a, b):
    """The manual allows two units in the last place. Using one exposes any byte that needs none."""
    exact = a / b
    return np.where(np.isfinite(exact) & (exact != 0), np.nextafter(exact, 0), exact)


def compare(relation, a, b):
    if relation in ("nan", "num"):
        return ((a != a) | (b != b)) == (relation == "nan")
    result, unordered = getattr(operator, relation[:2])(a, b), (a != a) | (b != b)
    return result | unordered if relation.endswith("u") else result & ~unordered


def shift(direction, a, count):
    """Counts past the width shift everything out, as numpy's do."""
    return direction(a, np.minimum(count, 8 * a.itemsize).astype(a.dtype))


def bit_field(a, start, length):
    width = 8 * a.itemsize
    if (start + length > width).any() or (length == 0).any():
        raise PtxError("bfe of a field that is not inside its operand")
    return (a << (width - start - length).astype(a.dtype)) >> (width - length).astype(a.dtype)


def permute(a, b, selector):
    """Each nibble picks one of eight bytes, and with its top bit asks for that byte's sign."""
    source, result = joined(a, b), np.zeros_like(a)
    for n in range(4):
        nibble = selector >> 4 * n
        byte = (source >> 8 * (nibble & 7).astype(np.uint64) & 0xFF).astype(np.uint32)
        result |= np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * n
    return result


def joined(*parts: np.ndarray) -> np.ndarray:
    """The first part is the lowest."""
    return np.stack(parts, axis=1).view(f"u{parts[0].itemsize * len(parts)}")[:, 0]


def pieces(x: np.ndarray, dtype) -> list[np.ndarray]:
    return list(np.ascontiguousarray(x)[:, None].view(dtype).T)


def to_small(name, x):
    """.rn.satfinite. NaN becomes 0x7F, or the largest value in a type that has no NaN."""
    info = ml_dtypes.finfo(SMALL[name])
    code = np.clip(x, -float(info.max), float(info.max)).astype(SMALL[name]).view(np.uint8)
    return np.where(x != x, np.uint8(2 ** (info.bits - 1) - 1), code)


def to_small_pair(name, high, low):
    high, low = to_small(name, high), to_small(name, low)
    return high << 4 | low if name == "e2m1" else joined(low, high)


def from_small_pair(name, pair):
    codes = (pair & 15, pair >> 4) if name == "e2m1" else pieces(pair, np.uint8)
    return joined(*(canonical(code.view(SMALL[name]).astype(np.float16)) for code in codes))


def by_halves(function, dtype):
    """Of two floats to a register."""
    return lambda *pairs: joined(*map(function, *(pieces(pair, dtype) for pair in pairs)))


def _wide(kind):
    return TYPES[f"{kind[0]}{2 * int(kind[1:])}"]


_OPERATORS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda a: 1 / a,
    "fma": fma,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
}


def _rounded(name):
    return lambda *sources: canonical(_OPERATORS[name](*sources))


def _extreme_of_all(name):
    return lambda *sources: reduce(lambda a, b: extreme(name, a, b), sources)


def _keeping_nan(function):
    return lambda a, b: canonical(np.where((a != a) | (b != b), np.float32(np.nan), function(a, b)))


def _symmetric_clamp(a, b):
    size = extreme("min", np.abs(a), np.abs(b))
    return np.where(np.signbit(a) != np.signbit(b), -size, size)


#: From the groups of a pattern to a function and the types of its sources.
_RULES = {
    rf"(add|sub|neg|min|max)\.{INTEGER}": lambda op, t: (_OPERATORS[op], t),
    r"(and|or|xor|not)\.(pred|b16|b32|b64)": lambda op, t: (_OPERATORS[op], t),
    rf"mul\.lo\.{INTEGER}": lambda t: (operator.mul, t),
    rf"mad\.lo\.{INTEGER}": lambda t: (lambda a, b, c: a * b + c, t),
    rf"mul\.wide\.{INTEGER}": lambda t: (lambda a, b: a.astype(_wide(t)) * b, t),
    r"mad\.wide\.([su])32": lambda s: (
        lambda a, b, c: a.astype(c.dtype) * b + c,
        *(f"{s}32", f"{s}32", f"{s}64"),
    ),
    r"div\.(u32)": lambda t: (operator.floordiv, t),
    r"rem\.(u32)": lambda t: (operator.mod, t),
    rf"shl\.{BITS}": lambda t: (lambda a, n: shift(operator.lshift, a, n), t, "u32"),
    rf"shr\.{INTEGER}": lambda t: (lambda a, n: shift(operator.rshift, a, n), t, "u32"),
    rf"bfe\.{INTEGER}": lambda t: (bit_field, t, "u32"),
    r"prmt\.b32": lambda: (permute, "b32"),
    r"selp\.([bsuf](?:16|32|64))": lambda t: (lambda a, b, p: np.where(p, a, b), t, t, "pred"),
    r"setp\.((?:eq|ne|lt|le|gt|ge)u?|nan|num)\.((?:[bsuf]|bf)(?:16|32|64))": lambda r, t: (
        lambda a, b: compare(r, a, b),
        t,
    ),
    r"set\.((?:eq|ne|lt|le|gt|ge)u?)\.f32\.f32": lambda r: (
        lambda a, b: compare(r, a, b).astype(np.float32),
        "f32",
    ),
    rf"(add|sub|mul|div|rcp|fma)\.rn\.{FLOAT}": lambda op, t: (_rounded(op), t),
    r"(add|sub|mul|fma)\.rn\.f32x2": lambda op: (by_halves(_rounded(op), np.float32), "b64"),
    # From sm_100 on, the last source may be fp32 while the others are half as wide.
    r"(add|sub|fma)\.rn\.f32\.(b?f16)": lambda op, t: (
        lambda *sources: _rounded(op)(*(source.astype(np.float32) for source in sources)),
        *((t, t) if op == "fma" else (t,)),
        "f32",
    ),
    r"fma\.rp\.f32": lambda: (fma_upward, "f32"),
    r"div\.full\.f32": lambda: (rough_quotient, "f32"),
    r"(abs|neg)\.(b?f16|f32|f64)": lambda op, t: (_OPERATORS[op], t),
    r"abs\.(b?f16)x2": lambda t: (by_halves(np.abs, TYPES[t]), "b32"),
    r"(min|max)\.(b?f16|f32|f64)": lambda op, t: (_extreme_of_all(op), t),
    r"(min|max)\.(b?f16)x2": lambda op, t: (by_halves(_extreme_of_all(op), TYPES[t]), "b32"),
    r"(min|max)\.NaN\.f32": lambda op: (_keeping_nan(_extreme_of_all(op)), "f32"),
    r"min\.NaN\.xorsign\.abs\.f32": lambda: (_keeping_nan(_symmetric_clamp), "f32"),
    r"min\.xorsign\.abs\.f32": lambda: (_symmetric_clamp, "f32"),
    r"cvt\.([su]\d+)\.([su]\d+)": lambda to, t: (lambda a: a.astype(TYPES[to]), t),
    r"cvt\.(f32|f64)\.(b?f16|f32)": lambda to, t: (lambda a: canonical(a.astype(TYPES[to])), t),
    r"cvt\.rn\.(b?f16|f32|f64)\.(f32|f64|[su]16|[su]32|[su]64)": lambda to, t: (
        lambda a: canonical(a.astype(TYPES[to])),
        t,
    ),
    r"cvt\.rzi\.s32\.f64": lambda: (
        lambda a: np.clip(np.nan_to_num(a), -(2**31), 2**31 - 1).astype(np.int32),
        "f64",
    ),
    r"cvt\.rn\.(b?f16)x2\.f32": lambda to: (
        lambda high, low: joined(*(canonical(a.astype(TYPES[to])) for a in (low, high))),
        "f32",
    ),
    r"cvt\.rn\.satfinite\.(e4m3|e5m2|e2m1)x2\.f32": lambda name: (
        lambda high, low: to_small_pair(name, high, low),
        "f32",
    ),
    r"cvt\.rn\.f16x2\.(e4m3|e5m2|e2m1)x2": lambda name: (
        lambda pair: from_small_pair(name, pair),
        "b8" if name == "e2m1" else "b16",
    ),
}


@cache
def meaning(opcode: str) -> Meaning:
    for pattern, rule in _RULES.items():
        if found := re.fullmatch(pattern, opcode):
            function, *sources = rule(*found.groups())
            return Meaning(function, tuple(sources))
    raise PtxError(f"unknown instruction {opcode}")
