# mypy: allow-untyped-decorators, disable-error-code="import-untyped"
"""From a block's amax to its scale. fpq_kernels/reference/scales.py is the specification.

Every operation is one fp32 operation, in the reference's order. Triton's `/` is approximate.
A scale is three values for each run: as it is stored, the multiplier from value to element, and
the whole multiplier back.
"""

import triton
import triton.language as tl

from fpq_kernels import elements
from fpq_kernels.formats import Format
from fpq_kernels.gpu import memory, tiles
from fpq_kernels.gpu.casts import bits, code_of, from_bits, nearest, round_to, value_of
from fpq_kernels.gpu.spec import Spec
from fpq_kernels.gpu.tiles import INF

E4M3 = tl.constexpr(elements.E4M3)
FLOAT32_MAX = tl.constexpr(elements.FLOAT32_MAX)


@triton.jit
def load_amax(amax: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """What the scales derive from besides the tile: the tensor's amax, or each row's."""
    if S.format.needs_whole_rows:
        pointers, mask = memory.row_addresses(amax, place, S)
        found = memory.load_per_run(pointers, mask)
    elif S.reads_amax:
        found = tl.load(amax)
    else:
        found = 0.0
    return found


@triton.jit
def _power_of_two(byte: tl.tensor) -> tl.tensor:
    """E8M0. Byte 0 is 2^-127, an fp32 subnormal."""
    return from_bits(tl.maximum(byte << 23, 1 << 22))


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """The same bits as `tl.div_rn(1.0, x)`, in fewer instructions."""
    return tl.inline_asm_elementwise("rcp.rn.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.constexpr_function
def _carry(fmt: Format) -> int:
    """What a rule adds to the bits of an amax before it takes the exponent."""
    carries = {"floor": 0, "even": 1 << (22 - fmt.element.mantissa_bits)}
    return carries.get(fmt.rule, 2**23 - 1)


@triton.jit
def _power_of_two_scale(block_amax: tl.tensor, S: tl.constexpr) -> tl.tuple:
    CARRY: tl.constexpr = _carry(S.format)
    if S.format.rule == "rceil":
        ratio = bits(block_amax * (1 / S.element.max))
        code = tl.where(ratio > 1 << 22, (ratio + CARRY) >> 23, 0)
    else:
        code = tl.maximum(((bits(block_amax) + CARRY) >> 23) - S.element.emax, 0)
    code = tl.minimum(code, 254)
    return code, _power_of_two(254 - code), _power_of_two(code)


@triton.constexpr_function
def _encode_cap(spec: Spec) -> float:
    return spec.format.encode_cap(spec.dtype)


@triton.jit
def _fp32_scale(amax: tl.tensor, S: tl.constexpr) -> tl.tuple:
    encode = tl.div_rn(tl.full(amax.shape, S.element.max, tl.float32), amax)
    encode = tl.where(encode < INF, encode, _encode_cap(S))
    encode = tl.where((amax > 0) & (amax < INF), encode, 1.0)
    if S.format.rule == "pow2":
        encode = from_bits(bits(encode) & 0x7F800000)
    decode = _reciprocal(encode)
    return decode, encode, decode


@triton.jit
def _under_tensor_scale(scale: tl.tensor, amax: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Scale times amax can overflow though the result cannot. A power of two changes no bit."""
    large = amax > 2.0**100
    lowered = amax * tl.where(large, 2.0**-20, 1.0)
    PER_RANGE: tl.constexpr = 1 / (S.element.max * S.format.scale_max)
    return scale * lowered * PER_RANGE * tl.where(large, 2.0**20, 1.0)


@triton.jit
def _candidate(ideal: tl.tensor, to_range: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The block scale nearest to the ideal one, and its multiplier from value to element."""
    scale = round_to(ideal, tl.constexpr(S.format.scale_element))
    return scale, tl.minimum(_reciprocal(scale * _reciprocal(to_range)), FLOAT32_MAX)


@triton.jit
def _sum_in_order(terms: tl.tensor, total: tl.tensor) -> tl.tensor:
    if terms.shape[2] > 1:
        first, second = tiles.halves(terms)
        total = _sum_in_order(second, _sum_in_order(first, total))
    else:
        total += terms.reshape(total.shape)
    return total


@triton.jit
def _sum_by_halves(per_run: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Over the 16 rows of a square block: row i with i + 8, then with i + 4, i + 2 and i + 1."""
    BESIDE: tl.constexpr = 1 if S.values.across else S.runs
    DOWN: tl.constexpr = 16 // S.depth
    threads = per_run.reshape(S.threads // (DOWN * BESIDE), DOWN, BESIDE, S.depth)
    rows = threads.permute(0, 2, 1, 3).reshape(S.threads // DOWN, 2, 2, 2, 2)
    total = tl.sum(tl.sum(tl.sum(tl.sum(rows, 1), 1), 1), 1)
    return (
        total.reshape(threads.shape[0], 1, BESIDE, 1)
        .broadcast_to(threads.shape)
        .reshape(per_run.shape)
    )


@triton.jit
def _error(y: tl.tensor, candidate: tl.tuple, amax: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Of each block under one of 4over6's candidates. A thread holds a whole row of its block."""
    scale, encode = candidate
    product = (nearest(y * encode[:, :, None], S) * scale[:, :, None]) * amax[:, :, None]
    # For both ranges, this gives every fp32 the bits of a division, in a third of its instructions.
    per_range = tl.full((), 1 / (S.element.max * S.format.scale_max), tl.float64)
    deltas = (product.to(tl.float64) * per_range).to(tl.float32) - y
    terms = deltas * deltas if S.format.four_over_six == "mse" else tl.abs(deltas)
    total = _sum_in_order(terms, tl.zeros_like(scale))
    return _sum_by_halves(total, S) if S.block_rows > 1 else total


@triton.jit
def _to_range(amax: tl.tensor, S: tl.constexpr) -> tl.tensor:
    full_range = tl.full(amax.shape, S.element.max * S.format.scale_max, tl.float32)
    to_range = tl.minimum(tl.div_rn(full_range, amax), FLOAT32_MAX)
    return tl.where((amax > 0) & (to_range > 0), to_range, 1.0)


@triton.jit
def _two_level_scale(
    y: tl.tensor, block_amax: tl.tensor, amax: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    to_range = _to_range(amax, S)
    if S.format.four_over_six == "":
        scale, encode = _candidate(block_amax * (to_range * (1 / S.element.max)), to_range, S)
    else:
        largest = tl.full(block_amax.shape, S.element.max, tl.float32)
        ideal = tl.div_rn(block_amax, largest) * to_range
        six, four = _candidate(ideal, to_range, S), _candidate(ideal * 1.5, to_range, S)
        per_run = amax.broadcast_to(block_amax.shape)
        better = _error(y, four, per_run, S) < _error(y, six, per_run, S)
        scale, encode = tl.where(better, four[0], six[0]), tl.where(better, four[1], six[1])
    code = code_of(scale, tl.constexpr(S.format.scale_element))
    return code, encode, _under_tensor_scale(scale, amax, S)


@triton.jit
def _searched_error(
    y: tl.tensor, encode: tl.tensor, weights: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Each block's squared error under one candidate of the search, in units of that scale."""
    scaled = y * encode[:, :, None]
    deltas = nearest(scaled, S) - scaled
    terms = deltas * deltas
    if weights is not None:
        terms *= weights
    return _sum_in_order(terms, tl.zeros_like(encode))


@triton.jit
def search(
    y: tl.tensor, block_amax: tl.tensor, amax: tl.tensor, weights: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """The nearby scale of least error, as in reference/search.py. `weights` may be None."""
    if S.format.rule == "two_level":
        to_range = _to_range(amax, S)
        ideal = block_amax * (to_range * (1 / S.element.max))
        least = (block_amax > 0).to(tl.int32)
        usual = tl.maximum(code_of(round_to(ideal, E4M3), E4M3).to(tl.int32), least)
        code, best_error = usual, tl.zeros_like(block_amax)
        for n in range(12):
            candidate = tl.minimum(tl.maximum(usual + tl.where(n < 4, -n, n - 3), least), 126)
            size, factor = _candidate(value_of(candidate, E4M3), to_range, S)
            error = _searched_error(y, factor, weights, S) * (size * size)
            better = (error < best_error) | (n == 0)
            code, best_error = (
                tl.where(better, candidate, code),
                tl.where(better, error, best_error),
            )
        scale, encode = _candidate(value_of(code, E4M3), to_range, S)
        decode = _under_tensor_scale(scale, amax, S)
    else:
        code, encode, _ = _power_of_two_scale(block_amax, S)
        lower = tl.maximum(code - 1, 0)
        halved = _searched_error(y, _power_of_two(254 - lower), weights, S) * 0.25
        code = tl.where(halved < _searched_error(y, encode, weights, S), lower, code)
        encode, decode = _power_of_two(254 - code), _power_of_two(code)
    return code, encode, decode


@triton.jit
def choose(y: tl.tensor, block_amax: tl.tensor, amax: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The scale of each run of y, whose blocks have `block_amax`. `amax` is from `load_amax`."""
    if S.format.search:
        scale = search(y, block_amax, amax, None, S)
    elif S.format.rule == "two_level":
        scale = _two_level_scale(y, block_amax, amax, S)
    elif S.reads_amax:
        scale = _fp32_scale(amax.broadcast_to(block_amax.shape), S)
    elif S.fp32_scales:
        scale = _fp32_scale(block_amax, S)
    else:
        scale = _power_of_two_scale(block_amax, S)
    return scale


@triton.jit
def multiplier(code: tl.tensor, amax: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """From element to value, for any stored scale. For a stored matrix, `amax` is its table."""
    if S.fp32_scales:
        decode = code
    elif S.has_table:
        decode = memory.load_per_run((amax + code).permute(1, 0), tl.full((1, 1), 1, tl.int1))
    elif S.format.rule == "two_level":
        scale = value_of(code, tl.constexpr(S.format.scale_element))
        decode = _under_tensor_scale(scale, load_amax(amax, place, S), S)
    else:
        decode = tl.where(code == 255, float("nan"), _power_of_two(code))
    return decode
