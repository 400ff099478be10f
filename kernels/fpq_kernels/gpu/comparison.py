# mypy: allow-untyped-decorators, disable-error-code="import-untyped,call-arg"
"""Compares the values x of a tile with their decoded values q, run by run.

A careful spec is right for any input: it takes NaN and Inf as zero, and sums in fp64. Any other
does neither, and `needs_care` tells from its sums whether that mattered.

Sums halve their runs down to single elements and finish one before starting the next. `tl.sum` of
a product would cost two operations a term, and keep every product in a register.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fpq_kernels.gpu import casts, codec, hadamard, scales, tiles
from fpq_kernels.gpu.noise import uniform
from fpq_kernels.gpu.tiles import INF

#: One sum holds two counts: each element that underflows adds 1, and each that clips adds this.
CLIPPED = tl.constexpr(128.0)


class Runs(NamedTuple):
    """What is known of each run of a tile. The counts are exact in fp32."""

    xx: Any
    xq: Any
    qq: Any
    error: Any
    max_error: Any
    underflow: Any
    overflow: Any
    #: How many of x, and how many of q, were NaN or Inf.
    nonfinite: Any
    nonfinite_decoded: Any
    amax: Any
    #: The rest are of the run's block, or of the part of a whole row that is in the tile. Its amax
    #: is 1 if only its codes show that it held data.
    block_amax: Any
    #: Whether some q is not zero.
    live: Any
    code: Any
    scale: Any
    #: The block's amax in units of the element type.
    reach: Any


@triton.jit
def one_if(a: tl.tensor, RELATION: tl.constexpr, b: tl.tensor) -> tl.tensor:
    """1 or 0 in one instruction. With `tl.where`, ptxas gathers 64 predicates and spills them."""
    text: tl.constexpr = "set." + RELATION + ".f32.f32 $0, $1, $2;"
    operands = a, tl.full(a.shape, 0.0, tl.float32) + b
    return tl.inline_asm_elementwise(text, "=f,f,f", operands, tl.float32, True, 1)


@triton.jit
def _cleaned(x: tl.tensor) -> tl.tuple:
    """With zeros for NaN and Inf, and how many of those each run had."""
    return tiles.finite(x), tl.sum(one_if(tl.abs(x), "geu", INF), 2)


@triton.jit
def _widened(q: tl.tensor) -> tl.tensor:
    """As fp64. A q that overflowed fp32 was rounded up to 2^128, and is measured as that.

    Clearing three bits of its exponent turns Inf into 2^128. An fp64 clamp takes ten instructions.
    """
    text: tl.constexpr = (
        "{ .reg .pred p; .reg .b32 size, low, high; abs.f32 size, $1; "
        "setp.eq.f32 p, size, 0f7F800000; cvt.f64.f32 $0, $1; mov.b64 {low, high}, $0; "
        "@p and.b32 high, high, 0xC7FFFFFF; mov.b64 $0, {low, high}; }"
    )
    return tl.inline_asm_elementwise(text, "=d,f", [q], tl.float64, True, 1)


@triton.jit
def _add_up(terms: tl.tuple, sums: tl.tuple, S: tl.constexpr) -> tl.tuple:
    x, q, clipped = terms
    if x.shape[2] > 1:
        xs, qs, clips = tiles.halves(x), tiles.halves(q), tiles.halves(clipped)
        sums = _add_up((xs[0], qs[0], clips[0]), sums, S)
        sums = _add_up((xs[1], qs[1], clips[1]), sums, S)
    else:
        xx, xq, qq, error, max_error, counts = sums
        value, decoded = x.reshape(xx.shape), q.reshape(xx.shape)
        counts = tl.fma(one_if(decoded, "eq", 0.0), one_if(value, "ne", 0.0), counts)
        if S.can_clip:
            # In a sum of its own, ptxas would put this off and hold every element until then.
            counts = tl.fma(clipped.reshape(xx.shape), CLIPPED, counts)
        if S.careful:
            value = value.to(tl.float64)
            decoded = decoded.to(tl.float64) if S.is_stored else _widened(decoded)
        miss = decoded - value
        if S.careful:
            xq, qq = tl.fma(value, decoded, xq), tl.fma(decoded, decoded, qq)
        else:  # The sum of x * miss gives both of those, as long as q is near x or zero.
            xq = tl.fma(value, miss, xq)
        xx, error = tl.fma(value, value, xx), tl.fma(miss, miss, error)
        sums = xx, xq, qq, error, tl.maximum(max_error, tl.abs(miss.to(tl.float32))), counts
    return sums


@triton.jit
def _sums(
    x: tl.tensor, q: tl.tensor, clipped: tl.tensor, scale: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """The first seven fields of `Runs`. Nothing counts as clipped under a scale of zero."""
    none = tl.zeros(x.shape[:2], tl.float32)
    zero = none.to(tl.float64) if S.careful else none
    sums = _add_up((x, q, clipped), (zero, zero, zero, zero, none, none), S)
    xx, xq, qq, error, max_error, counts = sums
    overflow = none
    if S.can_clip:
        # Adding 2^23 rounds to a whole number, and a run's underflows are less than half of one.
        overflow = tl.fma(counts, 1 / CLIPPED, 2.0**23) - 2.0**23
        counts, overflow = tl.fma(overflow, -CLIPPED, counts), tl.where(scale > 0, overflow, 0.0)
    if not S.careful:
        xq, qq = xx + xq, (xx + xq) + (xq + error)
    return xx, xq, qq, error, max_error, counts, overflow


@triton.jit
def _any_in_block(q: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tiles.over_block(tl.max(tl.abs(q), 2), "max", S) > 0


@triton.jit
def _simulated(
    x: tl.tensor,
    nonfinite: tl.tensor,
    amax: tl.tensor,
    noise: tl.tuple,
    place: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    y = hadamard.rotate(x, place, S)
    largest = tiles.over_block(tl.max(tl.abs(y), 2), "max", S)
    code, encode, decode = scales.choose(y, largest, amax, S)
    scaled = y * encode[:, :, None]
    if S.format.stochastic:
        elements = casts.round_at_random(scaled, uniform(noise, place, S), S)
    else:
        elements = casts.nearest(scaled, S)
    q = hadamard.unrotate(elements * decode[:, :, None], place, S)

    clipped = one_if(tl.abs(scaled), "gt", S.element.overflow_threshold)
    run_amax = tl.max(tl.abs(x), 2)
    block_amax = tiles.over_block(run_amax, "max", S) if S.format.rht else largest
    if S.format.rht or S.format.stochastic:
        live = _any_in_block(q, S)
    else:
        live = casts.round_to(block_amax * encode, tl.constexpr(S.element)) * decode > 0
    counts = nonfinite, tl.zeros_like(nonfinite)
    reach = tl.where(decode > 0, largest * encode, 0.0)
    sums = _sums(x, q, clipped, decode, S)
    return Runs(*sums, *counts, run_amax, block_amax, live, code, decode, reach)


@triton.jit
def _stored(
    x: tl.tensor,
    nonfinite: tl.tensor,
    buffers: tl.tuple,
    layout: tl.tuple,
    alone: tl.tensor,
    place: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    """With `alone`, x is only the decoding of the codes, and no original."""
    codes, code, multiplier = codec.load_quantized(buffers, layout, place, S)
    inside = tiles.inside(place, S)
    # Spare codes and scales that are not finite must not give values to what lies past the edge.
    q, nonfinite_decoded = _cleaned(
        tl.where(inside, codec.decode(codes, multiplier, place, S), 0.0)
    )
    scale = tl.abs(multiplier)
    limit = (scale * S.element.overflow_threshold)[:, :, None]
    clipped = one_if(tl.abs(hadamard.rotate(x, place, S)), "gt", limit)
    run_amax = tl.max(tl.abs(x), 2)
    coded = tl.max(tl.where(inside, one_if(casts.decode(codes, S), "neu", 0.0), 0.0), 2)
    held = tl.where((alone != 0) & (scale == 0), coded, run_amax)
    blocks = tiles.over_block(held, "max", S), _any_in_block(q, S), code, scale, scale
    return Runs(*_sums(x, q, clipped, scale, S), nonfinite, nonfinite_decoded, run_amax, *blocks)


@triton.jit
def tensor_amax(buffers: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The one amax that every scale derives from, or zero if there is none."""
    has_one: tl.constexpr = S.reads_amax and S.format.has_one_amax
    return tl.load(buffers.amax) if has_one else tl.full((), 0, tl.float32)


