"""Chooses the kernel, the grid and the arguments for a shape and its strides. Needs no GPU."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from fpq_kernels.elements import FLOAT32_MAX, dtype_name
from fpq_kernels.formats import Format
from fpq_kernels.geometry import Geometry, Pair, ceil_div, swap_if
from fpq_kernels.gpu import codec, tally
from fpq_kernels.gpu.launch import Job
from fpq_kernels.gpu.spec import DEPTH, TILE_COLS, VECTOR_BYTES, Spec, Walk


@dataclass(frozen=True)
class Memory:
    """How the values of a matrix lie in memory, before it is oriented."""

    dtype: torch.dtype
    strides: Pair
    #: Whether the values, and any codes, start at a multiple of `VECTOR_BYTES`.
    aligned: bool = True


def has_kernels(fmt: Format) -> bool:
    if fmt.rule == "two_level":
        return fmt.name in ("nvfp4", "nvfp4:2d")
    return fmt.scale_bytes == 1 and fmt.block_rows == 1 and fmt.element.bits != 6


def clear_amax(arch: int) -> Job:
    return Job(codec.clear_amax, Spec(arch), 1)


def find_amax(shape: Pair, memory: Memory, arch: int) -> Job:
    return Job(codec.find_amax, *_in_any_order(shape, memory, arch))


def describe(shape: Pair, memory: Memory, arch: int) -> Job:
    return Job(tally.describe, *_in_any_order(shape, memory, arch))


def quantize(
    geometry: Geometry, memory: Memory, arch: int, amax_given: bool = False
) -> tuple[Job, bool]:
    """Also tells whether one tile holds the whole matrix."""
    geometry, memory = _refolded(geometry, memory)
    spec = _spec(geometry, memory, arch, with_data=True)
    layout = scale_layout(geometry)
    rows, cols = geometry.oriented
    programs, tiles_in_line = _grid(spec, layout[0], cols)
    strides = (*swap_if(geometry.columnwise, memory.strides), *_data_strides(geometry))
    one_tile = _grid(spec, rows, cols)[0] == 1
    alone = int(one_tile and not amax_given)
    arguments = alone, tiles_in_line, rows, cols, *strides, *layout, *scale_rule(geometry.format)
    return Job(codec.quantize, spec, programs, arguments), one_tile


def dequantize(geometry: Geometry, memory: Memory, arch: int) -> Job:
    geometry, memory = _refolded(geometry, memory)
    # Decoding a tile's scale is no different, since each of its rows repeats it.
    spec = replace(_spec(geometry, memory, arch, with_data=True), block_rows=1)
    if spec.walk == "along":
        # One vector to a run, so that each store of a warp fills whole sectors.
        spec = replace(spec, run=VECTOR_BYTES // memory.dtype.itemsize)
    programs, tiles_in_line = _grid(spec, *geometry.oriented)
    strides = (*swap_if(geometry.columnwise, memory.strides), *_data_strides(geometry))
    arguments = tiles_in_line, *geometry.oriented, *strides, *scale_layout(geometry)
    return Job(codec.dequantize, spec, programs, arguments)


def measure(geometry: Geometry, memory: Memory, arch: int) -> Job:
    """The kernel needs a byte of scratch for each entry of `geometry.oriented_scales`."""
    geometry, memory = _refolded(geometry, memory)
    spec = _spec(geometry, memory, arch, with_data=False)
    programs, tiles_in_line = _grid(spec, *geometry.oriented)
    rows, blocks = geometry.oriented_scales
    arguments = (
        tiles_in_line,
        *geometry.oriented,
        *swap_if(geometry.columnwise, memory.strides),
        blocks,
        *((blocks, 1) if spec.walk == "along" else (1, rows)),
        *scale_rule(geometry.format),
    )
    return Job(tally.measure, spec, programs, arguments)


def scale_rule(fmt: Format) -> tuple[float, int, int]:
    """An E8M0 byte is the exponent of amax * factor, after a carry is added to it, less emax."""
    element, whole_mantissa = fmt.element, 2**23 - 1
    if fmt.rule == "rceil":
        return 1 / element.max, whole_mantissa, 0
    carries = {"ceil": whole_mantissa, "even": 1 << (22 - element.mantissa_bits)}
    return 1.0, carries.get(fmt.rule, 0), element.emax


def to_full_range(fmt: Format, amax: NDArray[np.float32]) -> float:
    """NVFP4's multiplier for the whole tensor, where the host already has the amax."""
    with np.errstate(divide="ignore", over="ignore"):
        to_range = float((np.float32(fmt.element.max * fmt.scale_max) / amax)[0])
    return min(to_range, FLOAT32_MAX) if amax[0] > 0 and to_range > 0 else 1.0


