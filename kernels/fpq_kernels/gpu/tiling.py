"""How tiles cover a matrix in memory: the vectors that fit it, and the strides of its results."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from fpq_kernels.elements import dtype_name
from fpq_kernels.formats import WHOLE, Format
from fpq_kernels.geometry import Geometry, Pair, ceil_div, swap_if
from fpq_kernels.gpu.parameters import Grouping, Layout, Matrix
from fpq_kernels.gpu.spec import TILE_COLS, VECTOR_BYTES, Access, Spec
from fpq_kernels.groups import GroupedGeometry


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


def spec_of(
    geometry: Geometry,
    memory: Memory,
    arch: int,
    grouped: bool = False,
    spread: bool = False,
    finds_scales: bool = True,
) -> Spec:
    """The spec of a kernel that loads these values.

    `spread` shares the same tile among twice the threads, for a kernel that is short of registers.
    A kernel that reads stored scales, and so `finds_scales` is false, needs fewer of them.
    """
    fmt, (rows, cols) = geometry.format, geometry.oriented
    spec = Spec(arch, dtype_name(memory.dtype), format=fmt, grouped=grouped)
    if fmt.block_rows > spec.tile_rows:
        spec = replace(spec, threads=spec.threads * fmt.block_rows // spec.tile_rows)
    if (fmt.four_over_six or fmt.search) and fmt.block_cols > spec.run:
        # Its sums go through a block in order, which takes one thread.
        spec = replace(spec, run=fmt.block_cols, depth=spec.depth * spec.run // fmt.block_cols)
    if spread:
        spec = replace(spec, threads=2 * spec.threads, depth=spec.depth // 2)
        if spec.threads > 256 and finds_scales:
            # So many threads get 128 registers each, which hold one long run but not two short
            # ones.
            spec = replace(spec, run=2 * spec.run, depth=spec.depth // 2)
    strides = swap_if(geometry.columnwise, memory.strides)
    shape = cut_anywhere((rows, cols), geometry) if grouped else (rows, cols)
    loads = loading(spec, shape, strides, memory.dtype.itemsize, memory.aligned)
    return replace(spec, values=loads, ragged=fmt.rht and shape[1] % 16 != 0)


def cut_anywhere(shape: Pair, geometry: Geometry) -> Pair:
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


def loading(spec: Spec, shape: Pair, strides: Pair, itemsize: int, aligned: bool) -> Access:
    """Each thread loads its own items, so a vector holds no more than its run or its rows."""
    access = _vector(shape, strides, itemsize, aligned)
    run = spec.run // (spec.element.codes_per_byte if itemsize == 1 else 1)
    return replace(access, width=min(access.width, spec.depth if access.across else run))


def storing(spec: Spec, shape: Pair, strides: Pair, itemsize: int, aligned: bool) -> Access:
    """Direct if each thread's items are one vector, right beside those of the next thread."""
    access = loading(spec, shape, strides, itemsize, aligned)
    run = spec.run // (spec.element.codes_per_byte if itemsize == 1 else 1)
    if access.across == spec.values.across and access.width == (run, spec.depth)[access.across]:
        return access
    return replace(_vector(shape, strides, itemsize, aligned), staged=True)


def with_data(spec: Spec, geometry: Geometry, memory: Memory) -> Spec:
    """The spec of a kernel that stores the codes of `quantize`."""
    shape = data_shape(geometry)
    shape = cut_anywhere(shape, geometry) if spec.grouped else shape
    return replace(spec, data=storing(spec, shape, data_strides(geometry), 1, memory.aligned))


def with_stored(spec: Spec, geometry: Geometry, stored: Stored) -> tuple[Spec, Layout]:
    """The spec of a kernel that loads a stored matrix, and that matrix's layout."""
    data = loading(spec, data_shape(geometry), stored.code_strides, 1, stored.aligned)
    spec = replace(spec, data=data, stored_rows=stored.scale_rows, has_table=stored.has_table)
    rows = 1 if spec.scale_rows == WHOLE else ceil_div(geometry.oriented[0], spec.scale_rows)
    grid = rows, geometry.oriented_grid[1]
    return spec, Layout(*stored.code_strides, *grid, *_scale_strides(*stored.scale_strides))


def data_shape(geometry: Geometry) -> Pair:
    """In bytes, oriented."""
    rows, cols = geometry.oriented
    return rows, ceil_div(cols, geometry.format.element.codes_per_byte)


def data_strides(geometry: Geometry) -> Pair:
    rows, cols = data_shape(geometry)
    return (1, rows) if geometry.upright else (cols, 1)


def layout_of(geometry: Geometry, stored_scales: Pair | None = None) -> Layout:
    """Of the results of `quantize`. `stored_scales` is given where groups share the scales."""
    rows, blocks = stored_scales or geometry.stored_scales
    if geometry.scale_layout == "swizzled":
        strides = 128 * blocks, 4, 16, 512, 1
    else:
        strides = _scale_strides(*((1, rows) if geometry.scales_flipped else (blocks, 1)))
    return Layout(*data_strides(geometry), rows, blocks, *strides)


def _scale_strides(per_row: int, per_block: int) -> tuple[int, int, int, int, int]:
    return 128 * per_row, 32 * per_row, per_row, 4 * per_block, per_block


def grouping_of(grouped: GroupedGeometry) -> Grouping:
    whole = grouped.whole
    swizzled = whole.scale_layout == "swizzled"
    outermost = swizzled or whole.columnwise == whole.scales_flipped
    per_extent = grouped.stored_scales[not whole.columnwise] if outermost else 1
    return Grouping(grouped.rows_per_scale, grouped.extent_multiple, per_extent, int(swizzled))


def tile_grid(spec: Spec, shape: Pair) -> Pair:
    return ceil_div(shape[0], spec.tile_rows), ceil_div(shape[1], TILE_COLS)


def count_tiles(spec: Spec, matrix: Matrix) -> int:
    return math.prod(tile_grid(spec, (matrix.rows, matrix.cols)))


def matrix_of(spec: Spec, geometry: Geometry, memory: Memory, reach: Pair | None = None) -> Matrix:
    """`reach` is how far the tiles go, if that is beyond the matrix."""
    in_line = tile_grid(spec, reach or geometry.oriented)[not spec.values.across]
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


def refolded(geometry: Geometry, memory: Memory) -> tuple[Geometry, Memory]:
    """Where rows do not matter, makes each tile one stretch of memory with no idle threads."""
    fmt, (rows, cols) = geometry.format, geometry.matrix
    plain = not geometry.columnwise and geometry.scale_layout == "compact"
    if plain and not _rows_matter(fmt, cols) and _folds((rows, cols), memory.strides):
        shape = rows * cols // TILE_COLS, TILE_COLS
        return Geometry(fmt, shape), memory._replace(strides=(TILE_COLS, 1))
    return geometry, memory


def in_any_order(shape: Pair, memory: Memory, arch: int) -> tuple[Spec, Matrix]:
    """For a kernel that cares only about the values."""
    by_columns = memory.strides[0] < memory.strides[1]
    shape, strides = swap_if(by_columns, shape), swap_if(by_columns, memory.strides)
    if _folds(shape, strides):
        shape, strides = (shape[0] * shape[1] // TILE_COLS, TILE_COLS), (TILE_COLS, 1)
    geometry, memory = Geometry(Spec.format, shape), memory._replace(strides=strides)
    spec = spec_of(geometry, memory, arch)
    return spec, matrix_of(spec, geometry, memory)
