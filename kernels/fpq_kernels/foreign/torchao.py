"""torchao's MXTensor, NVFP4Tensor and Float8Tensor, as of torchao 0.18."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fpq_kernels.elements import dtype_name
from fpq_kernels.foreign.copies import Copy, Part, as_bytes, unpadded
from fpq_kernels.formats import WHOLE, parse_format
from fpq_kernels.geometry import Geometry, ceil_div, swap_if
from fpq_kernels.scale_tables import E4M3_VALUES, E8M0_VALUES
from fpq_kernels.stored import BLOCK_SIDES

#: By the `elem_dtype` of an MXTensor and its `block_size`. An NVFP4Tensor has no `elem_dtype`.
_FORMATS = {
    ("float8_e4m3fn", 32): "mxfp8",
    ("float8_e5m2", 32): "mxfp8:e5m2",
    ("fp6_e2m3", 32): "mxfp6",
    ("fp6_e3m2", 32): "mxfp6:e3m2",
    ("float4_e2m1fn_x2", 32): "mxfp4",
    ("", 16): "nvfp4",
    ("", 32): "nvfp4:1x32",
}
_FP8_FORMATS = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8:e5m2"}


def read(x: Any) -> list[Copy] | None:
    """The tensor's one copy, or None if it is none of these classes."""
    if not (hasattr(x, "qdata") and hasattr(x, "scale")):
        return None
    if x.scale.dtype in (torch.float8_e8m0fnu, torch.float8_e4m3fn):
        return [_block_scaled(x)]
    return [_float8(x)] if x.qdata.dtype in _FP8_FORMATS else None


def _block_scaled(x: Any) -> Copy:
    owner = type(x).__name__
    element = dtype_name(getattr(x, "elem_dtype", ""))
    if (element, x.block_size) not in _FORMATS:
        raise ValueError(f"fpq has no format for a {owner} {element} in blocks of {x.block_size}")
    fmt = parse_format(_FORMATS[element, x.block_size])
    codes, scales = as_bytes(x.qdata, "codes"), as_bytes(x.scale, "scales")
    # torchao transposes a tensor by transposing its arrays. Blocks then run down the columns.
    columnwise = codes.dim() > 1 and codes.stride(-2) < codes.stride(-1)
    if columnwise:
        codes, scales = codes.mT, scales.mT if scales.dim() > 1 else scales
    oriented = (*codes.shape[:-1], codes.shape[-1] * fmt.element.codes_per_byte)
    layout = "swizzled" if x.is_swizzled_scales else "compact"
    scales = unpadded(scales, Geometry(fmt, oriented, False, layout), owner)

    count, rows = math.prod(codes.shape[:-2]), codes.shape[-2] if codes.dim() > 1 else 1
    factors: list[float | None] = [None] * count
    if (tensor_scale := getattr(x, "per_tensor_scale", None)) is not None:
        factors = tensor_scale.detach().float().reshape(-1).expand(count).tolist()
    table = E4M3_VALUES if fmt.rule == "two_level" else E8M0_VALUES
    parts = [
        Part(own_codes, own_scales, table if factor is None else table * np.float32(factor), factor)
        for own_codes, own_scales, factor in zip(
            codes.reshape(count, rows, codes.shape[-1]),
            scales.reshape(count, rows, scales.shape[-1]),
            factors,
            strict=True,
        )
    ]
    shape = (*oriented[:-2], *oriented[:-3:-1]) if columnwise else oriented
    return Copy(fmt, columnwise, shape, parts)


def _float8(x: Any) -> Copy:
    fmt, shape = parse_format(_FP8_FORMATS[x.qdata.dtype]), tuple(x.qdata.shape)
    codes, scales = as_bytes(x.qdata, "codes"), x.scale.detach().float()
    if scales.numel() == 1:
        matrix = codes.reshape(Geometry(fmt, shape).matrix)
        return Copy(fmt, False, shape, [Part(matrix, scales.reshape(1, 1), None, scales.item())])

    codes, scales = torch.atleast_2d(codes), torch.atleast_2d(scales)  # type: ignore[no-untyped-call]
    matrix, grid = codes.shape[-2:], scales.shape[-2:]
    sizes = [1, *(x.block_size or map(ceil_div, matrix, grid))][-2:]
    block = [WHOLE if count == 1 else size for size, count in zip(sizes, grid, strict=True)]
    columnwise = block[1] == 1
    height, width = swap_if(columnwise, (block[0], block[1]))
    height = sizes[columnwise] if height == WHOLE and width != WHOLE else height
    fits = list(grid) == list(map(ceil_div, matrix, sizes))
    if not (fits and height in (WHOLE, 1, *BLOCK_SIDES) and width in (WHOLE, *BLOCK_SIDES)):
        raise ValueError(
            f"fpq has no format for a {type(x).__name__} of shape {list(shape)} with blocks of "
            f"{x.block_size} and scales of shape {list(x.scale.shape)}"
        )
    scales = scales.expand(*codes.shape[:-2], *grid).reshape(-1, *grid)
    codes = codes.reshape(-1, *matrix)
    if columnwise:
        codes, scales = codes.mT, scales.mT
    fmt = replace(fmt, block_rows=height, block_cols=width)
    return Copy(fmt, columnwise, shape, list(map(Part, codes, scales)), height or 1)
