"""An array of codes beside an array of scales: the arrangement that most exporters share.

The format follows from the dtypes and shapes, and tile sizes from the configuration.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from fpq_kernels.internal import BLOCK_SIDES, WHOLE, Format, Pair, ceil_div, parse_format, swap_if
from fpqcli.checkpoints.containers.archive import Array, Shape
from fpqcli.checkpoints.layouts.form import (
    code_rows,
    grid_scales,
    how_many_scales,
    quantized_tensor,
    stacked_view,
    stored_copy,
    swizzled_grid,
    swizzled_scales,
)
from fpqcli.checkpoints.layouts.pool import (
    MisfitError,
    MissingPartError,
    Pool,
    UnreadableError,
    table,
)
from fpqcli.checkpoints.stored import Scales, TensorScale, swapped_nibbles
from fpqcli.checkpoints.tensors import TensorInfo, View, view_of

FP8_OPTIONS = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_FP4_CARRIERS = ("uint8", "int8", "float4_e2m1fn")
_BYTE_SCALES = ("uint8", "float8_e8m0fnu", "float8_e4m3fn")


def could_be_codes(array: Array) -> bool:
    """Whether an array has a dtype that exporters use for FP8 or FP4 codes."""
    return array.dtype in FP8_OPTIONS or array.dtype in _FP4_CARRIERS


def scaled_weight(
    name: str,
    codes: Array,
    scale: Array,
    tensor_scale: TensorScale | None = None,
    *,
    tiles: Sequence[Pair] = (),
    scale_layout: str | None = None,
    high_nibble_first: bool = False,
    one_level: bool = False,
) -> TensorInfo:
    """Works out a weight's format from its codes and scales, or raises UnreadableError.

    `tiles` are the FP8 block shapes that the configuration names. `scale_layout` decides where the
    scales' shape fits both the plain and the swizzled layout. NVFP4 must have a tensor scale unless
    `one_level` is set.
    """
    candidates = _candidates(codes.dtype, codes.shape, scale.dtype, tensor_scale is not None)
    for fmt, columnwise, shape, view, grid in candidates:
        scales = _byte_scales(scale, fmt, view.parts, grid, columnwise, scale_layout)
        if scales is not None:
            if fmt.rule == "two_level" and tensor_scale is None and not one_level:
                raise MissingPartError("NVFP4 whose tensor scale is")
            read = code_rows(codes, view.parts, grid[0], columnwise)
            if high_nibble_first and fmt.element.bits == 4:
                read = swapped_nibbles(read)
            copy = stored_copy(fmt, view, read, scales, tensor_scale, columnwise)
            return quantized_tensor(name, shape, view, copy)
    needed = candidates[0][3].parts * math.prod(candidates[0][4]) if candidates else 0
    if codes.dtype not in FP8_OPTIONS:
        found = f"{codes.dtype} {list(codes.shape)} with {scale.dtype} scales {list(scale.shape)}"
        problem = f"{found} is no FP8 or FP4 layout{how_many_scales(scale, needed)}"
        raise (MisfitError if scale.dtype in _BYTE_SCALES else UnreadableError)(problem)
    try:
        return _fp8_weight(name, codes, scale, tensor_scale, tiles)
    except MisfitError as error:
        *experts, rows, cols = codes.shape
        counts = [math.prod(experts) * ceil_div(rows, h) * ceil_div(cols, w) for h, w in tiles]
        counts = counts or [needed or codes.numel // cols]
        hints = (how_many_scales(scale, count) for count in counts)
        raise MisfitError(f"{error}{next(filter(None, hints), '')}") from None


def layout_by_shape(tensor: TensorInfo, scale: Array) -> str | None:
    """Tells a weight's scale layout from the shape of its scales.

    The result is "compact", "padded", "fixed" for a format that is never swizzled, or None if the
    shape fits both layouts.
    """
    copy = tensor.copies[0]
    if copy.format.scale_bytes > 1 or copy.columnwise:
        return "fixed"
    rows, cols = tensor.view.matrix
    grid = rows, ceil_div(cols, copy.format.block_cols)
    if copy.size.padding_bytes or scale.shape[-2:] != grid:
        return "padded"
    return None if swizzled_grid(*grid) == grid else "compact"


def configured_tiles(pool: Pool) -> list[Pair]:
    """Lists every FP8 block shape that the configuration names."""
    settings = pool.quantization
    schemes = [table(g).get("weights") for g in table(settings.get("config_groups")).values()]
    # Quark has a scheme for the model, and overrides by the name and by the class of a layer.
    overrides = (table(settings.get(f"{by}_quant_config")) for by in ("layer", "layer_type"))
    for layer in (settings.get("global_quant_config"), *(v for o in overrides for v in o.values())):
        stages = table(layer).get("weight")
        schemes.append(stages[0] if isinstance(stages, list) and stages else stages)
    found: list[Any] = [settings.get("weight_block_size")]
    for scheme in map(table, schemes):
        if scheme.get("num_bits") != 4 and scheme.get("dtype") != "fp4":
            found += [scheme.get("block_structure"), scheme.get("block_size")]
            found.append([1, scheme.get("group_size")])
    return list(dict.fromkeys(tile for value in found if (tile := as_tile(value))))


def as_tile(value: object) -> Pair | None:
    """Returns a configuration's value as a block shape, or None if it is not one."""
    match value:
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    return None


