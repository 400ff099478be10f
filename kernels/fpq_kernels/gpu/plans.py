"""Chooses the spec, the grid and the arguments for a shape and its strides. Needs no GPU."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fpq_kernels.elements import dtype_name
from fpq_kernels.formats import WHOLE, Format
from fpq_kernels.geometry import Geometry, Pair, ceil_div, swap_if
from fpq_kernels.gpu import codec, squares, tally, values
from fpq_kernels.gpu.launch import Job
from fpq_kernels.gpu.parameters import Grouping, Layout, Matrix, Partials
from fpq_kernels.gpu.spec import SQUARE, TILE_COLS, VECTOR_BYTES, Access, Spec
from fpq_kernels.groups import GroupedGeometry

#: A kernel that sums has at most this many programs, each with several tiles of a large matrix.
SUMMING_PROGRAMS = 4096
#: The careful launch of `measure` mostly has nothing to do, and fewer programs end sooner.
CAREFUL_PROGRAMS = 256

_NO_LAYOUT = Layout(*[0] * len(Layout._fields))
_NO_GROUPING = Grouping(0, 0, 0, 0)


class Memory(NamedTuple):
    """How the values of a matrix lie in memory, before it is oriented."""

    dtype: torch.dtype
    strides: Pair
    #: Whether the values, and any codes, start at a multiple of `VECTOR_BYTES`.
    aligned: bool = True


class Stored(NamedTuple):
    """How an oriented matrix that is already quantized lies in memory."""

    code_strides: Pair
    scale_strides: Pair
    #: As in a `StoredMatrix`.
    scale_rows: int
    has_table: bool
    aligned: bool


def clear(count: int, arch: int) -> Job:
    return Job(codec.clear, Spec(arch), ceil_div(count, codec.CLEARED_BYTES.value), (count,))


def find_amax(geometry: Geometry, memory: Memory, arch: int, finite_only: bool = False) -> Job:
    fmt = geometry.format
    if fmt.rht or fmt.needs_whole_rows:
        spec = _spec(geometry, memory, arch)
        matrix = _matrix(spec, geometry, memory)
    else:
        spec, matrix = _in_any_order(geometry.matrix, memory, arch)
    spec = replace(spec, careful=finite_only)
    return Job(codec.find_amax, spec, _tile_count(spec, matrix), (matrix,))


def quantize(
    geometry: Geometry, memory: Memory, arch: int, amax_given: bool = False
) -> tuple[Job, bool]:
    """Also tells whether the launch finds the amax by itself, since one tile holds the matrix."""
    geometry, memory = _refolded(geometry, memory)
    spec, layout = _with_data(_spec(geometry, memory, arch), geometry, memory), _layout(geometry)
    rows, cols = geometry.oriented
    one_tile = rows <= spec.tile_rows and cols <= TILE_COLS
    alone = one_tile and not amax_given and not geometry.format.needs_whole_rows
    reach = max(rows, layout.scale_rows), max(cols, layout.scale_blocks * spec.block_cols)
    matrix = _matrix(spec, geometry, memory, reach)
    programs = math.prod(_tile_grid(spec, reach))
    return Job(codec.quantize, spec, programs, (int(alone), matrix, layout)), alone


def dequantize(geometry: Geometry, memory: Memory, arch: int, stored: Stored | None = None) -> Job:
    if stored is None:
        geometry, memory = _refolded(geometry, memory)
    spec = replace(_spec(geometry, memory, arch), run=16, depth=4)
    if spec.values == Access(False, VECTOR_BYTES // memory.dtype.itemsize) and not spec.format.rht:
        # One vector to a run, so that each store of a warp fills whole sectors.
        spec = replace(spec, run=spec.values.width)
    if stored is None:
        shape, strides = _data_shape(geometry), _data_strides(geometry)
        data = _loading(spec, shape, strides, 1, memory.aligned)
        spec, layout = replace(spec, data=data), _layout(geometry)
    else:
        spec, layout = _with_stored(spec, geometry, stored)
    strides = swap_if(geometry.columnwise, memory.strides)
    stores = _storing(spec, geometry.oriented, strides, memory.dtype.itemsize, memory.aligned)
    spec = replace(spec, values=stores)
    matrix = _matrix(spec, geometry, memory)
    return Job(codec.dequantize, spec, _tile_count(spec, matrix), (matrix, layout))


def fake_quantize(geometry: Geometry, memory: Memory, arch: int) -> Job:
    geometry, memory = _refolded(geometry, memory)
    spec = _spec(geometry, memory, arch)
    strides = swap_if(geometry.columnwise, (geometry.matrix[1], 1))
    out = _storing(spec, geometry.oriented, strides, memory.dtype.itemsize, memory.aligned)
    matrix = _matrix(spec, geometry, memory)
    arguments = matrix, Matrix(*geometry.oriented, *strides, 0)
    return Job(codec.fake_quantize, replace(spec, data=out), _tile_count(spec, matrix), arguments)


def quantize_squares(
    copies: Sequence[Geometry | GroupedGeometry],
    memory: Memory,
    arch: int,
    amax_of: Sequence[bool] | None = None,
) -> Job:
    """For one or two copies of a matrix. With `amax_of`, it only finds the amax of those copies."""
    wholes = [copy.whole if isinstance(copy, GroupedGeometry) else copy for copy in copies]
    threads = max(_spec(whole, memory, arch).threads for whole in wholes)
    rows, cols = wholes[0].matrix
    specs: list[Spec | None] = []
    arguments: list[tuple[int, ...]] = []
    for n, (copy, whole) in enumerate(zip(copies, wholes, strict=True)):
        grouped = isinstance(copy, GroupedGeometry)
        spec = replace(_spec(whole, memory, arch, grouped), threads=threads)
        spec = replace(_with_data(spec, whole, memory), columnwise=whole.columnwise)
        specs.append(spec if amax_of is None or amax_of[n] else None)
        if isinstance(copy, GroupedGeometry):
            layout, grouping = _layout(whole, copy.stored_scales), _grouping(copy)
        else:
            layout, grouping = _layout(whole), _NO_GROUPING
            # The squares reach to the end of the scales' padding, where they write zeros.
            reach = layout.scale_blocks * spec.block_cols
            rows, cols = (max(rows, reach), cols) if whole.columnwise else (rows, max(cols, reach))
        arguments += _matrix(spec, whole, memory), layout, grouping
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


def list_bands(copies: Sequence[GroupedGeometry], arch: int) -> Job:
    first, second, spec = copies[0], copies[-1], Spec(arch)
    arguments = (
        first.amax_shape[0],
        second.amax_shape[0],
        first.count,
        band_count(first),
        first.whole.matrix[0],
        int(any(copy.pairs_rows for copy in copies)),
        _grouping(first),
        _grouping(second),
    )
    return Job(squares.list_bands, spec, ceil_div(band_count(first), spec.threads), arguments)


class Summing(NamedTuple):
    """The launches that fill an array of partial sums, in order."""

    jobs: list[Job]
    #: How many columns they fill.
    capacity: int
    tile_count: int


def describe(shape: Pair, memory: Memory, arch: int) -> Summing:
    spec, matrix = _in_any_order(shape, memory, arch)
    tile_count = _tile_count(spec, matrix)
    programs = _evenly(tile_count, SUMMING_PROGRAMS)
    job = Job(values.describe, spec, programs, (Partials(programs, 0), tile_count, matrix))
    return Summing([job], programs, tile_count)


def measure(geometry: Geometry, memory: Memory, arch: int, stored: Stored | None = None) -> Summing:
    """The fp32 launch, the careful one, and for blocks that are whole rows `close_rows`."""
    if stored is None:
        geometry, memory = _refolded(geometry, memory)
    spec, matrix, layout = _comparing(geometry, memory, arch, stored)
    tile_count = _tile_count(spec, matrix)
    launches = [(spec, _evenly(tile_count, SUMMING_PROGRAMS))]
    if stored is None:
        fast, _, _ = _comparing(geometry, memory, arch, None, careful=False)
        fast = replace(fast, registers=_registers(fast))
        launches = [(fast, launches[0][1]), (spec, min(tile_count, CAREFUL_PROGRAMS))]
    closing = ceil_div(matrix.rows, spec.threads) if spec.spans_tiles else 0
    capacity = sum(programs for _, programs in launches) + closing
    jobs, first = [], 0
    for own, programs in launches:
        arguments = Partials(capacity, first), tile_count, matrix, layout
        jobs.append(Job(tally.measure, own, programs, arguments))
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
        tally.list_blocks, spec, _tile_count(spec, matrix), (int(errors_only), matrix, layout)
    )


def finish(fields: int, added: int, capacity: int, arch: int) -> Job:
    return Job(tally.finish, Spec(arch), fields, (capacity, added))


def _comparing(
    geometry: Geometry, memory: Memory, arch: int, stored: Stored | None, careful: bool = True
) -> tuple[Spec, Matrix, Layout]:
    spec = _spec(geometry, memory, arch, spread=careful or geometry.format.rht)
    spec, layout = replace(spec, careful=careful), _NO_LAYOUT
    if stored is not None:
        spec, layout = _with_stored(spec, geometry, stored)
    return spec, _matrix(spec, geometry, memory), layout


def _registers(spec: Spec) -> int | None:
    """Room for the fp32 launch of `measure`, which ptxas would spill to fit one more program."""
    fmt = spec.format
    if spec.threads > Spec.threads:
        return None
    if fmt.stochastic or fmt.four_over_six or fmt.needs_whole_rows:
        return 255
    return 128 if fmt.scale_dtype == "float8_e8m0fnu" else 168


def _evenly(tile_count: int, most: int) -> int:
    """As few programs as take the tiles in no more rounds than `most` programs would."""
    return ceil_div(tile_count, ceil_div(tile_count, most))


def _spec(
    geometry: Geometry, memory: Memory, arch: int, grouped: bool = False, spread: bool = False
) -> Spec:
    """`spread` shares the same tile among twice the threads, for a kernel short of registers."""
    fmt, (rows, cols) = geometry.format, geometry.oriented
    spec = Spec(arch, dtype_name(memory.dtype), format=fmt, grouped=grouped)
    if fmt.block_rows > spec.tile_rows:
        spec = replace(spec, threads=spec.threads * fmt.block_rows // spec.tile_rows)
    if fmt.four_over_six and fmt.block_cols > spec.run:
        # Its sums go through a block in order, which takes one thread.
        spec = replace(spec, run=fmt.block_cols, depth=spec.depth * spec.run // fmt.block_cols)
    if spread:
        spec = replace(spec, threads=2 * spec.threads, depth=spec.depth // 2)
    strides = swap_if(geometry.columnwise, memory.strides)
    shape = _cut_anywhere((rows, cols), geometry) if grouped else (rows, cols)
    loads = _loading(spec, shape, strides, memory.dtype.itemsize, memory.aligned)
    return replace(spec, values=loads, ragged=fmt.rht and shape[1] % 16 != 0)


def _cut_anywhere(shape: Pair, geometry: Geometry) -> Pair:
    """A group may start and end at any row of x, as if that axis had an odd length."""
    return swap_if(geometry.columnwise, (3, shape[not geometry.columnwise]))


def _vector(shape: Pair, strides: Pair, itemsize: int, aligned: bool) -> Access:
    """The widest vector that is aligned in every line of a matrix, and never crosses its edge."""
    across = strides[1] != 1 and shape[0] > 1
    (lines, length), (line_stride, item_stride) = swap_if(across, shape), swap_if(across, strides)
    if item_stride != 1:
        return Access(strides[0] < strides[1], 0)
    most = VECTOR_BYTES // itemsize if aligned else 1
    return Access(across, math.gcd(most, length, line_stride if lines > 1 else 0))


def _loading(spec: Spec, shape: Pair, strides: Pair, itemsize: int, aligned: bool) -> Access:
    """Each thread loads its own items, so a vector holds no more than its run or its rows."""
    access = _vector(shape, strides, itemsize, aligned)
    run = spec.run // (spec.element.codes_per_byte if itemsize == 1 else 1)
    return replace(access, width=min(access.width, spec.depth if access.across else run))


def _storing(spec: Spec, shape: Pair, strides: Pair, itemsize: int, aligned: bool) -> Access:
    """Direct if each thread's items are one vector, right beside those of the next thread."""
    access = _loading(spec, shape, strides, itemsize, aligned)
    run = spec.run // (spec.element.codes_per_byte if itemsize == 1 else 1)
    if access.across == spec.values.across and access.width == (run, spec.depth)[access.across]:
        return access
    return replace(_vector(shape, strides, itemsize, aligned), staged=True)


