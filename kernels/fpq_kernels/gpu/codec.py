# mypy: allow-untyped-decorators, disable-error-code="import-untyped"
"""The kernels behind `quantize` and `dequantize`. Shapes and strides are of the oriented matrix."""

import triton
import triton.language as tl

from fpq_kernels.gpu import casts, tiles
from fpq_kernels.gpu.scales import choose, multiplier, to_full_range


@triton.jit
def _raise_amax(amax: tl.tensor, to_bits: tl.tensor) -> None:
    """An integer maximum gives the same result in any order."""
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), to_bits, sem="relaxed")


@triton.jit
def clear_amax(amax: tl.tensor, S: tl.constexpr) -> None:
    tl.store(amax, 0.0)


@triton.jit
def find_amax(
    x: tl.tensor,
    amax: tl.tensor,
    tiles_in_line: tl.int32,
    rows: tl.int64,
    cols: tl.int64,
    row_stride: tl.int64,
    col_stride: tl.int64,
    S: tl.constexpr,
) -> None:
    """Raises a cleared `amax` to that of x."""
    # Backwards, so that the pass after this one starts with what is still in the L2 cache.
    place = tiles.locate(tl.num_programs(0) - 1 - tl.program_id(0), tiles_in_line, rows, cols, S)
    values = tiles.load_values((x, row_stride, col_stride), place, S)
    _raise_amax(amax, tiles.tile_amax(tiles.run_amax(values)))


@triton.jit
def quantize(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    amax: tl.tensor,
    alone: tl.int32,
    tiles_in_line: tl.int32,
    rows: tl.int64,
    cols: tl.int64,
    row_stride: tl.int64,
    col_stride: tl.int64,
    data_row_stride: tl.int64,
    data_col_stride: tl.int64,
    scale_rows: tl.int64,
    scale_blocks: tl.int64,
    per_128_rows: tl.int64,
    per_32_rows: tl.int64,
    per_row: tl.int64,
    per_4_blocks: tl.int64,
    per_block: tl.int64,
    factor: tl.float32,
    carry: tl.int32,
    emax: tl.int32,
    S: tl.constexpr,
) -> None:
    """NVFP4 reads `amax`, and MX formats raise it from zero.

    With `alone`, the first tile holds all of x and sets `amax` itself, which saves the launches
    before this one. Tiles reach to the end of the scales' padding, where they write zeros.
    """
    place = tiles.locate(tl.program_id(0), tiles_in_line, rows, cols, S)
    values = tiles.load_values((x, row_stride, col_stride), place, S)
    run_amax = tiles.run_amax(values)
    tensor_amax = 0.0
    if S.two_level:
        if alone:
            tensor_amax = casts.from_bits(tiles.tile_amax(run_amax))
            tl.store(amax, tensor_amax, tl.program_id(0) == 0)
        else:
            tensor_amax = tl.load(amax)

    block_amax = tiles.over_block(run_amax, "max", S)
    tensor = tensor_amax, to_full_range(tensor_amax)
    code, encode, _ = choose(block_amax, tensor, (factor, carry, emax), S)
    codes = casts.encode(values * encode[:, :, None], S)
    tiles.store_data((data, data_row_stride, data_col_stride), place, codes, S)
    if S.block_rows > 1:
        code = tl.where(tiles.rows_inside(place, S), code, 0)
    layout = scale_rows, scale_blocks, per_128_rows, per_32_rows, per_row, per_4_blocks, per_block
    tiles.store_scales(scales, layout, place, code, S)

    if not S.two_level:
        observed = tiles.tile_amax(run_amax)
        if alone:
            tl.store(amax, casts.from_bits(observed), tl.program_id(0) == 0)
        else:
            _raise_amax(amax, observed)


@triton.jit
def dequantize(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    amax: tl.tensor,
    tiles_in_line: tl.int32,
    rows: tl.int64,
    cols: tl.int64,
    row_stride: tl.int64,
    col_stride: tl.int64,
    data_row_stride: tl.int64,
    data_col_stride: tl.int64,
    scale_rows: tl.int64,
    scale_blocks: tl.int64,
    per_128_rows: tl.int64,
    per_32_rows: tl.int64,
    per_row: tl.int64,
    per_4_blocks: tl.int64,
    per_block: tl.int64,
    S: tl.constexpr,
) -> None:
    """Writes x. Only NVFP4 reads `amax`."""
    place = tiles.locate(tl.program_id(0), tiles_in_line, rows, cols, S)
    codes = tiles.load_data((data, data_row_stride, data_col_stride), place, S)
    layout = scale_rows, scale_blocks, per_128_rows, per_32_rows, per_row, per_4_blocks, per_block
    code = tiles.load_scales(scales, layout, place, S)
    tensor_amax = tl.load(amax) if S.two_level else 0.0
    values = casts.decode(codes, S) * multiplier(code, tensor_amax, S)[:, :, None]
    tiles.store_values((x, row_stride, col_stride), place, values, S)
