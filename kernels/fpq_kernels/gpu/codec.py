# mypy: allow-untyped-decorators, disable-error-code="import-untyped"
"""The kernels behind `quantize`, `dequantize` and `fake_quantize`, with a program for each tile."""

import triton
import triton.language as tl

from fpq_kernels.gpu import casts, hadamard, memory, scales, tiles
from fpq_kernels.gpu.noise import uniform
from fpq_kernels.gpu.parameters import Buffers, Layout, Matrix, Noise

#: The bytes that one program of `clear` takes.
CLEARED_BYTES = tl.constexpr(2048)


@triton.jit
def clear(scratch: tl.tensor, count: tl.int64, S: tl.constexpr) -> None:
    """Sets `count` bytes to zero."""
    at = tl.program_id(0).to(tl.int64) * CLEARED_BYTES + tl.arange(0, CLEARED_BYTES)
    tl.store(scratch + at, 0, at < count)


@triton.jit
def _raise(amax: tl.tensor, to_bits: tl.tensor, mask: tl.tensor) -> None:
    """An integer maximum gives the same result in any order."""
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), to_bits, mask, sem="relaxed")


@triton.jit
def raise_amax(values: tl.tensor, place: tl.tuple, amax: tl.tensor, S: tl.constexpr) -> None:
    """Raises what the format's scales derive from, one value or one for each row, to a tile's."""
    per_run = hadamard.rotated_amax(tiles.finite(values) if S.careful else values, place, S)
    if S.format.needs_whole_rows:
        per_row = tl.max(tiles.as_matrix(casts.bits(per_run)[:, :, None], S), 1)
        row = place[0] + tl.arange(0, S.tile_rows)
        _raise(amax + row, per_row, row < place[2])
    else:
        _raise(amax, tiles.tile_amax(per_run), None)


@triton.jit
def find_amax(x: tl.tensor, amax: tl.tensor, matrix: Matrix, S: tl.constexpr) -> None:
    """Raises a cleared `amax` to that of x."""
    # Backwards, so that the pass after this one starts with what is still in the L2 cache.
    place = tiles.locate(tl.num_programs(0) - 1 - tl.program_id(0), matrix, S)
    raise_amax(memory.load_values(x, matrix, place, S), place, amax, S)


