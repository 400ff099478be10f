"""Chooses the spec, the grid and the arguments for a shape and its strides. Needs no GPU."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fpq_kernels.formats import Format
from fpq_kernels.geometry import Geometry, Pair, ceil_div, swap_if
from fpq_kernels.gpu import codec, squares, tally, tiling, values
from fpq_kernels.gpu.launch import Job
from fpq_kernels.gpu.parameters import Grouping, Layout, Matrix, Partials
from fpq_kernels.gpu.spec import SQUARE, TILE_COLS, VECTOR_BYTES, Access, Spec
from fpq_kernels.gpu.tiling import Memory, Stored
from fpq_kernels.groups import GroupedGeometry

#: A kernel that sums has at most this many programs, each with several tiles of a large matrix.
SUMMING_PROGRAMS = 4096
#: The careful launch of `measure` mostly has nothing to do, and fewer programs end sooner.
CAREFUL_PROGRAMS = 256

_NO_LAYOUT = Layout(*[0] * len(Layout._fields))
_NO_GROUPING = Grouping(0, 0, 0, 0)


def clear(count: int, arch: int) -> Job:
    return Job(codec.clear, Spec(arch), ceil_div(count, codec.CLEARED_BYTES.value), (count,))


def find_amax(geometry: Geometry, memory: Memory, arch: int, finite_only: bool = False) -> Job:
    fmt = geometry.format
    if fmt.rht or fmt.needs_whole_rows:
        spec = tiling.spec_of(geometry, memory, arch)
        matrix = tiling.matrix_of(spec, geometry, memory)
    else:
        spec, matrix = tiling.in_any_order(geometry.matrix, memory, arch)
    spec = replace(spec, careful=finite_only)
    return Job(codec.find_amax, spec, tiling.count_tiles(spec, matrix), (matrix,))


def quantize(
    geometry: Geometry, memory: Memory, arch: int, amax_given: bool = False
) -> tuple[Job, bool]:
    """Also tells whether the launch finds the amax by itself, since one tile holds the matrix."""
    geometry, memory = tiling.refolded(geometry, memory)
    spec, layout = (
        tiling.with_data(tiling.spec_of(geometry, memory, arch), geometry, memory),
        tiling.layout_of(geometry),
    )
    rows, cols = geometry.oriented
    one_tile = rows <= spec.tile_rows and cols <= TILE_COLS
    alone = one_tile and not amax_given and not geometry.format.needs_whole_rows
    reach = max(rows, layout.scale_rows), max(cols, layout.scale_blocks * spec.block_cols)
    matrix = tiling.matrix_of(spec, geometry, memory, reach)
    programs = math.prod(tiling.tile_grid(spec, reach))
    return Job(codec.quantize, spec, programs, (int(alone), matrix, layout)), alone


def quantize_weighted(geometry: Geometry, memory: Memory, arch: int) -> Job:
    """The scale search with a weight for each column, for compact scales and a known amax."""
    spec = tiling.with_data(tiling.spec_of(geometry, memory, arch), geometry, memory)
    matrix = tiling.matrix_of(spec, geometry, memory)
    arguments = matrix, tiling.layout_of(geometry)
    return Job(codec.quantize_weighted, spec, tiling.count_tiles(spec, matrix), arguments)


def compensate(geometry: Geometry, arch: int) -> Job:
    spec, rows = Spec(arch, format=geometry.format), geometry.matrix[0]
    return Job(codec.compensate, spec, ceil_div(rows, spec.threads), (rows,))


def dequantize(geometry: Geometry, memory: Memory, arch: int, stored: Stored | None = None) -> Job:
    if stored is None:
        geometry, memory = tiling.refolded(geometry, memory)
    spec = replace(tiling.spec_of(geometry, memory, arch), run=16, depth=4)
    if spec.values == Access(False, VECTOR_BYTES // memory.dtype.itemsize) and not spec.format.rht:
        # One vector to a run, so that each store of a warp fills whole sectors.
        spec = replace(spec, run=spec.values.width)
    if stored is None:
        shape, strides = tiling.data_shape(geometry), tiling.data_strides(geometry)
        data = tiling.loading(spec, shape, strides, 1, memory.aligned)
        spec, layout = replace(spec, data=data), tiling.layout_of(geometry)
    else:
        spec, layout = tiling.with_stored(spec, geometry, stored)
    strides = swap_if(geometry.columnwise, memory.strides)
    stores = tiling.storing(spec, geometry.oriented, strides, memory.dtype.itemsize, memory.aligned)
    spec = replace(spec, values=stores)
    matrix = tiling.matrix_of(spec, geometry, memory)
    return Job(codec.dequantize, spec, tiling.count_tiles(spec, matrix), (matrix, layout))


def fake_quantize(geometry: Geometry, memory: Memory, arch: int) -> Job:
    geometry, memory = tiling.refolded(geometry, memory)
    spec = tiling.spec_of(geometry, memory, arch)
    strides = swap_if(geometry.columnwise, (geometry.matrix[1], 1))
    out = tiling.storing(spec, geometry.oriented, strides, memory.dtype.itemsize, memory.aligned)
    matrix = tiling.matrix_of(spec, geometry, memory)
    arguments = matrix, Matrix(*geometry.oriented, *strides, 0)
    return Job(
        codec.fake_quantize, replace(spec, data=out), tiling.count_tiles(spec, matrix), arguments
    )


def quantize_squares(
    copies: Sequence[Geometry | GroupedGeometry],
    memory: Memory,
    arch: int,
    amax_of: Sequence[bool] | None = None,
) -> Job:
    """For one or two copies of a matrix. With `amax_of`, it only finds the amax of those copies."""
    wholes = [copy.whole if isinstance(copy, GroupedGeometry) else copy for copy in copies]
    threads = max(tiling.spec_of(whole, memory, arch).threads for whole in wholes)
    rows, cols = wholes[0].matrix
    specs: list[Spec | None] = []
    arguments: list[tuple[int, ...]] = []
    for n, (copy, whole) in enumerate(zip(copies, wholes, strict=True)):
        grouped = isinstance(copy, GroupedGeometry)
        spec = replace(tiling.spec_of(whole, memory, arch, grouped), threads=threads)
        spec = replace(tiling.with_data(spec, whole, memory), columnwise=whole.columnwise)
        specs.append(spec if amax_of is None or amax_of[n] else None)
        if isinstance(copy, GroupedGeometry):
            layout, grouping = tiling.layout_of(whole, copy.stored_scales), tiling.grouping_of(copy)
        else:
            layout, grouping = tiling.layout_of(whole), _NO_GROUPING
            # The squares reach to the end of the scales' padding, where they write zeros.
            reach = layout.scale_blocks * spec.block_cols
            rows, cols = (max(rows, reach), cols) if whole.columnwise else (rows, max(cols, reach))
        arguments += tiling.matrix_of(spec, whole, memory), layout, grouping
    bands = ceil_div(rows, SQUARE)
    if isinstance(copies[0], GroupedGeometry):
        bands = band_count(copies[0])
    in_band = ceil_div(cols, SQUARE)
    constants = amax_of is not None, *(*specs, None)[:2]
    both = (*arguments, *arguments)[:6]
    first = next(spec for spec in specs if spec)
    return Job(squares.quantize_squares, first, bands * in_band, (in_band, *both), constants)


def band_count(grouped: GroupedGeometry) -> int:
    """Enough for any offsets: each group, and the rows after the last, may end within a band."""
    return grouped.whole.matrix[0] // SQUARE + grouped.count + 1


def dequantize_squares(grouped: GroupedGeometry, memory: Memory, arch: int) -> Job:
    whole = grouped.whole
    spec = tiling.spec_of(whole, memory, arch, grouped=True)
    spec = replace(spec, run=16, depth=4, columnwise=whole.columnwise)
    codes, values = (
        tiling.cut_anywhere(s, whole) for s in (tiling.data_shape(whole), whole.oriented)
    )
    spec = replace(
        spec, data=tiling.loading(spec, codes, tiling.data_strides(whole), 1, memory.aligned)
    )
    strides = swap_if(whole.columnwise, memory.strides)
    stores = tiling.storing(spec, values, strides, memory.dtype.itemsize, memory.aligned)
    spec, in_band = replace(spec, values=stores), ceil_div(whole.matrix[1], SQUARE)
    layout, grouping = tiling.layout_of(whole, grouped.stored_scales), tiling.grouping_of(grouped)
    arguments = in_band, tiling.matrix_of(spec, whole, memory), layout, grouping
    return Job(squares.dequantize_squares, spec, band_count(grouped) * in_band, arguments)


def list_bands(copies: Sequence[GroupedGeometry], arch: int, spoiled: int | None = None) -> Job:
    """Bad offsets spoil each copy's amax, or else this many fp32 values at its address."""
    first, second, spec = copies[0], copies[-1], Spec(arch)
    arguments = (
        first.amax_shape[0] if spoiled is None else spoiled,
        second.amax_shape[0] if spoiled is None else 0,
        first.count,
        band_count(first),
        first.whole.matrix[0],
        int(any(copy.pairs_rows for copy in copies)),
        tiling.grouping_of(first),
        tiling.grouping_of(second),
    )
    return Job(squares.list_bands, spec, ceil_div(band_count(first), spec.threads), arguments)