@lru_cache(maxsize=64)
def fp8_format(option: str, block: Pair) -> Format:
    """Returns the FP8 format with this element type and block shape."""
    if block == (WHOLE, WHOLE):
        return parse_format(f"fp8:{option}")
    base = parse_format(f"fp8:{option}:row")
    if block == (1, WHOLE):
        return base
    height, width = block
    if height not in (1, *BLOCK_SIDES) or width not in BLOCK_SIDES:
        raise UnreadableError(f"FP8 in blocks of {height}x{width}")
    name = base.name.replace("row", f"{height}x{width}")
    return replace(base, name=name, block_rows=height, block_cols=width)


@lru_cache(maxsize=1024)
def _candidates(
    dtype: str, stored: Shape, scale_dtype: str, two_level: bool
) -> list[tuple[Format, bool, Shape, View, Pair]]:
    """Each format that codes could be in, along each axis, with their shape, view and grid."""
    if scale_dtype not in _BYTE_SCALES:
        return []
    if dtype in FP8_OPTIONS:
        names = [] if scale_dtype == "float8_e4m3fn" else [f"mxfp8:{FP8_OPTIONS[dtype]}"]
    elif dtype not in _FP4_CARRIERS:
        names = []
    elif scale_dtype == "float8_e4m3fn" or (two_level and scale_dtype == "uint8"):
        names = ["nvfp4", "nvfp4:1x32"]
    else:
        names = ["mxfp4"]
    fused = len(stored) == 3 and dtype != "float4_e2m1fn"
    found = []
    for columnwise in (False, True)[: 1 + fused]:
        for fmt in map(parse_format, names):
            shape = _logical_shape(dtype, stored, fmt, columnwise)
            view = stacked_view(shape)
            rows, cols = swap_if(columnwise, view.matrix)
            found.append((fmt, columnwise, shape, view, (rows, ceil_div(cols, fmt.block_cols))))
    return found


def _logical_shape(dtype: str, stored: Shape, fmt: Format, columnwise: bool) -> Shape:
    shape = list(stored)
    if fmt.element.bits == 4 and dtype != "float4_e2m1fn" and shape:
        shape[-2 if columnwise else -1] *= 2
    elif fmt.element.bits == 4 and shape and shape[-1] % 2:
        raise UnreadableError("FP4 rows that do not end on a byte")
    return tuple(shape)


def _byte_scales(
    scale: Array, fmt: Format, parts: int, grid: Pair, columnwise: bool, layout: str | None
) -> Scales | None:
    encoding = "e4m3" if fmt.rule == "two_level" else "e8m0"
    padded = swizzled_grid(*grid)
    if scale.shape[-2:] == swap_if(columnwise, grid):
        if layout == "swizzled" and padded == grid and not columnwise:
            return swizzled_scales(scale, encoding, parts, grid)
        return grid_scales(scale, encoding, parts, grid, transposed=columnwise)
    if columnwise or scale.numel != parts * padded[0] * padded[1]:
        return None
    if layout in ("compact", "padded"):
        return grid_scales(scale, encoding, parts, grid, padded=padded)
    # Only a file that is known to swizzle may give its scales any shape.
    known = layout == "swizzled" or scale.shape[-2:] == padded
    return swizzled_scales(scale, encoding, parts, grid) if known else None


def _fp8_weight(
    name: str, codes: Array, scale: Array, tensor_scale: TensorScale | None, tiles: Sequence[Pair]
) -> TensorInfo:
    view = stacked_view(codes.shape)
    if len(codes.shape) > 2 and codes.shape[-1] < 16:
        view = view_of(name, codes.shape)
    block, grid, parts, columnwise = _fp8_blocks(view, scale.shape, tiles)
    fmt = fp8_format(FP8_OPTIONS[codes.dtype], block)
    encoding = "e8m0" if scale.dtype in ("uint8", "float8_e8m0fnu") else scale.dtype
    scales = grid_scales(scale, encoding, parts, grid, height=block[0] or 1)
    if parts < view.parts:
        shared = scales.rows
        scales = replace(scales, rows=lambda _, span: shared(0, span))
    read = code_rows(codes, view.parts, view.matrix[columnwise], columnwise)
    copy = stored_copy(fmt, view, read, scales, tensor_scale, columnwise)
    return quantized_tensor(name, codes.shape, view, copy)


def _fp8_blocks(view: View, shape: Shape, tiles: Sequence[Pair]) -> tuple[Pair, Pair, int, bool]:
    """The block, the grid of scales, how many grids there are, and whether it is columnwise."""
    parts, (rows, cols) = view
    if len(shape) == 4 and shape[1] == shape[3] == 1 and parts == 1:
        shape = shape[0], shape[2]
    count = math.prod(shape)

    def grid(tile: Pair) -> Pair:
        return ceil_div(rows, tile[0]), ceil_div(cols, tile[1])

    def fitting(candidates: Sequence[Pair]) -> list[Pair]:
        fits = [t for t in candidates if shape[-2:] == grid(t)]
        return [t for t in fits if count == parts * grid(t)[0] * grid(t)[1]]

    # Edge tiles are partial, so the shapes alone cannot give the tile size.
    if found := fitting(tiles):
        if len({(min(h, rows), min(w, cols)) for h, w in found}) > 1:
            raise UnreadableError("its scales fit more than one of the configured block sizes")
        return found[0], grid(found[0]), parts, False
    if count in (1, parts) and not (count == rows > 1 and shape[:1] != (parts,)):
        return (WHOLE, WHOLE), (1, 1), count, False
    if count == parts * cols and shape[-2:] == (1, cols):
        return (1, WHOLE), (cols, 1), parts, True
    if count == parts * rows and rows in shape:
        return (1, WHOLE), (rows, 1), parts, False
    if not tiles and (found := fitting([(128, 128), (1, 128)])):
        return found[0], grid(found[0]), parts, False
    raise MisfitError(f"scales of shape {list(shape)} do not fit FP8 data of {rows}x{cols}")
