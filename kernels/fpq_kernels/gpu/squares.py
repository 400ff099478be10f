# mypy: allow-untyped-decorators, disable-error-code="import-untyped,assignment"
# In Triton, a list comprehension makes a tuple.
"""The kernels behind `quantize_both` and `groups=`, with a program for each square of x.

A program goes over its square once for each quantized copy, and finds it in the cache the second
time. A *band* is a row of squares. With groups, each group starts a band of its own, and a table
tells a program which group its band is part of.
"""

import triton
import triton.language as tl

from fpq_kernels.gpu import codec, memory, scales, spec
from fpq_kernels.gpu.parameters import Buffers, Grouping, Layout, Matrix, Noise

SQUARE = tl.constexpr(spec.SQUARE)
#: A band's entry in the table is its group, the group's first row, its rows, the band's first row
#: within it, and then for each copy where the group's scales start and their extent.
BAND_FIELDS = tl.constexpr(8)
#: The rows after the last group are given zero codes, as one more group with no scales.
TAIL = tl.constexpr(-1)


@triton.jit
def _extent(rows: tl.tensor, grouping: tl.tuple) -> tl.tensor:
    """As `GroupedGeometry.extent`."""
    unit, multiple = grouping.rows_per_scale.to(tl.uint32), grouping.extent_multiple.to(tl.uint32)
    scales = (rows.to(tl.uint32) + unit - 1) // tl.maximum(unit, 1)
    return tl.where(unit == 0, 1, (scales + multiple - 1) // multiple * multiple).to(tl.int64)


@triton.jit
def _fill_with_nan(amax: tl.tensor, count: tl.tensor, S: tl.constexpr) -> None:
    for first in range(0, count, S.threads):
        at = first + tl.arange(0, S.threads)
        tl.store(amax + at, float("nan"), at < count)


@triton.jit
def list_bands(
    ends: tl.tensor,
    bands: tl.tensor,
    amax: tl.tensor,
    other_amax: tl.tensor,
    amax_count: tl.int64,
    other_count: tl.int64,
    group_count: tl.int32,
    band_count: tl.int32,
    rows: tl.int64,
    even_starts: tl.int32,
    first: Grouping,
    second: Grouping,
    S: tl.constexpr,
) -> None:
    """Writes the table, with a thread for each band. An empty group has one too, for its scale.

    If the offsets are not in order, or with `even_starts` are odd, no band has any rows, and each
    amax becomes NaN: the host, which does not read the offsets, cannot raise an error.
    """
    band = (tl.program_id(0) * S.threads + tl.arange(0, S.threads)).to(tl.int64)
    none, zero = tl.zeros_like(band), tl.zeros((), tl.int64)
    entry = none + TAIL, none, none, none, none, none, none, none
    start, bands_before, first_at, second_at = zero, zero, zero, zero
    sound = zero == 0
    for group in range(group_count + 1):
        real = group < group_count
        end = tl.where(real, tl.load(ends + group, real, other=0).to(tl.int64), rows)
        size = end - start
        sound &= (size >= 0) & ~(real & (size > 0) & (start & even_starts != 0))
        first_extent = tl.where(real, _extent(size, first), 0)
        second_extent = tl.where(real, _extent(size, second), 0)
        number, top = tl.where(real, group, TAIL).to(tl.int64), (band - bands_before) * SQUARE
        own = number, start, size, top, first_at, first_extent, second_at, second_extent
        entry = [tl.where(top >= 0, own[n], entry[n]) for n in (0, 1, 2, 3, 4, 5, 6, 7)]
        bands_before += tl.maximum((size + SQUARE - 1) >> 7, 1)
        start, first_at, second_at = end, first_at + first_extent, second_at + second_extent
    for n in tl.static_range(BAND_FIELDS):
        field = tl.where(sound, entry[n], TAIL if n == 0 else 0)
        tl.store(bands + band * BAND_FIELDS + n, field, band < band_count)
    if ~sound & (tl.program_id(0) == 0):
        _fill_with_nan(amax, amax_count, S)
        _fill_with_nan(other_amax, other_count, S)


@triton.jit
def _within_group(
    side: tl.tuple, entry: tl.tensor, COPY: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """A copy's buffers and layout, as a call for the band's group alone would have them."""
    buffers, matrix, layout, grouping = side
    data, stored_scales, amax, observed = buffers
    group, start = tl.maximum(tl.load(entry), 0), tl.load(entry + 1)
    first, extent = tl.load(entry + 4 + 2 * COPY), tl.load(entry + 5 + 2 * COPY)
    rows, blocks, per_128_rows = layout.scale_rows, layout.scale_blocks, layout.per_128_rows
    if S.columnwise:
        blocks = extent
        per_128_rows = tl.where(grouping.swizzled != 0, 128 * extent, per_128_rows)
    else:
        rows = extent
    if S.format.needs_whole_rows:
        amax += group * matrix.rows if S.columnwise else start
    else:
        amax += group
    strides = layout.per_32_rows, layout.per_row, layout.per_4_blocks, layout.per_block
    return (
        (data, stored_scales + first * grouping.per_extent, amax, observed + group),
        Layout(layout[0], layout[1], rows, blocks, per_128_rows, *strides),
    )


@triton.jit
def _square(
    side: tl.tuple, bands: tl.tensor, in_band: tl.tensor, COPY: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """A copy's buffers and layout for this program's square, and where that square lies."""
    matrix = side[1]
    band = tl.program_id(0).to(tl.uint32) // in_band.to(tl.uint32)
    left = (tl.program_id(0).to(tl.uint32) - band * in_band.to(tl.uint32)).to(tl.int64) * SQUARE
    if S.grouped:
        entry = bands + band.to(tl.int64) * BAND_FIELDS
        buffers, layout = _within_group(side, entry, COPY, S)
        start, size, top = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        held = tl.where(tl.load(entry) == TAIL, 0, size)
    else:
        buffers, layout, start, top = side[0], side[2], 0, band.to(tl.int64) * SQUARE
        size = matrix.cols if S.columnwise else matrix.rows
        held = size
    return buffers, layout, (left, top, start, size, held)


@triton.jit
def _place(
    matrix: tl.tuple,
    square: tl.tuple,
    step: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """The place of a square's tile, where its group runs from row `start` of x to row `end`."""
    if S.columnwise:
        place = square[0] + step, start + square[1], matrix.rows, end
    else:
        place = start + square[1] + step, square[0], end, matrix.cols
    return place


@triton.jit
def _over_square(
    x: tl.tensor,
    side: tl.tuple,
    bands: tl.tensor,
    noise: tl.tuple,
    in_band: tl.tensor,
    COPY: tl.constexpr,
    AMAX_ONLY: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Quantizes the tiles of this program's square for one copy, or only raises its amax."""
    matrix = side[1]
    buffers, layout, square = _square(side, bands, in_band, COPY, S)
    _, _, start, size, held = square
    # Only the tail can start within a byte, which the last group has already written.
    paired = (start + 1) & -2 if S.columnwise and S.element.codes_per_byte == 2 else start
    for step in range(0, SQUARE, S.tile_rows):
        place = _place(matrix, square, step, 0, held, S)
        x_place = _place(matrix, square, step, start, start + held, S)
        data_place = _place(matrix, square, step, paired, start + size, S)
        values = memory.load_values(x, matrix, x_place, S)
        if AMAX_ONLY:
            codec.raise_amax(values, place, buffers[2], S)
        else:
            codec.quantize_tile(values, place, data_place, buffers, layout, noise, False, S)


@triton.jit
def quantize_squares(
    x: tl.tensor,
    buffers: Buffers,
    other_buffers: Buffers,
    bands: tl.tensor,
    noise: Noise,
    in_band: tl.int32,
    matrix: Matrix,
    layout: Layout,
    grouping: Grouping,
    other_matrix: Matrix,
    other_layout: Layout,
    other_grouping: Grouping,
    AMAX_ONLY: tl.constexpr,
    S: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """Writes two copies of x, or with `AMAX_ONLY` finds their amax. Either spec may be None."""
    if S is not None:
        _over_square(x, (buffers, matrix, layout, grouping), bands, noise, in_band, 0, AMAX_ONLY, S)
    if OTHER is not None:
        side = other_buffers, other_matrix, other_layout, other_grouping
        _over_square(x, side, bands, noise, in_band, 1, AMAX_ONLY, OTHER)


@triton.jit
def dequantize_squares(
    x: tl.tensor,
    buffers: Buffers,
    bands: tl.tensor,
    in_band: tl.int32,
    matrix: Matrix,
    layout: Layout,
    grouping: Grouping,
    S: tl.constexpr,
) -> None:
    """Writes x from its groups' codes and scales, with zeros after the last group."""
    own, own_layout, square = _square((buffers, matrix, layout, grouping), bands, in_band, 0, S)
    _, _, start, size, held = square
    for step in range(0, SQUARE, S.tile_rows):
        place = _place(matrix, square, step, 0, held, S)
        data_place = _place(matrix, square, step, start, start + held, S)
        codes = memory.load_data(own[0], own_layout, data_place, S)
        code = memory.load_scales(own[1], own_layout, place, S)
        values = codec.decode(codes, scales.multiplier(code, own[2], place, S), place, S)
        x_place = _place(matrix, square, step, start, start + size, S)
        values = tl.where(held > 0, values, 0.0)
        memory.store_values(x, matrix, x_place, values, tl.constexpr(S.values), S)