def _with_data(spec: Spec, geometry: Geometry, memory: Memory) -> Spec:
    shape = _data_shape(geometry)
    shape = _cut_anywhere(shape, geometry) if spec.grouped else shape
    return replace(spec, data=_storing(spec, shape, _data_strides(geometry), 1, memory.aligned))


def _with_stored(spec: Spec, geometry: Geometry, stored: Stored) -> tuple[Spec, Layout]:
    data = _loading(spec, _data_shape(geometry), stored.code_strides, 1, stored.aligned)
    spec = replace(spec, data=data, stored_rows=stored.scale_rows, has_table=stored.has_table)
    rows = 1 if spec.scale_rows == WHOLE else ceil_div(geometry.oriented[0], spec.scale_rows)
    grid = rows, geometry.oriented_grid[1]
    return spec, Layout(*stored.code_strides, *grid, *_scale_strides(*stored.scale_strides))


def _data_shape(geometry: Geometry) -> Pair:
    """In bytes, oriented."""
    rows, cols = geometry.oriented
    return rows, ceil_div(cols, geometry.format.element.codes_per_byte)


def _data_strides(geometry: Geometry) -> Pair:
    rows, cols = _data_shape(geometry)
    return (1, rows) if geometry.upright else (cols, 1)


def _layout(geometry: Geometry, stored_scales: Pair | None = None) -> Layout:
    rows, blocks = stored_scales or geometry.stored_scales
    if geometry.scale_layout == "swizzled":
        strides = 128 * blocks, 4, 16, 512, 1
    else:
        strides = _scale_strides(*((1, rows) if geometry.scales_flipped else (blocks, 1)))
    return Layout(*_data_strides(geometry), rows, blocks, *strides)