def scale_layout(geometry: Geometry) -> tuple[int, ...]:
    """The stored rows and blocks, then the steps for 128 rows, 32 rows, 1 row, 4 blocks and 1."""
    compact = geometry.scale_layout == "compact"
    rows, blocks = geometry.oriented_scales if compact else geometry.padded_scales
    if geometry.scale_layout == "swizzled":
        return rows, blocks, 128 * blocks, 4, 16, 512, 1
    per_row, per_block = (1, rows) if geometry.scales_flipped else (blocks, 1)
    return rows, blocks, 128 * per_row, 32 * per_row, per_row, 4 * per_block, per_block


def _data_strides(geometry: Geometry) -> Pair:
    rows, cols = geometry.oriented
    if geometry.upright:
        return 1, rows
    return ceil_div(cols, geometry.format.element.codes_per_byte), 1


def _walk(shape: Pair, strides: Pair, itemsize: int, run: int = 16) -> Walk:
    """A vector must be aligned, and lie either wholly inside the matrix or wholly outside it."""
    rows, cols = shape
    if cols % run:
        return "strided"
    if strides[1] == 1 and (rows == 1 or strides[0] % min(run, VECTOR_BYTES // itemsize) == 0):
        return "along"
    return "across" if strides[0] == 1 and rows % DEPTH == strides[1] % DEPTH == 0 else "strided"


def _spec(geometry: Geometry, memory: Memory, arch: int, with_data: bool) -> Spec:
    fmt, (rows, cols) = geometry.format, geometry.oriented
    walk = _walk((rows, cols), swap_if(geometry.columnwise, memory.strides), memory.dtype.itemsize)
    data_walk: Walk = "across" if with_data and geometry.upright else "along"
    if not memory.aligned or walk == "strided" or (data_walk == "across" and rows % DEPTH):
        walk = data_walk = "strided"
    blocking = fmt.rule == "two_level", fmt.block_rows, fmt.block_cols
    return Spec(arch, dtype_name(memory.dtype), walk, data_walk, fmt.element, *blocking)


def _grid(spec: Spec, rows: int, cols: int) -> Pair:
    """How many tiles there are, and how many lie in a line in the order of `tiles.locate`."""
    down, along = ceil_div(rows, spec.tile_rows), ceil_div(cols, TILE_COLS)
    return down * along, (along if spec.walk == "along" else down)


def _folds(shape: Pair, strides: Pair) -> bool:
    """Whether a matrix is one dense line that can be cut into rows of a tile's width."""
    rows, cols = shape
    return strides[1] == 1 and (rows == 1 or strides[0] == cols) and rows * cols % TILE_COLS == 0


def _refolded(geometry: Geometry, memory: Memory) -> tuple[Geometry, Memory]:
    """Where rows do not matter, makes each tile one stretch of memory with no idle threads."""
    fmt, (rows, cols) = geometry.format, geometry.matrix
    if (
        not geometry.columnwise
        and geometry.scale_layout == "compact"
        and fmt.block_rows == 1
        and cols % fmt.block_cols == 0
        and _folds((rows, cols), memory.strides)
    ):
        shape = rows * cols // TILE_COLS, TILE_COLS
        return Geometry(fmt, shape), replace(memory, strides=(TILE_COLS, 1))
    return geometry, memory


def _in_any_order(shape: Pair, memory: Memory, arch: int) -> tuple[Spec, int, tuple[int, ...]]:
    """For a kernel that cares only about the values."""
    by_columns = memory.strides[0] < memory.strides[1]
    shape, strides = swap_if(by_columns, shape), swap_if(by_columns, memory.strides)
    if _folds(shape, strides):
        shape, strides = (shape[0] * shape[1] // TILE_COLS, TILE_COLS), (TILE_COLS, 1)
    spec = Spec(arch, dtype_name(memory.dtype))
    if memory.aligned and _walk(shape, strides, memory.dtype.itemsize) == "along":
        spec = replace(spec, walk="along")
    elif shape[0] >= TILE_COLS:
        # The strided kernel's neighbouring threads take neighbouring rows.
        shape, strides = swap_if(True, shape), swap_if(True, strides)
    programs, tiles_in_line = _grid(spec, *shape)
    return spec, programs, (tiles_in_line, *shape, *strides)
