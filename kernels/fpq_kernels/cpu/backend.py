"""Runs the C++ kernels on tensors and on numpy arrays."""

import sys
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.backend import BackendError
from fpq_kernels.composed import ComposedCalls
from fpq_kernels.cpu import _native
from fpq_kernels.cpu.plan import address, make_plan, padded_scale_bytes, stored_plan
from fpq_kernels.cpu.scales import free_scale_sums
from fpq_kernels.cpu.threads import default_threads
from fpq_kernels.elements import dtype_name
from fpq_kernels.formats import Format
from fpq_kernels.geometry import Geometry, Pair, swap_if
from fpq_kernels.host import HostMatrix
from fpq_kernels.recipe import Recipe, random_key
from fpq_kernels.scale_tables import scale_table, tensor_scale
from fpq_kernels.stored import StoredMatrix
from fpq_kernels.sums import BlockSums, ErrorSums, Moments, ScaleSums, Sums, ValueSums

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class CpuBackend(ComposedCalls):
    name = "cpu"
    max_items = sys.maxsize

    def __init__(self, isa: str | None = None, threads: int | None = None) -> None:
        available = _native.instruction_sets()
        if isa is not None and isa not in available:
            raise BackendError(f"FPQ_ISA is {isa!r}, but this CPU runs: {', '.join(available)}.")
        self.isa = isa or available[0]
        self.threads = threads or default_threads()

    def has_kernels(self, fmt: Format) -> bool:
        return True

    def quantize(
        self,
        x: "Tensor",
        geometry: Geometry,
        out: "tuple[Tensor, Tensor, Tensor]",
        amax_given: bool,
        seed: int,
    ) -> None:
        if len(geometry.shape) != 2:
            x = x.detach().reshape(geometry.matrix)
        plan, clear_bytes = _tensor_plan(self.isa, geometry, x.dtype, x.stride())
        data, scales, amax = out
        key = random_key(seed) if geometry.format.stochastic else 0
        plan.quantize(
            x.data_ptr() or _no_memory(x),
            data.data_ptr() or _no_memory(data),
            scales.data_ptr() or _no_memory(scales),
            amax.data_ptr() or _no_memory(amax),
            amax_given,
            clear_bytes,
            key,
            0,
            0,
            self.threads,
        )
        if 0 in geometry.matrix and geometry.format.scale_dtype == "float32":
            # No element, so no kernel, has written the scale of a whole row or tensor.
            scales.fill_(tensor_scale(geometry.format, amax.numpy()) or 1.0)

    def dequantize(
        self, stored: "tuple[Tensor, Tensor, Tensor | None]", geometry: Geometry, out: "Tensor"
    ) -> None:
        plan, _ = _tensor_plan(self.isa, geometry, out.dtype, (geometry.matrix[1], 1))
        data, scales, amax = (0 if t is None else t.data_ptr() or _no_memory(t) for t in stored)
        plan.dequantize(out.data_ptr(), data, scales, amax, self.threads)

    def from_tensor(self, x: "Tensor") -> HostMatrix:
        import torch

        items = x.view(torch.int16) if x.dtype is torch.bfloat16 else x
        _ = x.data_ptr() or _no_memory(x)
        return HostMatrix(items.numpy(), dtype_name(x.dtype))

    def from_host(self, x: HostMatrix) -> HostMatrix:
        return x

    def to_host(self, x: HostMatrix) -> HostMatrix:
        return x

    def describe(self, x: HostMatrix) -> ValueSums:
        dense = x.array.ravel(order="K")
        s = _native.describe(self.isa, address(dense), dense.size, x.dtype, self.threads)
        moments = Moments(s.count, s.mean, s.m2, s.m3, s.m4)
        return ValueSums(moments, s.nonfinite, s.l1, s.min, s.max, s.least)

    def amax(self, x: HostMatrix, recipe: Recipe) -> NDArray[np.float32]:
        geometry, plan = self._plan(x, recipe)
        amax = np.empty(geometry.amax_shape, np.float32)
        plan.find_amax(address(x.array), address(amax), self.threads)
        return amax

    def measure(self, x: HostMatrix, recipe: Recipe) -> Sums:
        fmt = recipe.format
        geometry, plan = self._plan(x, recipe)
        amax = self._scaling_amax(x, recipe)
        found, histogram = self._measure(plan, x, recipe, amax, [0] * 6)
        if isinstance(stored := recipe.stored, StoredMatrix):
            table, global_scale = stored.table, stored.tensor_scale
        else:
            by_code = stored is None and not (fmt.has_free_scales or fmt.is_one_block)
            table = scale_table(fmt, amax) if by_code else None
            global_scale = tensor_scale(fmt, amax)
        if table is None:
            scales = free_scale_sums(found, histogram)
        else:
            codes = histogram.nonzero()[0]
            scales = ScaleSums.of(np.abs(table[codes]), histogram[codes], binned=False)
        return Sums(
            ErrorSums(
                count=x.array.size,
                nonfinite=max(found.nonfinite, found.nonfinite_decoded),
                xx=found.xx,
                xq=found.xq,
                qq=found.qq,
                error=found.error,
                block_ratio=found.block_ratio,
                held_blocks=found.held_blocks,
                underflow=found.underflow,
                overflow=found.overflow,
                max_error=found.max_error,
                amax=found.amax,
            ),
            replace(
                scales,
                block_count=geometry.oriented[0] if fmt.is_one_block else geometry.block_count,
                flushed_blocks=found.flushed_blocks,
                global_scale=global_scale,
            ),
        )

    def block_sums(self, x: HostMatrix, recipe: Recipe) -> BlockSums:
        geometry, plan = self._plan(x, recipe)
        grid = (geometry.oriented[0], 1) if recipe.format.is_one_block else geometry.oriented_grid
        scale_inv, amax, least = (np.empty(grid, np.float32) for _ in range(3))
        code, error, signal = np.empty(grid, np.uint8), np.empty(grid), np.empty(grid)
        addresses = [address(array) for array in (scale_inv, amax, least, code, error, signal)]
        self._measure(plan, x, recipe, self._scaling_amax(x, recipe), addresses)
        return BlockSums(scale_inv, code, amax, least, error, signal)

    def round_trip(
        self, x: HostMatrix, recipe: Recipe
    ) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        if isinstance(stored := recipe.stored, StoredMatrix):
            codes = _unpacked(stored.codes, recipe.format, stored.cols)
            return codes.T if recipe.columnwise else codes, self.decode(recipe).array
        if self.describe(x).nonfinite:
            x = HostMatrix(np.where(np.isfinite(x.to_float32()), x.array, 0), x.dtype)
        geometry, _ = self._plan(x, recipe)
        data, scales, amax = self.encode(x, recipe)
        decoded = np.empty(x.shape, np.float32)
        _, decoding = self._plan(HostMatrix(decoded, "float32"), recipe)
        results = address(data), address(scales), address(amax)
        decoding.dequantize(address(decoded), *results, self.threads)
        codes = _unpacked(data, recipe.format, geometry.oriented[1])
        return codes.T if geometry.transposed else codes, decoded

    def encode(
        self, x: HostMatrix, recipe: Recipe
    ) -> tuple[NDArray[np.uint8], NDArray[np.uint8], NDArray[np.float32]]:
        """`quantize` without torch: the bytes of the data and of compact scales, and the amax."""
        fmt = recipe.format
        geometry, plan = self._plan(x, recipe)
        given = self._scaling_amax(x, recipe)
        amax = np.empty(1, np.float32) if given is None else given
        data = np.empty(geometry.data_shape, np.uint8)
        scales = np.empty((*geometry.scale_shape, fmt.scale_bytes), np.uint8)
        results = address(data), address(scales), address(amax)
        noise = random_key(recipe.seed), *recipe.origin
        plan.quantize(address(x.array), *results, given is not None, 0, *noise, self.threads)
        return data, scales, amax

    def decode(self, recipe: Recipe) -> HostMatrix:
        stored = recipe.stored
        assert isinstance(stored, StoredMatrix)
        shape = swap_if(recipe.columnwise, (len(stored.codes), stored.cols))
        out = HostMatrix(np.empty(shape, np.float32), "float32")
        stored_plan(self.isa, out, recipe).dequantize(
            address(out.array), address(stored.codes), address(stored.scales), 0, self.threads
        )
        return out

    def _plan(self, x: HostMatrix, recipe: Recipe) -> tuple[Geometry, _native.Plan]:
        if recipe.stored is not None:
            return Geometry(recipe.format, x.shape, recipe.columnwise), stored_plan(
                self.isa, x, recipe
            )
        return _array_plan(
            self.isa, recipe.format, recipe.columnwise, x.shape, x.dtype, x.array.strides
        )

    def _scaling_amax(self, x: HostMatrix, recipe: Recipe) -> NDArray[np.float32] | None:
        if recipe.stored is not None or not recipe.format.has_tensor_scale:
            return None
        return self.amax(x, recipe) if recipe.amax is None else recipe.amax

    def _measure(
        self,
        plan: _native.Plan,
        x: HostMatrix,
        recipe: Recipe,
        amax: NDArray[np.float32] | None,
        blocks: list[int],
    ) -> tuple[_native.ErrorSums, NDArray[np.uint64]]:
        histogram = np.zeros(_native.HISTOGRAM_BINS, np.uint64)
        found = plan.measure(
            address(x.array),
            address(amax),
            address(histogram),
            blocks,
            random_key(recipe.seed),
            *recipe.origin,
            self.threads,
        )
        return found, histogram