def _scale_strides(per_row: int, per_block: int) -> tuple[int, int, int, int, int]:
    return 128 * per_row, 32 * per_row, per_row, 4 * per_block, per_block


def _grouping(grouped: GroupedGeometry) -> Grouping:
    whole = grouped.whole
    swizzled = whole.scale_layout == "swizzled"
    outermost = swizzled or whole.columnwise == whole.scales_flipped
    per_extent = grouped.stored_scales[not whole.columnwise] if outermost else 1
    return Grouping(grouped.rows_per_scale, grouped.extent_multiple, per_extent, int(swizzled))


def _tile_grid(spec: Spec, shape: Pair) -> Pair:
    return ceil_div(shape[0], spec.tile_rows), ceil_div(shape[1], TILE_COLS)


def _tile_count(spec: Spec, matrix: Matrix) -> int:
    return math.prod(_tile_grid(spec, (matrix.rows, matrix.cols)))


def _matrix(spec: Spec, geometry: Geometry, memory: Memory, reach: Pair | None = None) -> Matrix:
    """`reach` is how far the tiles go, if that is beyond the matrix."""
    in_line = _tile_grid(spec, reach or geometry.oriented)[not spec.values.across]
    return Matrix(*geometry.oriented, *swap_if(geometry.columnwise, memory.strides), in_line)


