"""Runs the Triton kernels on CUDA tensors, and the reference for what they do not cover."""

import math
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.formats import Format
from fpq_kernels.geometry import Geometry, Pair, Window, swap_if
from fpq_kernels.gpu import plans, totals
from fpq_kernels.gpu.launch import Job, architecture
from fpq_kernels.gpu.plans import Memory
from fpq_kernels.gpu.spec import VECTOR_BYTES
from fpq_kernels.recipe import Recipe
from fpq_kernels.reference.backend import ReferenceBackend
from fpq_kernels.scan import bands
from fpq_kernels.stored import StoredMatrix
from fpq_kernels.sums import BlockSums, Sums, ValueSums

Launch = Callable[..., None]


class TritonBackend(ReferenceBackend):
    name = "triton"
    max_items = 1 << 28

    def __init__(self, device: str = "cuda", threads: int | None = None) -> None:
        super().__init__(device, threads)

    def has_kernels(self, fmt: Format) -> bool:
        """Whether the format runs as Triton kernels on this device, not through the reference."""
        if not plans.has_kernels(fmt):
            return False
        return architecture(torch.empty(0, device=self.device).get_device()) is not None

    def quantize(
        self,
        x: Tensor,
        geometry: Geometry,
        out: tuple[Tensor, Tensor, Tensor],
        amax_given: bool,
        seed: int,
    ) -> None:
        if x.is_contiguous():
            strides = None
        else:
            x = x.detach().reshape(geometry.matrix)
            strides = x.stride()
        values, data = x.data_ptr(), out[0].data_ptr()
        scales, amax = out[1].data_ptr(), out[2].data_ptr()
        aligned = not (values | data) % VECTOR_BYTES
        launch = _quantizer(geometry, x.dtype, strides, aligned, amax_given, x.get_device())
        if launch is None:
            super().quantize(x, geometry, out, amax_given, seed)
        elif values and data and scales and amax:
            launch(values, data, scales, amax)
        else:
            raise _no_memory()

    def dequantize(
        self, stored: tuple[Tensor, Tensor, Tensor | None], geometry: Geometry, out: Tensor
    ) -> None:
        data, scales, amax = stored
        aligned = not (out.data_ptr() | data.data_ptr()) % VECTOR_BYTES
        launch = _dequantizer(geometry, out.dtype, aligned, out.get_device())
        if launch is None:
            super().dequantize(stored, geometry, out)
        else:
            launch(*map(_address, (out, data, scales)), 0 if amax is None else _address(amax))

    def describe(self, x: Tensor) -> ValueSums:
        arch = architecture(x.get_device())
        if arch is None or x.numel() == 0:
            parts = (x[window] for window in bands(_shape(x), ReferenceBackend.max_items))
            return sum(map(super().describe, parts), ValueSums())
        job = plans.describe(_shape(x), _memory(x), arch)
        partials = _partials(x, job, totals.VALUE_FIELD_COUNT)
        job.on(x.get_device())(_address(x), partials.data_ptr())
        return totals.value_sums(partials)

    def amax(self, x: Tensor, recipe: Recipe) -> NDArray[np.float32]:
        fmt, device = recipe.format, x.get_device()
        arch = architecture(device)
        if arch is None or fmt.rht or fmt.row_scaled or x.numel() == 0:
            find = super().amax
            parts = np.concatenate([find(*part) for part in _parts(x, recipe)])
            return parts if fmt.row_scaled else parts.max(keepdims=True)
        found = x.new_zeros(1, dtype=torch.float32)
        plans.find_amax(_shape(x), _memory(x), arch).on(device)(_address(x), found.data_ptr())
        amax = found.item()
        # The kernel serves `quantize` too, for which Inf is a magnitude like any other.
        return np.array([amax if math.isfinite(amax) else self.describe(x).amax], np.float32)

    def measure(self, x: Tensor, recipe: Recipe) -> Sums:
        recipe = self._with_amax(x, recipe)
        fmt, device = recipe.format, x.get_device()
        arch = architecture(device)
        covered = recipe.stored is None and plans.has_kernels(fmt) and x.numel() > 0
        if arch is None or not covered:
            measure = super().measure
            return sum((measure(*part) for part in _parts(x, recipe)), Sums())

        geometry = Geometry(fmt, _shape(x), recipe.columnwise)
        amax = recipe.amax if fmt.has_tensor_scale else None
        tensor = (0.0, 0.0) if amax is None else (float(amax[0]), plans.to_full_range(fmt, amax))
        codes = x.new_empty(math.prod(geometry.oriented_scales), dtype=torch.uint8)
        # Called unaligned, the same memory gets the strided kernel, which is right for any input.
        for memory in (_memory(x), replace(_memory(x), aligned=False)):
            job = plans.measure(geometry, memory, arch)
            partials = _partials(x, job, len(totals.ERROR_FIELDS))
            addresses = _address(x), codes.data_ptr(), partials.data_ptr()
            job.on(device)(*addresses, *tensor)
            found = totals.error_totals(partials)
            if not job.spec.aligned or totals.fp32_sufficed(found, geometry):
                break
        return totals.error_sums(found, codes, geometry, amax)

    def block_sums(self, x: Tensor, recipe: Recipe) -> BlockSums:
        block_sums = super().block_sums
        parts = [block_sums(*part) for part in _parts(x, self._with_amax(x, recipe))]
        names = (field.name for field in fields(BlockSums))
        return BlockSums(*(np.concatenate([getattr(p, name) for p in parts]) for name in names))

    def round_trip(
        self, x: Tensor, recipe: Recipe
    ) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        round_trip, axis = super().round_trip, int(recipe.columnwise)
        parts = [round_trip(*part) for part in _parts(x, self._with_amax(x, recipe))]
        codes, values = zip(*parts, strict=True)
        return np.concatenate(codes, axis), np.concatenate(values, axis)

    def decode(self, recipe: Recipe) -> Tensor:
        assert isinstance(recipe.stored, StoredMatrix)
        shape = swap_if(recipe.columnwise, (len(recipe.stored.codes), recipe.stored.cols))
        values = torch.empty(shape, dtype=torch.float32, device=self.device)
        for window, part in _bands(shape, recipe):
            values[window] = super().decode(part)
        return values

    def _with_amax(self, x: Tensor, recipe: Recipe) -> Recipe:
        """Fixes the tensor scale, which neither a tile nor a part can find by itself."""
        if recipe.format.has_one_amax and recipe.amax is None and recipe.stored is None:
            return replace(recipe, amax=self.amax(x, recipe))
        return recipe


