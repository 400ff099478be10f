"""The public functions that measure a tensor. docs/api.md is their manual."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpq_kernels.arguments import (
    Call,
    checked_call,
    checked_flag,
    checked_list,
    checked_seed,
    plain_tensor,
)
from fpq_kernels.backend import Simulation
from fpq_kernels.composed import scan_of
from fpq_kernels.foreign import measuring as stored
from fpq_kernels.foreign.copies import Copy
from fpq_kernels.geometry import Geometry
from fpq_kernels.given_amax import amax_tensor
from fpq_kernels.measurement import Measurement, summarize
from fpq_kernels.recipe import Recipe
from fpq_kernels.scan import Scan
from fpq_kernels.sums import Sums


def measure(
    x: Tensor,
    format: str | None = None,
    *,
    columnwise: bool = False,
    amax: float | Tensor | None = None,
    seed: int | None = None,
    original: Tensor | None = None,
    backend: str | None = None,
) -> Measurement:
    """Scale and error metrics of `quantize` with these arguments, without building its result.

    NaN and Inf are counted in `nonfinite`, and otherwise measured as zero.

    With no format, x is a quantized tensor of torchao or Transformer Engine, and is measured as it
    is stored. It then has error metrics only against an `original`, and `columnwise` picks its
    columnwise copy.
    """
    if format is None:
        parts = stored.stored_parts(_stored_copy(x, columnwise, amax, seed), original, backend)
        sums = [scan.measure([recipe])[0] for scan, recipe in parts]
        return summarize(Sums.total(sums), original is not None)
    _require_no_original(original)
    call, simulation = _simulation(x, format, columnwise, amax, seed, backend)
    return call.backend.measure_tensors([simulation])[0]


def measure_many(
    tensors: Iterable[Tensor],
    formats: Iterable[str],
    *,
    columnwise: bool = False,
    seed: int | None = None,
    backend: str | None = None,
) -> list[list[Measurement]]:
    """`measure` of every tensor in every format, as `results[tensor][format]`.

    It waits for a GPU once, after all the work for that GPU has been queued.
    """
    tensors, formats = checked_list(tensors, "tensors"), checked_list(formats, "formats")
    work = [_simulation(x, f, columnwise, None, seed, backend) for x in tensors for f in formats]
    by_device: dict[torch.device, list[int]] = {}
    for index, (call, _) in enumerate(work):
        by_device.setdefault(call.device, []).append(index)
    found: dict[int, Measurement] = {}
    for indices in by_device.values():
        kernels = work[indices[0]][0].backend
        found.update(
            zip(indices, kernels.measure_tensors([work[n][1] for n in indices]), strict=True)
        )
    width = len(formats)
    return [[found[row * width + n] for n in range(width)] for row in range(len(tensors))]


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
    format: str | None = None,
    *,
    columnwise: bool = False,
    amax: float | Tensor | None = None,
    seed: int | None = None,
    original: Tensor | None = None,
    backend: str | None = None,
) -> Blocks:
    """The arrays behind `fpq stats --block`, for the arguments of `measure`.

    A quantized tensor's `amax` is that of its `original`. Without one it is that of its own values,
    and its `mse` is NaN.
    """
    if format is not None:
        _require_no_original(original)
        call, simulation = _simulation(x, format, columnwise, amax, seed, backend)
        has_codes = call.geometry.format.scale_bytes == 1
        return _blocks(*scan_of(call.backend, simulation), call.geometry, has_codes)
    copy = _stored_copy(x, columnwise, amax, seed)
    if not (parts := stored.stored_parts(copy, original, backend)):
        return measure_blocks(torch.empty(copy.shape), copy.format.name, columnwise=copy.columnwise)
    if len(parts) > 1 and copy.columnwise:
        raise ValueError("the blocks of a stack run down its matrices, so give them one at a time")
    geometry = Geometry(copy.format, parts[0].scan.shape, copy.columnwise)
    if len(parts) > 1 and geometry.matrix[0] % (copy.format.block_rows or math.inf):
        raise ValueError("the matrices of a stack end within a block, so give them one at a time")
    each = [_blocks(*part, geometry, copy.parts[0].table is not None) for part in parts]
    arrays: dict[str, Any] = {
        name: None if first is None else torch.cat([getattr(blocks, name) for blocks in each])
        for name, first in vars(each[0]).items()
        if name != "_geometry"
    }
    arrays["mse"] *= math.nan if original is None else 1
    return Blocks(**arrays, _geometry=replace(geometry, shape=tuple(arrays["codes"].shape)))


def _stored_copy(x: Tensor, columnwise: bool, amax: object, seed: int | None) -> Copy:
    if amax is not None or seed is not None:
        raise ValueError("amax and seed need a format: a quantized tensor is measured as it is")
    return stored.chosen_copy(x, checked_flag(columnwise, "columnwise"))


def _require_no_original(original: Tensor | None) -> None:
    if original is not None:
        raise ValueError("original is for a quantized tensor, which takes no format")


def _blocks(scan: Scan[Any], recipe: Recipe, geometry: Geometry, has_codes: bool) -> Blocks:
    recipe = scan.with_amax(recipe)
    grid = geometry.grid if geometry.block_count else (0, 0)
    scale_inv, block_amax = np.empty(grid, np.float32), np.empty(grid, np.float32)
    scale_code, error = np.empty(grid, np.uint8), np.empty(grid, np.float64)
    codes, decoded = np.empty(geometry.matrix, np.uint8), np.empty(geometry.matrix, np.float32)
    for first, window, sums in scan.blocks(recipe):
        rows = slice(first, first + len(sums.amax))
        scale_inv[rows], scale_code[rows] = sums.scale_inv, sums.scale_code
        block_amax[rows], error[rows] = sums.amax, sums.error
        codes[window], decoded[window] = scan.backend.round_trip(
            scan.window(window), recipe.for_window(*window)
        )
    return Blocks(
        scale_inv=torch.from_numpy(scale_inv),
        scale_code=torch.from_numpy(scale_code) if has_codes else None,
        amax=torch.from_numpy(block_amax),
        mse=torch.from_numpy(error / geometry.block_sizes() if error.size else error),
        codes=torch.from_numpy(codes),
        dequantized=torch.from_numpy(decoded),
        _geometry=geometry,
    )


def _simulation(
    x: Tensor,
    format: str,
    columnwise: bool,
    amax: float | Tensor | None,
    seed: int | None,
    backend: str | None,
) -> tuple[Call, Simulation]:
    x = plain_tensor(x, "x")
    call = checked_call(format, x.shape, x.dtype, x.device, columnwise, "compact", backend)
    return call, Simulation(x, call.geometry, amax_tensor(amax, call), checked_seed(seed))
