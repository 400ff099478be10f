"""The reference behind the common interface: orientation, packing and layouts."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.backend import Results
from fpq_kernels.composed import ComposedCalls
from fpq_kernels.elements import FLOAT32_MAX, dtype_name
from fpq_kernels.formats import Format
from fpq_kernels.geometry import Geometry, swap_if
from fpq_kernels.host import HostMatrix
from fpq_kernels.recipe import Recipe, Seed
from fpq_kernels.reference import casts, codec, layouts, survey
from fpq_kernels.reference.blocking import for_each_row, tile_height
from fpq_kernels.reference.fp32 import divide
from fpq_kernels.reference.metrics import Comparison, finite, simulated, value_sums
from fpq_kernels.reference.scales import decode_scales
from fpq_kernels.reference.stored import Decoding, plain
from fpq_kernels.stored import StoredMatrix
from fpq_kernels.sums import BlockSums, Sums, ValueSums
from fpq_kernels.survey import BlockSurvey, Cells, ChannelErrors, ChannelValues


class ReferenceBackend(ComposedCalls):
    name = "reference"
    max_items = 1 << 21

    def __init__(self, device: str = "cpu", threads: int | None = None) -> None:
        self.device = torch.device(device)
        if threads:
            torch.set_num_threads(threads)

    def has_kernels(self, fmt: Format) -> bool:
        return True

    def quantize(
        self,
        x: Tensor,
        geometry: Geometry,
        out: tuple[Tensor, Tensor, Tensor],
        amax_given: bool,
        seed: Seed,
    ) -> None:
        self._quantize(x, geometry, out, amax_given, seed, None)

    def quantize_weighted(
        self, x: Tensor, geometry: Geometry, out: Results, amax_given: bool, weights: Tensor
    ) -> None:
        self._quantize(x, geometry, out, amax_given, 0, weights)

    def compensate(self, columns: Tensor, geometry: Geometry, out: Results, spread: Tensor) -> None:
        fmt, (codes, scales, amax) = geometry.format, out
        scale = decode_scales(fmt, _raw(scales).flatten(), amax if fmt.has_tensor_scale else None)
        inverse = torch.where(scale > 0, divide(1.0, scale).clamp(max=FLOAT32_MAX), 0.0)
        for k, column in enumerate(columns):
            element = casts.round_to(fmt.element, column * inverse) + 0.0
            codes[k] = casts.encode(fmt.element, element)
            column -= element * scale
            columns[k + 1 :] -= spread[k, k + 1 :, None] * column

    def _quantize(
        self,
        x: Tensor,
        geometry: Geometry,
        out: Results,
        amax_given: bool,
        seed: Seed,
        weights: Tensor | None,
    ) -> None:
        fmt = geometry.format
        data, scale_inv, amax = out
        matrix = _oriented(x.detach().reshape(geometry.matrix), geometry.columnwise)
        result = codec.quantize(
            matrix, fmt, dtype_name(x.dtype), amax if amax_given else None, seed, weights=weights
        )

        codes = casts.pack(fmt.element, casts.encode(fmt.element, result.elements))
        _raw(data).copy_((codes.T if geometry.upright else codes).reshape(data.shape))
        scales = result.scales.code
        if fmt.scale_dtype == "float32":
            scales = scales[:: tile_height(fmt)]
        _raw(scale_inv).copy_(layouts.store_scales(scales, geometry))
        amax.copy_(result.amax)

    def dequantize(
        self, stored: tuple[Tensor, Tensor, Tensor | None], geometry: Geometry, out: Tensor
    ) -> None:
        fmt = geometry.format
        data, scale_inv, amax = stored
        if out.numel() == 0:
            return
        rows, cols = geometry.oriented
        codes = _raw(data).reshape(swap_if(geometry.upright, (rows, -1)))
        codes = casts.unpack(fmt.element, codes.T if geometry.upright else codes, cols)
        scales = layouts.load_scales(_raw(scale_inv).detach(), geometry)
        if fmt.scale_dtype == "float32" and not fmt.is_one_block:
            scales = for_each_row(scales, fmt, rows)
        decode = decode_scales(fmt, scales, None if amax is None else amax[:, None])
        values = codec.dequantize(casts.decode(fmt.element, codes), decode, fmt)
        out.copy_((values.T if geometry.columnwise else values).reshape(out.shape))

    def from_tensor(self, x: Tensor) -> Tensor:
        return x

    def from_host(self, x: HostMatrix) -> Tensor:
        items = torch.from_numpy(np.array(x.array.view(f"i{x.array.itemsize}")))
        return items.view(getattr(torch, x.dtype)).to(self.device)

    def to_host(self, x: Tensor) -> HostMatrix:
        return HostMatrix(x.cpu().numpy(), "float32")

    def describe(self, x: Tensor) -> ValueSums:
        return value_sums(x)

    def amax(self, x: Tensor, recipe: Recipe) -> NDArray[np.float32]:
        values = codec.transformed(finite(_oriented(x, recipe.columnwise)), recipe.format)
        return codec.tensor_amax(values, recipe.format).cpu().numpy()

    def measure(self, x: Tensor, recipe: Recipe) -> Sums:
        return self._compare(x, recipe).sums(nonfinite=int((~x.isfinite()).sum()))

    def block_sums(self, x: Tensor, recipe: Recipe) -> BlockSums:
        return self._compare(x, recipe).block_sums()

    def round_trip(
        self, x: Tensor, recipe: Recipe
    ) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        if isinstance(recipe.stored, StoredMatrix):
            decoding = Decoding(recipe.stored, recipe.format, self.device)
            codes, values = decoding.codes, decoding.values
        else:
            _, result = _quantized(x, recipe)
            codes = casts.encode(recipe.format.element, result.elements)
            values = codec.dequantize(result.elements, result.scales.decode, recipe.format)
        if recipe.columnwise:
            codes, values = codes.T, values.T
        return codes.cpu().numpy(), values.cpu().numpy()

    def decode(self, recipe: Recipe) -> Tensor:
        assert isinstance(recipe.stored, StoredMatrix)
        values = Decoding(recipe.stored, recipe.format, self.device).values
        return values.T if recipe.columnwise else values

    def survey_blocks(self, x: Tensor, recipe: Recipe, cells: Cells, worst: int) -> BlockSurvey:
        geometry = Geometry(recipe.format, tuple(x.shape), recipe.columnwise)
        return survey.survey_blocks(self._block_errors(x, recipe), geometry, cells, worst)

    def channel_values(self, x: Tensor) -> ChannelValues:
        return survey.channel_values(x)

    def channel_errors(self, x: Tensor, recipe: Recipe, cells: Cells) -> ChannelErrors:
        return survey.channel_errors(x, self._decoded(x, recipe), cells)

    def _block_errors(self, x: Tensor, recipe: Recipe) -> Tensor:
        """Each block's squared error, in fp64, on the grid of the oriented matrix."""
        return self._compare(x, recipe).error

    def _decoded(self, x: Tensor, recipe: Recipe) -> Tensor:
        """What x decodes to, in fp32 and in x's shape. NaN and Inf in x are quantized as zero."""
        if isinstance(recipe.stored, StoredMatrix):
            return self.decode(recipe)
        if recipe.stored is None:
            _, result = _quantized(x, recipe)
            values = codec.dequantize(result.elements, result.scales.decode, recipe.format)
        else:
            values = self.from_host(recipe.stored).float()
        return values.T if recipe.columnwise else values

    def _compare(self, x: Tensor, recipe: Recipe) -> Comparison:
        fmt = recipe.format
        if recipe.stored is None:
            values, quantized = _quantized(x, recipe)
            return Comparison(values, simulated(quantized, fmt), fmt)
        values = finite(_oriented(x, recipe.columnwise))
        if isinstance(recipe.stored, HostMatrix):
            decoded = plain(self.from_host(recipe.stored).float(), fmt)
        else:
            decoded = Decoding(recipe.stored, fmt, self.device).beside(values, recipe.alone)
        return Comparison(values, decoded, fmt)


def _quantized(x: Tensor, recipe: Recipe) -> tuple[Tensor, codec.Quantized]:
    values = finite(_oriented(x, recipe.columnwise))
    amax = None if recipe.amax is None else torch.from_numpy(recipe.amax).to(x.device)
    weights = None if recipe.weights is None else torch.from_numpy(recipe.weights).to(x.device)
    return values, codec.quantize(
        values, recipe.format, dtype_name(x.dtype), amax, recipe.seed, recipe.origin, weights
    )


def _oriented(x: Tensor, columnwise: bool) -> Tensor:
    return (x.T if columnwise else x).float().contiguous()


def _raw(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 else x.view(torch.uint8)
