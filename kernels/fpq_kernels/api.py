"""The functional API. docs/api.md is its manual."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fpq_kernels.arguments import (
    Call,
    allocate,
    checked_amax,
    checked_out,
    checked_seed,
    checked_stored,
    implied_shape,
    plain_tensor,
    prepare,
)
from fpq_kernels.formats import parse_format
from fpq_kernels.geometry import Geometry
from fpq_kernels.measurement import Measurement, summarize
from fpq_kernels.recipe import Recipe
from fpq_kernels.scan import Scan


def quantize(
    x: Tensor,
    format: str,
    *,
    columnwise: bool = False,
    scale_layout: str = "compact",
    amax: float | Tensor | None = None,
    seed: int | None = None,
    out: Sequence[Tensor] | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes x, viewed as a matrix by flattening its leading axes.

    Args:
        x: bf16, fp16 or fp32, of any shape and strides.
        format: `NAME[:OPTION...]`, such as `"mxfp8"` or `"nvfp4:2d"`.
        columnwise: Blocks run down the columns.
        scale_layout: `"compact"`, `"padded"` or `"swizzled"`.
        amax: Fixes the tensor scale. Formats without one refuse it.
        seed: For stochastic rounding. None means 0.
        out: An earlier call's results, to be overwritten.
        backend: By default, the fastest for x's device.

    Returns:
        data, scale_inv and amax: the one scaled with, or else the observed one.
    """
    if is_dynamo_compiling():
        from fpq_kernels import tracing

        return tracing.quantize(x, format, columnwise, scale_layout, amax, seed, out, backend)
    x = plain_tensor(x, "x")
    call = prepare(format, x.shape, x.dtype, x.device, columnwise, scale_layout, backend)
    seed = 0 if seed is None else checked_seed(seed)
    results = allocate(call) if out is None else checked_out(out, call)
    if amax is not None:
        amax = checked_amax(amax, call)
        if isinstance(amax, Tensor):
            _store_amax(amax, results[2])
        else:
            results[2].fill_(amax)
    call.backend.quantize(x, call.geometry, results, amax is not None, seed)
    return results


def dequantize(
    data: Tensor,
    scale_inv: Tensor,
    amax: float | Tensor | None,
    format: str,
    *,
    columnwise: bool = False,
    scale_layout: str = "compact",
    shape: Sequence[int] | None = None,
    dtype: torch.dtype = torch.float32,
    backend: str | None = None,
) -> Tensor:
    """Decodes the results of `quantize`, undoing any transpose and Hadamard transform.

    `shape` is that of the original. It is needed where the data does not tell it: an odd number of
    FP4 codes to a row, or leading axes that a transpose flattened. Only NVFP4 reads `amax`.
    """
    if is_dynamo_compiling():
        from fpq_kernels import tracing

        how = columnwise, scale_layout, shape, dtype, backend
        return tracing.dequantize(data, scale_inv, amax, format, *how)
    data, scale_inv = plain_tensor(data, "data"), plain_tensor(scale_inv, "scale_inv")
    if shape is None:
        shape = implied_shape(data, parse_format(format), columnwise)
    if any(size < 0 for size in shape):
        raise ValueError(f"shape must have no negative sizes, not {list(shape)}")
    call = prepare(format, tuple(shape), dtype, data.device, columnwise, scale_layout, backend)
    stored = checked_stored(data, scale_inv, amax, call)
    out = torch.empty(call.geometry.shape, dtype=dtype, device=call.device)
    call.backend.dequantize(stored, call.geometry, out)
    return out


def measure(
    x: Tensor,
    format: str,
    *,
    columnwise: bool = False,
    amax: float | Tensor | None = None,
    seed: int | None = None,
    backend: str | None = None,
) -> Measurement:
    """Scale and error metrics of `quantize` with these arguments, without building its result.

    NaN and Inf are counted in `nonfinite`, and otherwise measured as zero.
    """
    _, scan, recipe = _scan(x, format, columnwise, amax, seed, backend)
    return summarize(scan.measure([recipe])[0])