class Summing(NamedTuple):
    """The launches that fill an array of partial sums, in order."""

    jobs: list[Job]
    #: How many columns they fill.
    capacity: int
    tile_count: int


def describe(shape: Pair, memory: Memory, arch: int) -> Summing:
    spec, matrix = tiling.in_any_order(shape, memory, arch)
    tile_count = tiling.count_tiles(spec, matrix)
    programs = _evenly(tile_count, SUMMING_PROGRAMS)
    job = Job(values.describe, spec, programs, (Partials(programs, 0), tile_count, matrix))
    return Summing([job], programs, tile_count)


def measure(geometry: Geometry, memory: Memory, arch: int, stored: Stored | None = None) -> Summing:
    """The fp32 launch, the careful one, and for blocks that are whole rows `close_rows`."""
    if stored is None:
        geometry, memory = tiling.refolded(geometry, memory)
    spec, matrix, layout = _comparing(geometry, memory, arch, stored)
    tile_count = tiling.count_tiles(spec, matrix)
    launches = [(spec, _evenly(tile_count, SUMMING_PROGRAMS))]
    if stored is None:
        fast, _, _ = _comparing(geometry, memory, arch, None, careful=False)
        launches = [(fast, launches[0][1]), (spec, min(tile_count, CAREFUL_PROGRAMS))]
    closing = ceil_div(matrix.rows, spec.threads) if spec.spans_tiles else 0
    capacity = sum(programs for _, programs in launches) + closing
    jobs, first = [], 0
    for own, programs in launches:
        arguments = Partials(capacity, first), tile_count, matrix, layout
        jobs.append(Job(tally.measure, _with_registers(own), programs, arguments))
        first += programs
    if closing:
        sizes = Partials(capacity, first), matrix.rows, ceil_div(matrix.cols, TILE_COLS)
        plain = replace(spec, dtype="float32", values=Access(), data=Access())
        jobs.append(Job(tally.close_rows, plain, closing, sizes))
    return Summing(jobs, capacity, tile_count)