@lru_cache(maxsize=4096)
def _quantizer(
    geometry: Geometry,
    dtype: torch.dtype,
    strides: Pair | None,
    aligned: bool,
    amax_given: bool,
    device: int,
) -> Launch | None:
    """A function of the four addresses. None if the reference must run."""
    arch = architecture(device)
    if arch is None or not plans.has_kernels(geometry.format) or 0 in geometry.matrix:
        return None
    memory = Memory(dtype, strides or (geometry.matrix[1], 1), aligned)
    job, one_tile = plans.quantize(geometry, memory, arch, amax_given)
    quantize = job.on(device)
    if amax_given or one_tile:
        return quantize

    clear = plans.clear_amax(arch).on(device)
    find = plans.find_amax(geometry.matrix, memory, arch).on(device) if job.spec.two_level else None

    def launch(x: int, data: int, scales: int, amax: int) -> None:
        clear(amax)
        if find is not None:
            find(x, amax)
        quantize(x, data, scales, amax)

    return launch


@lru_cache(maxsize=4096)
def _dequantizer(
    geometry: Geometry, dtype: torch.dtype, aligned: bool, device: int
) -> Launch | None:
    arch = architecture(device)
    if arch is None or not plans.has_kernels(geometry.format) or 0 in geometry.matrix:
        return None
    memory = Memory(dtype, (geometry.matrix[1], 1), aligned)
    return plans.dequantize(geometry, memory, arch).on(device)


def _parts(x: Tensor, recipe: Recipe) -> Iterator[tuple[Tensor, Recipe]]:
    return ((x[window], part) for window, part in _bands(_shape(x), recipe))


def _bands(shape: Pair, recipe: Recipe) -> Iterator[tuple[Window, Recipe]]:
    """Bands of whole oriented rows, small enough for the reference's temporaries."""
    windows = bands(shape, ReferenceBackend.max_items, recipe.columnwise)
    if len(windows) <= 1 or (recipe.stored is not None and recipe.source is None):
        yield (slice(None), slice(None)), recipe
        return
    top, left = swap_if(recipe.columnwise, recipe.origin)
    for rows, cols in windows:
        # The source and the noise go by place in the whole matrix, but the amax by place in x.
        whole = slice(top + rows.start, top + rows.stop), slice(left + cols.start, left + cols.stop)
        amax = replace(recipe, source=None).for_window(rows, cols).amax
        yield (rows, cols), replace(replace(recipe, amax=None).for_window(*whole), amax=amax)


def _shape(x: Tensor) -> Pair:
    return x.shape[0], x.shape[1]


def _memory(x: Tensor) -> Memory:
    return Memory(x.dtype, (x.stride(0), x.stride(1)), x.data_ptr() % VECTOR_BYTES == 0)


def _partials(x: Tensor, job: Job, width: int) -> Tensor:
    return x.new_empty((job.programs, width), dtype=torch.float64)


def _address(x: Tensor) -> int:
    if address := x.data_ptr():
        return address
    raise _no_memory()


def _no_memory() -> ValueError:
    """On a GPU, a kernel that follows a null address ends every later call too."""
    return ValueError("a tensor has a shape but no memory: its storage was freed")
