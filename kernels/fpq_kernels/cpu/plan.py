"""Describes a format and a memory layout to the C++ kernels."""

import math

from fpq_kernels.cpu import _native
from fpq_kernels.elements import E4M3, Element
from fpq_kernels.geometry import Geometry, Pair, ceil_div, swap_if

# So large a shift sends every row to the one scale.
_ALL_ROWS = 62


def make_plan(isa: str, geometry: Geometry, dtype: str, strides: Pair) -> _native.Plan:
    """`strides` are those of the unoriented matrix, in bytes. Data and scales are contiguous."""
    fmt = geometry.format
    rows, cols = geometry.oriented
    if geometry.upright:
        code_strides = 1, rows
    else:
        code_strides = ceil_div(cols, fmt.element.codes_per_byte), 1
    row_shift = 0
    if fmt.scale_dtype == "float32":
        row_shift = _ALL_ROWS if fmt.is_one_block else fmt.block_rows.bit_length() - 1
    return _native.Plan(
        isa=isa,
        element=_fields(fmt.element),
        scale_element=_fields(E4M3),
        rule=fmt.rule,
        block=(fmt.block_rows or 1, fmt.block_cols),
        scale_max=fmt.scale_max,
        encode_cap=fmt.encode_cap(dtype),
        four_over_six=fmt.four_over_six,
        rht=fmt.rht,
        stochastic=fmt.stochastic,
        amax_per_row=fmt.needs_whole_rows,
        dtype=dtype,
        shape=(rows, cols),
        value_strides=swap_if(geometry.columnwise, strides),
        code_strides=code_strides,
        scale_strides=_scale_strides(geometry),
        scale_row_shift=row_shift,
        swizzled=geometry.scale_layout == "swizzled",
    )


def padded_scale_bytes(geometry: Geometry) -> int:
    """The size of the scales if they have padding, which must be cleared; otherwise 0."""
    count = math.prod(geometry.scale_shape)
    return (
        0 if count == math.prod(geometry.oriented_scales) else count * geometry.format.scale_bytes
    )


def _fields(e: Element) -> tuple[int, int, int, float, int, bool]:
    return e.bits, e.mantissa_bits, e.bias, e.max, e.nan_code, e.has_inf


def _scale_strides(geometry: Geometry) -> Pair:
    if geometry.scale_layout == "swizzled":
        return 128 * geometry.padded_scales[1], 0
    item = geometry.format.scale_bytes
    return swap_if(geometry.scales_flipped, (geometry.scale_shape[-1] * item, item))