def list_blocks(
    geometry: Geometry, memory: Memory, arch: int, errors_only: bool, stored: Stored | None = None
) -> Job:
    spec, matrix, layout = _comparing(geometry, memory, arch, stored)
    return Job(
        tally.list_blocks,
        spec,
        tiling.count_tiles(spec, matrix),
        (int(errors_only), matrix, layout),
    )


def finish(fields: int, added: int, capacity: int, arch: int) -> Job:
    return Job(tally.finish, Spec(arch), fields, (capacity, added))


def _comparing(
    geometry: Geometry, memory: Memory, arch: int, stored: Stored | None, careful: bool = True
) -> tuple[Spec, Matrix, Layout]:
    spread = careful or _is_heavy(geometry.format)
    spec = tiling.spec_of(geometry, memory, arch, spread=spread, finds_scales=stored is None)
    spec, layout = replace(spec, careful=careful), _NO_LAYOUT
    if stored is not None:
        spec, layout = tiling.with_stored(spec, geometry, stored)
    return spec, tiling.matrix_of(spec, geometry, memory), layout


def _with_registers(spec: Spec) -> Spec:
    """For `measure`, in which ptxas would spill a few words to fit one more program on a chip."""
    fmt = spec.format
    if spec.threads > 256 or spec.is_stored:
        return spec
    if not spec.careful and (spec.arch != 90 or _is_heavy(fmt)):
        return replace(spec, registers=255) if fmt.stochastic and spec.arch >= 100 else spec
    if spec.careful or spec.threads == 256 or fmt.needs_whole_rows:
        return replace(spec, registers=255)
    is_mx = fmt.scale_dtype == "float8_e8m0fnu" and fmt.block_rows == 1
    return replace(spec, registers=96 if is_mx else 168)


def _is_heavy(fmt: Format) -> bool:
    """Whether a thread holds more than one value for each element while it measures."""
    return fmt.rht or fmt.stochastic or fmt.search or bool(fmt.four_over_six)


def _evenly(tile_count: int, most: int) -> int:
    """As few programs as take the tiles in no more rounds than `most` programs would."""
    return ceil_div(tile_count, ceil_div(tile_count, most))
