"""Builds a `Stored` copy from arrays of codes and scales. Every layout uses these helpers."""

import math
from functools import lru_cache

import numpy as np

from fpq_kernels.internal import Format, Pair, ceil_div, round_up
from fpqcli.checkpoints.containers.archive import Array, Items, Shape
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.layouts.pool import MisfitError, UnreadableError
from fpqcli.checkpoints.stored import Rows, Scales, Size, Stored, TensorScale
from fpqcli.checkpoints.tensors import TensorInfo, View

ELEMENT_DTYPES = {
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e2m1": "float4_e2m1fn",
}
_BYTE_DTYPES = {
    "e8m0": ("uint8", "float8_e8m0fnu"),
    "e4m3": ("uint8", "float8_e4m3fn"),
    "ue5m3": ("uint8",),
}


def rows_of(array: Array, parts: int, rows: int, transposed: bool = False) -> Rows:
    """Returns a row reader for an array of `parts` matrices, each with `rows` rows.

    With `transposed`, the array holds the transpose of each matrix.
    """

    def read(part: int, span: slice) -> Items:
        if transposed:
            return array.load().reshape(parts, -1, rows)[part, :, span].T
        return array.load().reshape(parts, rows, -1)[part, span]

    return read


def code_rows(array: Array, parts: int, rows: int, transposed: bool = False) -> Rows:
    """Like `rows_of`, but the reader gives bytes. Wider integers are split little-endian."""
    read = rows_of(array, parts, rows, transposed)

    def as_bytes(part: int, span: slice) -> Items:
        items = read(part, span)
        return items if items.itemsize == 1 else np.ascontiguousarray(items).view(np.uint8)

    return as_bytes


def grid_scales(
    array: Array,
    encoding: str,
    parts: int,
    grid: Pair,
    *,
    padded: Pair | None = None,
    transposed: bool = False,
    height: int = 1,
) -> Scales:
    """Describes scales stored as a plain grid. `padded` is the stored grid, if it is larger."""
    _check_encoding(array, encoding)
    padded = padded or grid
    numel, nbytes = array.numel, array.nbytes
    if numel != parts * math.prod(padded) or padded[0] < grid[0] or padded[1] < grid[1]:
        problem = f"scales of shape {list(array.shape)} do not fit its blocks"
        raise MisfitError(problem + how_many_scales(array, parts * math.prod(grid)))
    read = rows_of(array, parts, padded[0], transposed)
    used = parts * math.prod(grid) * nbytes // numel
    return Scales(
        lambda part, span: read(part, span)[:, : grid[1]],
        encoding,
        nbytes,
        used,
        height,
        array,
        "column-major" if transposed else "row-major",
        grid,
    )


def how_many_scales(scale: Array, needed: int) -> str:
    """Ends the message about scales that do not fit, if their number is off by a simple factor."""
    for factor, fewer, more in ((2, "half", "twice"), (4, "a quarter", "four times")):
        if needed and (scale.numel * factor == needed or scale.numel == needed * factor):
            share = fewer if scale.numel < needed else more
            return f": there are {share} as many scales as its {needed:,} blocks need"
    return ""


def swizzled_grid(rows: int, blocks: int) -> Pair:
    """Returns the shape of a grid of scales once it is padded to whole 128x4 tiles."""
    return round_up(rows, 128), round_up(blocks, 4)


def swizzled_scales(array: Array, encoding: str, parts: int, grid: Pair) -> Scales:
    """Describes scales stored in 128x4 tiles. A stack may be padded by part or as a whole."""
    _check_encoding(array, encoding)
    rows, blocks = grid
    pitch, width = swizzled_grid(rows, blocks)
    if array.numel != parts * pitch * width:
        pitch = rows
        if array.numel != math.prod(swizzled_grid(parts * rows, blocks)):
            raise MisfitError(f"swizzled scales of shape {list(array.shape)} do not fit it")

    def read(part: int, span: slice) -> Items:
        start, stop = part * pitch + span.start, part * pitch + span.stop
        tiles = array.load().reshape(-1, width // 4, 32, 4, 4)[start // 128 : ceil_div(stop, 128)]
        plain = tiles.transpose(0, 3, 2, 1, 4).reshape(-1, width)
        return plain[start % 128 : start % 128 + stop - start, :blocks]

    return Scales(read, encoding, array.nbytes, parts * rows * blocks, 1, array, "swizzled", grid)


def stored_copy(
    fmt: Format,
    view: View,
    codes: Rows,
    scales: Scales,
    tensor_scale: TensorScale | None = None,
    columnwise: bool = False,
) -> Stored:
    """Assembles a `Stored` copy, counts its bytes and checks its tensor scale.

    `view` has the tensor's own shape. For a columnwise copy, the readers give rows of its
    transpose.
    """
    height, width = view.matrix[::-1] if columnwise else view.matrix
    if view.parts * height * width == 0:
        raise UnreadableError("an empty quantized tensor")
    extra = 0
    if tensor_scale is not None:
        counts = (height,) if tensor_scale.per_row else (1, view.parts)
        array = tensor_scale.array
        if array.numel not in counts or array.dtype not in HIGH_PRECISION:
            raise MisfitError(f"its tensor scale is {array.dtype} {list(array.shape)}")
        extra = array.nbytes
    data_bytes = view.parts * height * ceil_div(width, fmt.element.codes_per_byte)
    size = Size(data_bytes, scales.used_bytes + extra, scales.file_bytes - scales.used_bytes)
    return Stored(fmt, columnwise, size, codes, scales, tensor_scale)


def quantized_tensor(name: str, shape: Shape, view: View, *copies: Stored) -> TensorInfo:
    """Describes a tensor that has one or more quantized copies."""
    dtype = ELEMENT_DTYPES[copies[0].format.element.name]
    return TensorInfo(name, shape, dtype, "quantized", view, copies=copies)


@lru_cache(maxsize=1024)
def stacked_view(shape: Shape) -> View:
    """Views a quantized weight as a stack of matrices, one for each index of its leading axes."""
    if len(shape) < 2 or 0 in shape:
        raise UnreadableError(f"quantized data of shape {list(shape)} is no matrix")
    return View(math.prod(shape[:-2]), (shape[-2], shape[-1]))


def _check_encoding(array: Array, encoding: str) -> None:
    if array.dtype not in _BYTE_DTYPES.get(encoding, HIGH_PRECISION) or 0 in array.shape:
        raise UnreadableError(f"its scales are {array.dtype} {list(array.shape)}")
