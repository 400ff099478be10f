"""Describes a format and a memory layout to the C++ kernels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.cpu import _native
from fpq_kernels.cpu._native import address
from fpq_kernels.elements import Element
from fpq_kernels.formats import WHOLE
from fpq_kernels.geometry import Geometry, Pair, ceil_div, swap_if
from fpq_kernels.host import HostMatrix
from fpq_kernels.recipe import Recipe
from fpq_kernels.stored import BLOCK_SIDES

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
        **_common(isa, geometry, dtype, strides),
        rule=fmt.rule,
        amax_per_row=fmt.needs_whole_rows,
        code_strides=code_strides,
        scale_strides=_scale_strides(geometry),
        scale_row_shift=row_shift,
        swizzled=geometry.scale_layout == "swizzled",
        padded_scale_bytes=_padded_scale_bytes(geometry),
    )


def weighted_plan(
    isa: str, geometry: Geometry, dtype: str, strides: tuple[int, ...], weights: NDArray[np.float32]
) -> _native.Plan:
    """For a search with a weight for each column. It holds their address: keep them alive."""
    if not _is_dense(weights, geometry.oriented[1]):
        raise ValueError("the search needs one contiguous fp32 weight for each column")
    plan = make_plan(isa, geometry, dtype, (strides[0], strides[1]))
    plan.weigh(address(weights))
    return plan


def stored_plan(isa: str, x: HostMatrix, recipe: Recipe) -> _native.Plan:
    """For `recipe.stored` beside values x. The plan holds addresses: keep the recipe alive."""
    fmt, stored = recipe.format, recipe.stored
    geometry = Geometry(fmt, x.shape, recipe.columnwise)
    common: dict[str, Any] = _common(isa, geometry, x.dtype, x.array.strides) | {
        "amax_per_row": False,
        "swizzled": False,
        "padded_scale_bytes": 0,
    }
    if isinstance(stored, HostMatrix):
        _require(stored.shape == geometry.oriented)
        plan = _native.Plan(
            **common,
            rule="fp32",
            code_strides=stored.array.strides,
            scale_strides=(0, 0),
            scale_row_shift=0,
        )
        plan.attach(address(stored.array), 0, 0, 0, stored.dtype, False)
        return plan

    assert stored is not None
    rows, cols = geometry.oriented
    table, factors = stored.table, stored.column_factors
    scale_rows = 1 if fmt.is_one_block else ceil_div(rows, stored.scale_rows)
    _require(
        stored.codes.shape == (rows, ceil_div(cols, fmt.element.codes_per_byte))
        and stored.scales.shape == (scale_rows, geometry.oriented_grid[1])
        and stored.scales.dtype == (np.float32 if table is None else np.uint8)
        and {fmt.block_rows, stored.scale_rows} <= {WHOLE, 1, *BLOCK_SIDES}
        and fmt.block_cols in (WHOLE, *BLOCK_SIDES)
        and _is_dense(table, 256)
        and _is_dense(factors, cols)
    )
    plan = _native.Plan(
        **common,
        rule="fp32" if table is None else "table",
        code_strides=stored.codes.strides,
        scale_strides=stored.scales.strides,
        scale_row_shift=_ALL_ROWS if fmt.is_one_block else stored.scale_rows.bit_length() - 1,
    )
    arrays = address(stored.codes), address(stored.scales), address(table), address(factors)
    plan.attach(*arrays, "", recipe.alone)
    return plan


def _padded_scale_bytes(geometry: Geometry) -> int:
    """The size of the scales if they have padding, which must be cleared; otherwise 0."""
    count = math.prod(geometry.scale_shape)
    return (
        0 if count == math.prod(geometry.oriented_scales) else count * geometry.format.scale_bytes
    )


def _common(isa: str, geometry: Geometry, dtype: str, strides: tuple[int, ...]) -> dict[str, Any]:
    fmt = geometry.format
    return {
        "isa": isa,
        "element": _fields(fmt.element),
        "scale_element": _fields(fmt.scale_element),
        "block": (fmt.block_rows or 1, fmt.block_cols),
        "scale_max": fmt.scale_max,
        "encode_cap": fmt.encode_cap(dtype),
        "four_over_six": fmt.four_over_six,
        "search": fmt.search,
        "hadamard_signs": fmt.hadamard_signs,
        "rht": fmt.rht,
        "stochastic": fmt.stochastic,
        "dtype": dtype,
        "shape": geometry.oriented,
        "value_strides": strides[::-1] if geometry.columnwise else strides,
    }


def _is_dense(values: NDArray[np.float32] | None, count: int) -> bool:
    return values is None or (
        values.shape == (count,) and values.dtype == np.float32 and values.flags.c_contiguous
    )


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the arrays of a stored matrix do not fit its shape and format")


def _fields(e: Element) -> tuple[int, int, int, float, int, bool]:
    return e.bits, e.mantissa_bits, e.bias, e.max, e.nan_code, e.has_inf


def _scale_strides(geometry: Geometry) -> Pair:
    if geometry.scale_layout == "swizzled":
        return 128 * geometry.padded_scales[1], 0
    item = geometry.format.scale_bytes
    return swap_if(geometry.scales_flipped, (geometry.scale_shape[-1] * item, item))
