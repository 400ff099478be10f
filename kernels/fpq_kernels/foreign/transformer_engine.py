"""Transformer Engine's quantized tensors and their storage classes, as of its release 2.21."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpq_kernels.elements import E4M3, UE5M3
from fpq_kernels.foreign.copies import Copy, Part, as_bytes, unpadded
from fpq_kernels.formats import Format, parse_format
from fpq_kernels.geometry import Geometry, stores_transpose
from fpq_kernels.scale_tables import E4M3_VALUES, E8M0_VALUES, UE5M3_VALUES, two_level

#: By the name and by the number that its `DType` gives them.
_ELEMENTS = {"kFloat8E4M3": "e4m3", 7: "e4m3", "kFloat8E5M2": "e5m2", 8: "e5m2"}


def read(x: Any) -> list[Copy] | None:
    """The rowwise and the columnwise copy, as far as the tensor holds them, or None."""
    if hasattr(x, "_rowwise_storage"):  # A hybrid keeps each orientation in a tensor of its own.
        sides = (False, x._rowwise_storage), (True, x._columnwise_storage)
        return [copy for way, side in sides for copy in read(side) or () if copy.columnwise == way]
    if hasattr(x, "_fp8_dtype") and hasattr(x, "_transpose"):
        transpose = None if getattr(x, "_transpose_invalid", False) else x._transpose
        buffers = [(x._data, x._scale_inv), (transpose, x._scale_inv)]
    elif hasattr(x, "_rowwise_scale_inv"):
        buffers = [
            (x._rowwise_data, x._rowwise_scale_inv),
            (x._columnwise_data, x._columnwise_scale_inv),
        ]
    else:
        return None
    return [
        _copy(x, data, scales, columnwise)
        for columnwise, (data, scales) in zip((False, True), buffers, strict=True)
        if data is not None
    ]


def _copy(x: Any, data: Tensor, scales: Tensor | None, columnwise: bool) -> Copy:
    owner, fmt = type(x).__name__, _format(x, columnwise)
    if scales is None:
        raise ValueError(f"this {owner} has codes but no scales")
    shape = (*data.shape[:-1], data.shape[-1] * fmt.element.codes_per_byte)
    if stores_transpose(fmt, columnwise):
        shape = (*shape[1:], shape[0])
    layout = "swizzled" if getattr(x, "_with_gemm_swizzled_scales", False) else "padded"
    geometry = Geometry(fmt, shape, columnwise, layout)
    compact = replace(geometry, scale_layout="compact")
    # Sharding and gathering strip the padding from one-byte scales.
    if layout == "padded" and fmt.scale_bytes == 1 and scales.shape == compact.scale_shape:
        geometry = compact
    codes = as_bytes(data, "codes")
    codes = codes.flatten(1) if geometry.transposed else codes.reshape(geometry.matrix[0], -1)
    codes = codes.T if geometry.upright else codes

    if fmt.scale_dtype == "float32":
        grid = unpadded(scales.detach().float(), geometry, owner)
        part = Part(codes, grid, None, grid.item() if fmt.is_one_block else None)
        return Copy(fmt, columnwise, shape, [part], fmt.block_rows or 1)
    part = Part(codes, unpadded(as_bytes(scales, "scales"), geometry, owner), E8M0_VALUES)
    if fmt.rule == "two_level":
        fmt, part = _under_tensor_scale(x, fmt, part, columnwise)
    return Copy(fmt, columnwise, shape, [part])


def _format(x: Any, columnwise: bool) -> Format:
    quantizer = getattr(x, "_quantizer", None)
    tiles = ":2d" if getattr(quantizer, "with_2d_quantization", False) else ""
    if hasattr(x, "_fp4_dtype"):
        fmt = parse_format(f"nvfp4{tiles}")
        if columnwise and getattr(quantizer, "with_rht", False):
            signs = int(quantizer.rht_matrix_random_sign_mask_t)  # type: ignore[union-attr]
            fmt = replace(fmt, rht=True, hadamard_signs=signs & 0xFFFF)
        return fmt
    element = _ELEMENTS.get(getattr(x._fp8_dtype, "name", x._fp8_dtype))
    if element is None:
        raise ValueError(f"fpq has no format for a {type(x).__name__} of {x._fp8_dtype}")
    if hasattr(x, "_is_2D_scaled"):
        return parse_format(f"fp8:{element}:{'128x128' if x._is_2D_scaled else '1x128'}")
    return parse_format(f"fp8:{element}" if hasattr(x, "_transpose") else f"mxfp8:{element}{tiles}")


def _under_tensor_scale(x: Any, fmt: Format, part: Part, columnwise: bool) -> tuple[Format, Part]:
    """Folds NVFP4's tensor scale, or the scale of each row, into a part's scales."""
    is_wide = getattr(getattr(x, "_scale_dtype", None), "name", "") == "kFloat8UE5M3"
    table, largest = (UE5M3_VALUES, UE5M3.max) if is_wide else (E4M3_VALUES, E4M3.max)
    fmt = replace(fmt, scale_max=float(getattr(x, "_nvfp4_e4m3_max", 0) or largest))
    given = x._amax_columnwise if columnwise else x._amax_rowwise
    if given is None:
        if not getattr(getattr(x, "_quantizer", None), "disable_second_level_scale", False):
            raise ValueError(f"this {type(x).__name__} has no amax, so its scale is unknown")
        return fmt, replace(part, table=table)
    amax = given.detach().float().reshape(-1, 1).cpu().numpy()
    if len(amax) == 1:
        whole = float(two_level(fmt, np.ones(1, np.float32), amax[0])[0])
        return fmt, replace(part, table=two_level(fmt, table, amax[0]), tensor_scale=whole)
    if len(amax) != len(part.codes):
        raise ValueError(
            f"this {type(x).__name__} has {len(amax)} amax values for {len(part.codes)} rows"
        )
    scales = two_level(fmt, table[part.scales.cpu().numpy()], amax)
    return fmt, Part(part.codes, torch.from_numpy(scales).to(part.codes.device))