@triton.jit
def _encode(
    y: tl.tensor,
    run_amax: tl.tensor,
    amax: tl.tensor,
    noise: tl.tuple,
    place: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    """The codes of a tile that has been through any transform, and the scale of each run."""
    scale = scales.choose(y, tiles.over_block(run_amax, "max", S), amax, S)
    scaled = y * scale[1][:, :, None]
    if S.format.stochastic:
        codes = casts.encode_at_random(scaled, uniform(noise, place, S), S)
    else:
        codes = casts.encode(scaled, S)
    return codes, scale


@triton.jit
def decode(codes: tl.tensor, multiplier: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The values of a tile of codes, given the whole multiplier of each run."""
    values = casts.decode(codes, S) * multiplier[:, :, None]
    return hadamard.unrotate(values, place, S)


@triton.jit
def quantize_tile(
    values: tl.tensor,
    place: tl.tuple,
    data_place: tl.tuple,
    buffers: tl.tuple,
    layout: tl.tuple,
    noise: tl.tuple,
    alone: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Writes the codes and scales of a tile. Where the scales have padding, it gets zeros.

    With `alone`, the first tile holds all of x and sets the amax itself, which saves the launches
    before this one.
    """
    data, stored_scales, given, observed = buffers
    y = hadamard.rotate(values, place, S)
    run_amax = tiles.run_amax(y)
    if S.format.has_one_amax:
        if alone:
            amax = casts.from_bits(tiles.tile_amax(run_amax))
            tl.store(observed, amax, tl.program_id(0) == 0)
        else:
            amax = tl.load(given)
    else:
        amax = scales.load_amax(given, place, S)

    codes, scale = _encode(y, run_amax, amax, noise, place, S)
    memory.store_data(data, layout, data_place, codes, S)
    code = scale[0]
    if S.format.block_cols and (S.block_rows > 1 or S.fp32_scales):
        code = tl.where(tiles.runs_inside(place, S), code, 0)
    memory.store_scales(stored_scales, layout, place, code, S)

    if not S.format.has_tensor_scale:
        largest = tiles.tile_amax(run_amax)
        if alone:
            tl.store(observed, casts.from_bits(largest), tl.program_id(0) == 0)
        else:
            _raise(observed, largest, None)


@triton.jit
def quantize(
    x: tl.tensor,
    buffers: Buffers,
    noise: Noise,
    alone: tl.int32,
    matrix: Matrix,
    layout: Layout,
    S: tl.constexpr,
) -> None:
    """The tiles reach to the end of the scales' padding."""
    place = tiles.locate(tl.program_id(0), matrix, S)
    values = memory.load_values(x, matrix, place, S)
    quantize_tile(values, place, place, buffers, layout, noise, alone, S)


@triton.jit
def quantize_weighted(
    x: tl.tensor,
    weights: tl.tensor,
    buffers: Buffers,
    matrix: Matrix,
    layout: Layout,
    S: tl.constexpr,
) -> None:
    """Quantizes with searched scales, where each column's errors count by its weight."""
    place = tiles.locate(tl.program_id(0), matrix, S)
    y, factors = memory.load_values(x, matrix, place, S), memory.load_per_column(weights, place, S)
    amax = scales.load_amax(buffers.amax, place, S)
    code, encode, _ = scales.search(y, tiles.run_amax(y), amax, factors, S)
    memory.store_data(buffers.data, layout, place, casts.encode(y * encode[:, :, None], S), S)
    memory.store_scales(buffers.scales, layout, place, code, S)


@triton.jit
def compensate(
    x: tl.tensor, weights: tl.tensor, buffers: Buffers, rows: tl.int64, S: tl.constexpr
) -> None:
    """As `Backend.compensate`, whose `spread` is `weights`. Each thread takes a row."""
    E: tl.constexpr = S.element
    row = tl.program_id(0).to(tl.int64) * S.threads + tl.arange(0, S.threads)
    inside = row < rows
    stored = tl.load(buffers.scales + row, inside, other=0).to(tl.int32)
    scale = scales.multiplier(stored, buffers.amax, None, S)
    inverse = tl.minimum(tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale), scales.FLOAT32_MAX)
    inverse = tl.where(scale > 0, inverse, 0.0)
    for k in range(S.block_cols):
        value = tl.load(x + k * rows + row, inside, other=0)
        for j in range(k):
            error = tl.load(x + j * rows + row, inside, other=0)
            value -= tl.load(weights + j * S.block_cols + k) * error
        element = casts.round_to(value * inverse, E)
        code = casts.code_of(tl.abs(element), E) | tl.where(element < 0, 1 << E.bits - 1, 0)
        tl.store(x + k * rows + row, value - element * scale, inside)
        tl.store(buffers.data + k * rows + row, code.to(tl.uint8), inside)


@triton.jit
def load_quantized(
    buffers: tl.tuple, layout: tl.tuple, place: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """The codes of a tile, and each run's stored scale and whole multiplier."""
    codes = memory.load_data(buffers.data, layout, place, S)
    code = memory.load_scales(buffers.scales, layout, place, S)
    return codes, code, scales.multiplier(code, buffers.amax, place, S)


@triton.jit
def dequantize(
    x: tl.tensor, buffers: Buffers, matrix: Matrix, layout: Layout, S: tl.constexpr
) -> None:
    """Writes x."""
    place = tiles.locate(tl.program_id(0), matrix, S)
    codes, _, multiplier = load_quantized(buffers, layout, place, S)
    values = decode(codes, multiplier, place, S)
    memory.store_values(x, matrix, place, values, tl.constexpr(S.values), S)


@triton.jit
def fake_quantize(
    x: tl.tensor,
    out: tl.tensor,
    amax: tl.tensor,
    noise: Noise,
    matrix: Matrix,
    result: Matrix,
    S: tl.constexpr,
) -> None:
    """Writes the decoded values of x to `out`, whose access is the spec's `data`."""
    place = tiles.locate(tl.program_id(0), matrix, S)
    y = hadamard.rotate(memory.load_values(x, matrix, place, S), place, S)
    codes, scale = _encode(y, tiles.run_amax(y), scales.load_amax(amax, place, S), noise, place, S)
    values = decode(codes, scale[2], place, S)
    memory.store_values(out, result, place, values, tl.constexpr(S.data), S)