@lru_cache(maxsize=4096)
def _tensor_plan(
    isa: str, geometry: Geometry, dtype: "torch.dtype", strides: Pair
) -> tuple[_native.Plan, int]:
    in_bytes = strides[0] * dtype.itemsize, strides[1] * dtype.itemsize
    return make_plan(isa, geometry, dtype_name(dtype), in_bytes), padded_scale_bytes(geometry)


@lru_cache(maxsize=1024)
def _array_plan(
    isa: str, fmt: Format, columnwise: bool, shape: Pair, dtype: str, strides: Pair
) -> tuple[Geometry, _native.Plan]:
    geometry = Geometry(fmt, shape, columnwise)
    return geometry, make_plan(isa, geometry, dtype, strides)


def _unpacked(data: NDArray[np.uint8], fmt: Format, cols: int) -> NDArray[np.uint8]:
    if fmt.element.codes_per_byte == 1:
        return data
    # As little-endian pairs of bytes, each with one code.
    wide = data.astype("<u2", order="C")
    return np.asarray((wide | wide << 4) & 0x0F0F).view(np.uint8)[:, :cols]


def _no_memory(x: "Tensor") -> int:
    """A null address is right for an empty tensor, and otherwise means that it was freed."""
    if x.numel():
        raise ValueError("a tensor has a shape but no memory: its storage was freed")
    return 0