@triton.jit
def compare(
    x: tl.tensor, buffers: tl.tuple, how: tl.tuple, place: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """The `Runs` of a tile.

    `how` is the `tensor_amax` and the noise, and then a stored matrix's layout and `alone`.
    """
    amax, noise, layout, alone = how
    if S.careful:
        x, nonfinite = _cleaned(x)
    else:
        nonfinite = tl.zeros(x.shape[:2], tl.float32)
    if S.is_stored:
        runs = _stored(x, nonfinite, buffers, layout, alone, place, S)
    else:
        if S.format.needs_whole_rows:
            amax = scales.load_amax(buffers.amax, place, S)
        runs = _simulated(x, nonfinite, amax, noise, place, S)
    return runs


@triton.jit
def needs_care(runs: tl.tuple, ratio: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Whether sums that were taken in fp32 may be wrong anywhere in the tile.

    NaN, Inf and overflow leave a sum that is not small. The squares of a faint block are too near
    the end of fp32's range. Other products that underflow lose at most 2^-149 each, which is
    nothing beside a thread's error of 2^-100, and move a ratio of error to signal by at most
    2^-45, which is nothing beside 2^-20. Deriving xq and qq cancels digits only where a block
    clips far below its amax.
    """
    error = tl.sum(runs.error, 1)
    # Every sum takes part, so that ptxas finishes them all before the barrier and not after it.
    everything = tl.sum(runs.xx, 1) + tl.sum(runs.qq, 1) + tl.sum(runs.underflow, 1) + error
    doubtful = ~(everything < 2.0**120)
    lossy = tl.max(runs.max_error, 1) > 0
    doubtful |= lossy & ((error < 2.0**-100) | (ratio < 2.0**-20))
    # As unsigned bits less one, zero is the largest of all.
    least = tl.min(casts.bits(runs.block_amax).to(tl.uint32) - 1, 1)
    doubtful |= least < (127 - 50) << 23
    if S.format.has_tensor_scale:
        doubtful |= tl.max(runs.reach, 1) > 2 * S.element.max
    return tl.max(doubtful.to(tl.int32), 0) != 0