@dataclass(frozen=True, eq=False, kw_only=True)
class Blocks:
    """Every block of a tensor, on the CPU.

    The first four arrays have an entry for each block, arranged as `quantize` arranges compact
    scales (but one entry for each tile). The last two have the shape of the matrix.
    """

    #: The whole multiplier from code to value, tensor scale included.
    scale_inv: Tensor
    #: The stored scale byte. None if the scales are fp32.
    scale_code: Tensor | None
    amax: Tensor
    mse: Tensor
    #: One code to a byte.
    codes: Tensor
    dequantized: Tensor
    _geometry: Geometry = field(repr=False)

    def span(self, index: int) -> tuple[slice, slice]:
        """The rows and columns of a block in the matrix. `index` is row-major over the grid."""
        return self._geometry.span(int(index))


def measure_blocks(
    x: Tensor,
    format: str,
    *,
    columnwise: bool = False,
    amax: float | Tensor | None = None,
    seed: int | None = None,
    backend: str | None = None,
) -> Blocks:
    """The arrays behind `fpq stats --block`. NaN and Inf are taken as zero, as in `measure`."""
    call, scan, recipe = _scan(x, format, columnwise, amax, seed, backend)
    geometry = call.geometry
    recipe = scan.with_amax(recipe)
    grid = geometry.grid if geometry.block_count else (0, 0)
    scale_inv, block_amax = np.empty(grid, np.float32), np.empty(grid, np.float32)
    scale_code, error = np.empty(grid, np.uint8), np.empty(grid, np.float64)
    codes, decoded = np.empty(geometry.matrix, np.uint8), np.empty(geometry.matrix, np.float32)
    for first, window, sums in scan.blocks(recipe):
        rows = slice(first, first + len(sums.amax))
        scale_inv[rows], scale_code[rows] = sums.scale_inv, sums.scale_code
        block_amax[rows], error[rows] = sums.amax, sums.error
        codes[window], decoded[window] = call.backend.round_trip(
            scan.window(window), recipe.for_window(*window)
        )
    has_codes = geometry.format.scale_dtype != "float32"
    return Blocks(
        scale_inv=torch.from_numpy(scale_inv),
        scale_code=torch.from_numpy(scale_code) if has_codes else None,
        amax=torch.from_numpy(block_amax),
        mse=torch.from_numpy(error / geometry.block_sizes() if error.size else error),
        codes=torch.from_numpy(codes),
        dequantized=torch.from_numpy(decoded),
        _geometry=geometry,
    )


def _store_amax(amax: Tensor, result: Tensor) -> None:
    """Neither waits for a GPU nor, from fp32 on the same device, allocates."""
    if amax.device == result.device:
        torch.abs(amax.expand(result.shape), out=result)
    else:
        result.copy_(amax.abs(), non_blocking=not result.is_cpu)


def _scan(
    x: Tensor,
    format: str,
    columnwise: bool,
    amax: float | Tensor | None,
    seed: int | None,
    backend: str | None,
) -> tuple[Call, Scan[Any], Recipe]:
    x = plain_tensor(x, "x")
    call = prepare(format, x.shape, x.dtype, x.device, columnwise, "compact", backend)
    geometry, kernels = call.geometry, call.backend
    fixed = None
    if amax is not None:
        given = torch.as_tensor(checked_amax(amax, call), dtype=torch.float32).cpu().abs()
        fixed = given.expand(geometry.amax_shape).contiguous().numpy()
    matrix = x.detach().reshape(geometry.matrix)
    scan = Scan(
        kernels, geometry.matrix, lambda w: kernels.from_tensor(matrix[w]), kernels.max_items
    )
    return call, scan, Recipe(geometry.format, geometry.columnwise, checked_seed(seed), fixed)
