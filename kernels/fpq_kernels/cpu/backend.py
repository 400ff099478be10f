"""The CPU back end: runs the C++ kernels on tensors, and through its base class on arrays."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from fpq_kernels.backend import Results, Simulation, Target
from fpq_kernels.composed import ComposedCalls
from fpq_kernels.cpu import _native
from fpq_kernels.cpu.arrays import NO_NOISE, ArrayKernels
from fpq_kernels.cpu.plan import make_plan, weighted_plan
from fpq_kernels.cpu.scales import sums_of
from fpq_kernels.elements import dtype_name
from fpq_kernels.formats import Format
from fpq_kernels.geometry import Geometry, swap_if
from fpq_kernels.host import HostMatrix
from fpq_kernels.measurement import Measurement, summarize
from fpq_kernels.recipe import Seed, random_key
from fpq_kernels.scale_tables import tensor_scale
from fpq_kernels.sums import Sums

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class CpuBackend(ArrayKernels, ComposedCalls):
    """The back end that runs the C++ kernels."""

    name = "cpu"
    max_items = sys.maxsize

    def has_kernels(self, fmt: Format) -> bool:
        return True

    def quantize(
        self, x: "Tensor", geometry: Geometry, out: Results, amax_given: bool, seed: Seed
    ) -> None:
        # This is written out, with no helper called, since each call would show on a small tensor.
        if len(geometry.shape) != 2:
            x = _as_matrix(x, geometry)
        data, scales, amax = out
        _tensor_plan(self.isa, geometry, x.dtype, x.stride()).quantize(
            x.data_ptr() or _no_memory(x),
            data.data_ptr() or _no_memory(data),
            scales.data_ptr() or _no_memory(scales),
            amax.data_ptr() or _no_memory(amax),
            amax_given,
            (random_key(seed), 0, 0) if geometry.format.stochastic else NO_NOISE,
            self.threads,
        )
        if not geometry.block_count and geometry.format.scale_dtype == "float32":
            # No element, so no kernel, has written the scale of a whole row or tensor.
            scales.fill_(tensor_scale(geometry.format, amax.numpy()) or 1.0)

    def quantize_weighted(
        self, x: "Tensor", geometry: Geometry, out: Results, amax_given: bool, weights: "Tensor"
    ) -> None:
        x = _as_matrix(x, geometry)
        strides = x.stride(0) * x.itemsize, x.stride(1) * x.itemsize
        plan = weighted_plan(self.isa, geometry, dtype_name(x.dtype), strides, weights.numpy())
        data, scales, amax = map(_address, out)
        plan.quantize(_address(x), data, scales, amax, amax_given, NO_NOISE, self.threads)

    def compensate(
        self, columns: "Tensor", geometry: Geometry, out: Results, spread: "Tensor"
    ) -> None:
        addresses = map(_address, (columns, *out, spread))
        values, codes, scales, amax, factors = addresses
        plan = self._plan_for(columns.T, geometry)
        plan.compensate(values, codes, scales, amax, factors, self.threads)

    def quantize_both(self, x: "Tensor", targets: Sequence[Target[Geometry]], seed: Seed) -> None:
        if not x.numel():
            super().quantize_both(x, targets, seed)
            return
        x = _as_matrix(x, targets[0].geometry)
        rowwise, columnwise = (self._plan_for(x, target.geometry) for target in targets)
        rows, columns = (
            (_address(data), _address(scales), _address(amax), given)
            for _, (data, scales, amax), given in targets
        )
        noise = random_key(seed), 0, 0
        rowwise.quantize_both(columnwise, _address(x), rows, columns, noise, self.threads)

    def fake_quantize(
        self, x: "Tensor", geometry: Geometry, out: "Tensor", amax: "Tensor | None", seed: Seed
    ) -> None:
        x = _as_matrix(x, geometry)
        strides = swap_if(geometry.columnwise, (geometry.matrix[1] * x.itemsize, x.itemsize))
        self._plan_for(x, geometry).fake_quantize(
            _address(x),
            _address(out),
            strides,
            _address(amax),
            (random_key(seed), 0, 0),
            self.threads,
        )

    def measure_tensors(self, simulations: Sequence[Simulation]) -> list[Measurement]:
        return [summarize(self._sums(*simulation)) for simulation in simulations]

    def dequantize(
        self, stored: "tuple[Tensor, Tensor, Tensor | None]", geometry: Geometry, out: "Tensor"
    ) -> None:
        plan = _tensor_plan(self.isa, geometry, out.dtype, (geometry.matrix[1], 1))
        data, scales, amax = map(_address, stored)
        plan.dequantize(out.data_ptr(), data, scales, amax, self.threads)

    def from_tensor(self, x: "Tensor") -> HostMatrix:
        import torch

        items = x.view(torch.int16) if x.dtype is torch.bfloat16 else x
        _address(x)
        # `Tensor.numpy` would forbid resizing the storage ever after, which FSDP needs to do.
        return HostMatrix(np.from_dlpack(items.detach()), dtype_name(x.dtype))

    def _sums(self, x: "Tensor", geometry: Geometry, amax: "Tensor | None", seed: Seed) -> Sums:
        if not geometry.block_count:
            return Sums()
        x, fmt = _as_matrix(x, geometry), geometry.format
        noise = (random_key(seed), 0, 0) if fmt.stochastic else NO_NOISE
        found = self._plan_for(x, geometry).measure(
            _address(x), _address(amax), noise, self.threads
        )
        sums = sums_of(found, geometry, None)
        return sums.as_one_block() if fmt.is_one_block else sums

    def _plan_for(self, matrix: "Tensor", geometry: Geometry) -> _native.Plan:
        return _tensor_plan(self.isa, geometry, matrix.dtype, matrix.stride())


@lru_cache(maxsize=4096)
def _tensor_plan(
    isa: str, geometry: Geometry, dtype: "torch.dtype", strides: tuple[int, ...]
) -> _native.Plan:
    in_bytes = strides[0] * dtype.itemsize, strides[1] * dtype.itemsize
    return make_plan(isa, geometry, dtype_name(dtype), in_bytes)


def _as_matrix(x: "Tensor", geometry: Geometry) -> "Tensor":
    return x if len(geometry.shape) == 2 else x.detach().reshape(geometry.matrix)


def _address(x: "Tensor | None") -> int:
    return 0 if x is None else x.data_ptr() or _no_memory(x)


def _no_memory(x: "Tensor") -> int:
    """A null address is right for an empty tensor, and otherwise means that it was freed."""
    if x.numel():
        raise ValueError("a tensor has a shape but no memory: its storage was freed")
    return 0
