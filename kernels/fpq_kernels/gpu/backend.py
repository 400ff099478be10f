"""Runs the Triton kernels on CUDA tensors, and the reference for what they do not cover."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.backend import Results, Simulation, Stored, Target
from fpq_kernels.formats import Format
from fpq_kernels.geometry import Geometry, Pair, Window, swap_if
from fpq_kernels.gpu import operands, plans, support
from fpq_kernels.gpu.blocks import list_blocks, round_trip
from fpq_kernels.gpu.launch import architecture, cached
from fpq_kernels.gpu.operands import (
    NO_NOISE,
    StoredOnDevice,
    address,
    geometry_for,
    memory_of,
    noise_of,
)
from fpq_kernels.gpu.parameters import Buffers
from fpq_kernels.gpu.quantizing import dequantize_squares, find_amax, quantize_squares, quantizer
from fpq_kernels.gpu.queue import Queue, Request
from fpq_kernels.gpu.spec import VECTOR_BYTES
from fpq_kernels.gpu.tiling import Memory
from fpq_kernels.groups import GroupedGeometry
from fpq_kernels.measurement import Measurement, summarize
from fpq_kernels.recipe import Recipe, Seed
from fpq_kernels.reference.backend import ReferenceBackend
from fpq_kernels.scan import bands
from fpq_kernels.stored import StoredMatrix
from fpq_kernels.sums import BlockSums, Sums, ValueSums


class TritonBackend(ReferenceBackend):
    name = "triton"
    max_items = 1 << 28

    def __init__(self, device: str = "cuda", threads: int | None = None) -> None:
        super().__init__(device, threads)

    def has_kernels(self, fmt: Format) -> bool:
        """Whether the format runs as Triton kernels on this device, not through the reference."""
        return support.has_kernels(fmt) and self.queue() is not None

    def queue(self) -> Queue | None:
        """An empty queue for this device, or None if the kernels cannot run on it."""
        return _queue_beside(torch.empty(0, device=self.device))

    def quantize(
        self, x: Tensor, geometry: Geometry, out: Results, amax_given: bool, seed: Seed
    ) -> None:
        if x.is_contiguous():
            strides = None
        else:
            x = x.detach().reshape(geometry.matrix)
            strides = x.stride()
        values, data = x.data_ptr(), out[0].data_ptr()
        scales, amax = out[1].data_ptr(), out[2].data_ptr()
        aligned = not (values | data) % VECTOR_BYTES
        launch = quantizer(geometry, x.dtype, strides, aligned, amax_given, x.get_device())
        if launch is None:
            return super().quantize(x, geometry, out, amax_given, seed)
        if not (values and data and scales and amax):
            for tensor in (x, *out):
                address(tensor)
        noise = noise_of(geometry, seed) if geometry.format.stochastic else NO_NOISE
        return launch(values, (data, scales, amax, amax), noise)

    def quantize_weighted(
        self, x: Tensor, geometry: Geometry, out: Results, amax_given: bool, weights: Tensor
    ) -> None:
        arch = _architecture_for(x, geometry.format)
        if arch is None or not x.numel():
            return super().quantize_weighted(x, geometry, out, amax_given, weights)
        x, device = _matrix(x, geometry), x.get_device()
        data, scales, amax = map(address, out)
        if not amax_given:
            out[2].zero_()
            cached(plans.find_amax, device, geometry, memory_of(x), arch)(address(x), amax)
        launch = cached(plans.quantize_weighted, device, geometry, memory_of(x, out[0]), arch)
        return launch(address(x), address(weights), Buffers(data, scales, amax, amax))

    def compensate(self, columns: Tensor, geometry: Geometry, out: Results, spread: Tensor) -> None:
        arch = _architecture_for(columns, geometry.format)
        if arch is None:
            return super().compensate(columns, geometry, out, spread)
        codes, scales, amax = map(address, out)
        launch = cached(plans.compensate, columns.get_device(), geometry, arch)
        return launch(address(columns), address(spread), Buffers(codes, scales, amax, 0))

    def quantize_both(self, x: Tensor, targets: Sequence[Target[Geometry]], seed: Seed) -> None:
        arch = _architecture_for(x, *(target.geometry.format for target in targets))
        if arch is None or not x.numel():
            return super().quantize_both(x, targets, seed)
        return quantize_squares(_matrix(x, targets[0].geometry), targets, None, seed, arch)

    def quantize_groups(
        self, x: Tensor, ends: Tensor, targets: Sequence[Target[GroupedGeometry]], seed: Seed
    ) -> None:
        arch = _architecture_for(x, *(target.geometry.whole.format for target in targets))
        if arch is None or not x.shape[-1]:
            return super().quantize_groups(x, ends, targets, seed)
        return quantize_squares(_matrix(x, targets[0].geometry.whole), targets, ends, seed, arch)

    def dequantize(
        self, stored: tuple[Tensor, Tensor, Tensor | None], geometry: Geometry, out: Tensor
    ) -> None:
        arch = _architecture_for(out, geometry.format)
        if arch is None or not out.numel():
            return super().dequantize(stored, geometry, out)
        data, scales, amax = (0 if tensor is None else address(tensor) for tensor in stored)
        memory = Memory(out.dtype, (geometry.matrix[1], 1), not data % VECTOR_BYTES)
        launch = cached(plans.dequantize, out.get_device(), geometry, memory, arch)
        return launch(address(out), Buffers(data, scales, amax, 0))

    def dequantize_groups(
        self, stored: Stored, ends: Tensor, grouped: GroupedGeometry, out: Tensor
    ) -> None:
        arch = _architecture_for(out, grouped.whole.format)
        if arch is None or not out.numel():
            return super().dequantize_groups(stored, ends, grouped, out)
        return dequantize_squares(stored, ends, grouped, out, arch)

    def fake_quantize(
        self, x: Tensor, geometry: Geometry, out: Tensor, amax: Tensor | None, seed: Seed
    ) -> None:
        arch = _architecture_for(x, geometry.format)
        if arch is None or not x.numel():
            return super().fake_quantize(x, geometry, out, amax, seed)
        x = _matrix(x, geometry)
        amax = find_amax(x, geometry, arch, finite_only=False) if amax is None else amax
        launch = cached(plans.fake_quantize, x.get_device(), geometry, memory_of(x, out), arch)
        scaled_by = 0 if amax is None else address(amax)
        return launch(address(x), address(out), scaled_by, noise_of(geometry, seed))

    def measure_tensors(self, simulations: Sequence[Simulation]) -> list[Measurement]:
        queue = _queue_beside(simulations[0].x)
        queued: dict[int, Callable[[], Sums]] = {}
        for _, group in groupby(enumerate(simulations), lambda pair: id(pair[1].x)):
            taken = {n: s for n, s in group if support.has_kernels(s.geometry.format)}
            first = next(iter(taken.values()), None)
            if queue and first and first.x.numel():
                requests = [
                    Request(s.geometry, s.amax, noise_of(s.geometry, s.seed))
                    for s in taken.values()
                ]
                results = queue.measure(_matrix(first.x, first.geometry), requests)
                queued.update(zip(taken, results, strict=True))
        if queue:
            queue.wait()
        unqueued = super().measure_tensors
        return [
            summarize(queued[n]()) if n in queued else unqueued([simulation])[0]
            for n, simulation in enumerate(simulations)
        ]

    def describe(self, x: Tensor) -> ValueSums:
        queue = _queue_beside(x)
        if queue is None or x.numel() == 0:
            parts = (x[window] for window in bands(_shape(x), ReferenceBackend.max_items))
            return sum(map(super().describe, parts), ValueSums())
        values = queue.describe(x)
        queue.wait()
        return values()

    def amax(self, x: Tensor, recipe: Recipe) -> NDArray[np.float32]:
        arch = _architecture_of(x, recipe) if recipe.format.has_tensor_scale else None
        found = None if arch is None else find_amax(x, geometry_for(x, recipe), arch)
        if found is not None:
            return found.cpu().numpy()
        find = super().amax
        parts = np.concatenate([find(*part) for part in _parts(x, recipe)])
        return parts if recipe.format.row_scaled else parts.max(keepdims=True)

    def measure(self, x: Tensor, recipe: Recipe) -> Sums:
        arch = _architecture_of(x, recipe)
        if arch is None:
            measure = super().measure
            return sum((measure(*part) for part in _parts(x, self._with_amax(x, recipe))), Sums())
        queue = Queue(x.device, arch)
        (sums,) = queue.measure_recipes(x, [recipe])
        queue.wait()
        return sums()

    def block_sums(self, x: Tensor, recipe: Recipe) -> BlockSums:
        if (arch := _architecture_of(x, recipe)) is not None:
            found = list_blocks(x, recipe, arch, errors_only=False)
            narrow = {"error": torch.float64, "signal": torch.float64, "scale_code": torch.uint8}
            arrays = {name: t.to(narrow.get(name, torch.float32)) for name, t in found.items()}
            return BlockSums(**{name: t.contiguous().cpu().numpy() for name, t in arrays.items()})
        block_sums = super().block_sums
        parts = [block_sums(*part) for part in _parts(x, self._with_amax(x, recipe))]
        names = (field.name for field in fields(BlockSums))
        return BlockSums(*(np.concatenate([getattr(p, name) for p in parts]) for name in names))

    def round_trip(
        self, x: Tensor, recipe: Recipe
    ) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        if recipe.stored is None and (arch := _architecture_of(x, recipe)) is not None:
            codes, values = round_trip(x, recipe, arch)
            return codes.cpu().numpy(), values.cpu().numpy()
        in_torch, axis = super().round_trip, int(recipe.columnwise)
        parts = [in_torch(*part) for part in _parts(x, self._with_amax(x, recipe))]
        all_codes, decoded = zip(*parts, strict=True)
        return np.concatenate(all_codes, axis), np.concatenate(decoded, axis)

    def decode(self, recipe: Recipe) -> Tensor:
        assert isinstance(recipe.stored, StoredMatrix)
        shape = swap_if(recipe.columnwise, (len(recipe.stored.codes), recipe.stored.cols))
        values = torch.empty(shape, dtype=torch.float32, device=self.device)
        if (arch := _architecture_of(values, recipe)) is None:
            for window, part in _bands(shape, recipe):
                values[window] = super().decode(part)
        else:
            stored = StoredOnDevice.of(recipe.stored, values.device)
            how = geometry_for(values, recipe), memory_of(values), arch, stored.layout
            cached(plans.dequantize, values.get_device(), *how)(address(values), stored.buffers)
        return values

    def _block_errors(self, x: Tensor, recipe: Recipe) -> Tensor:
        if (arch := _architecture_of(x, recipe)) is not None:
            return list_blocks(x, recipe, arch, errors_only=True)["error"]
        errors = super()._block_errors
        return torch.cat([errors(*part) for part in _parts(x, self._with_amax(x, recipe))])

    def _decoded(self, x: Tensor, recipe: Recipe) -> Tensor:
        if recipe.stored is None and (arch := _architecture_of(x, recipe)) is not None:
            return round_trip(x, recipe, arch)[1]
        return super()._decoded(x, recipe)

    def _with_amax(self, x: Tensor, recipe: Recipe) -> Recipe:
        """Fixes the tensor scale, which no part can find by itself."""
        if recipe.format.has_one_amax and recipe.amax is None and recipe.stored is None:
            return replace(recipe, amax=self.amax(x, recipe))
        return recipe


def _queue_beside(x: Tensor) -> Queue | None:
    arch = architecture(x.get_device())
    return None if arch is None else Queue(x.device, arch)


def _architecture_for(x: Tensor, *formats: Format) -> int | None:
    """That of x's device, or None if the reference must take one of these formats there."""
    return architecture(x.get_device()) if all(map(support.has_kernels, formats)) else None


def _architecture_of(x: Tensor, recipe: Recipe) -> int | None:
    """That of x's device, or None if the reference must take this matrix and recipe."""
    return architecture(x.get_device()) if x.numel() and operands.has_kernels_for(recipe) else None


def _matrix(x: Tensor, geometry: Geometry) -> Tensor:
    return x if x.dim() == 2 else x.detach().reshape(geometry.matrix)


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