def _folds(shape: Pair, strides: Pair) -> bool:
    """Whether a matrix is one dense line that can be cut into rows of a tile's width."""
    rows, cols = shape
    return strides[1] == 1 and (rows == 1 or strides[0] == cols) and rows * cols % TILE_COLS == 0


def _rows_matter(fmt: Format, cols: int) -> bool:
    if fmt.is_one_block:
        return False
    short_blocks = fmt.block_cols == WHOLE or cols % fmt.block_cols != 0
    return fmt.block_rows > 1 or fmt.row_scaled or fmt.stochastic or short_blocks


def _refolded(geometry: Geometry, memory: Memory) -> tuple[Geometry, Memory]:
    """Where rows do not matter, makes each tile one stretch of memory with no idle threads."""
    fmt, (rows, cols) = geometry.format, geometry.matrix
    plain = not geometry.columnwise and geometry.scale_layout == "compact"
    if plain and not _rows_matter(fmt, cols) and _folds((rows, cols), memory.strides):
        shape = rows * cols // TILE_COLS, TILE_COLS
        return Geometry(fmt, shape), memory._replace(strides=(TILE_COLS, 1))
    return geometry, memory


def _in_any_order(shape: Pair, memory: Memory, arch: int) -> tuple[Spec, Matrix]:
    """For a kernel that cares only about the values."""
    by_columns = memory.strides[0] < memory.strides[1]
    shape, strides = swap_if(by_columns, shape), swap_if(by_columns, memory.strides)
    if _folds(shape, strides):
        shape, strides = (shape[0] * shape[1] // TILE_COLS, TILE_COLS), (TILE_COLS, 1)
    geometry, memory = Geometry(Spec.format, shape), memory._replace(strides=strides)
    spec = _spec(geometry, memory, arch)
    return spec, _matrix(spec, geometry, memory)
