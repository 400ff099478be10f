"""Runs the C++ kernels on numpy arrays: the half of the CPU back end that needs no torch."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.backend import BackendError
from fpq_kernels.cpu import _native
from fpq_kernels.cpu._native import address
from fpq_kernels.cpu.plan import make_plan, stored_plan, weighted_plan
from fpq_kernels.cpu.scales import sums_of
from fpq_kernels.cpu.threads import default_threads
from fpq_kernels.formats import Format
from fpq_kernels.geometry import Geometry, Pair, swap_if
from fpq_kernels.host import HostMatrix
from fpq_kernels.recipe import Recipe, random_key
from fpq_kernels.stored import StoredMatrix
from fpq_kernels.sums import BlockSums, Moments, Sums, ValueSums
from fpq_kernels.survey import BlockSurvey, Cells, ChannelErrors, ChannelValues

#: The key of stochastic rounding and the origin of the matrix, for a format that needs neither.
NO_NOISE = 0, 0, 0


class ArrayKernels:
    """`Backend` describes the methods."""

    def __init__(self, isa: str | None = None, threads: int | None = None) -> None:
        available = _native.instruction_sets()
        if isa is not None and isa not in available:
            raise BackendError(f"FPQ_ISA is {isa!r}, but this CPU runs: {', '.join(available)}.")
        self.isa = isa or available[0]
        self.threads = threads or default_threads()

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
        geometry, plan = self._plan(x, recipe)
        return sums_of(plan.measure(*_inputs(x, recipe), self.threads), geometry, recipe.stored)

    def block_sums(self, x: HostMatrix, recipe: Recipe) -> BlockSums:
        geometry, plan = self._plan(x, recipe)
        grid = _measured_grid(geometry)
        scale_inv, amax, least = (np.empty(grid, np.float32) for _ in range(3))
        code, error, signal = np.empty(grid, np.uint8), np.empty(grid), np.empty(grid)
        addresses = [address(array) for array in (scale_inv, amax, least, code, error, signal)]
        plan.block_sums(*_inputs(x, recipe), addresses, self.threads)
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
        given = fmt.has_tensor_scale
        if not given:
            amax = np.empty(1, np.float32)
        else:
            amax = self.amax(x, recipe) if recipe.amax is None else recipe.amax
        data = np.empty(geometry.data_shape, np.uint8)
        scales = np.empty((*geometry.scale_shape, fmt.scale_bytes), np.uint8)
        results = address(data), address(scales), address(amax)
        plan.quantize(address(x.array), *results, given, _noise(recipe), self.threads)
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

    def survey_blocks(self, x: HostMatrix, recipe: Recipe, cells: Cells, worst: int) -> BlockSurvey:
        geometry, plan = self._plan(x, recipe)
        grid = swap_if(recipe.columnwise, _measured_grid(geometry))
        errors = np.empty(grid)
        strides = (errors.T if recipe.columnwise else errors).strides
        plan.block_errors(*_inputs(x, recipe), address(errors), strides, self.threads)
        count = min(worst, errors.size)
        found = BlockSurvey(
            np.zeros(cells.touched(grid)), np.empty(count, np.int64), np.empty(count)
        )
        _native.rank_blocks(
            address(errors),
            grid,
            geometry.transposed,
            (*cells.size, *cells.skipped),
            address(found.largest),
            count,
            address(found.indices),
            address(found.errors),
        )
        return found

    def channel_values(self, x: HostMatrix) -> ChannelValues:
        x, (found, out) = _with_dense_rows(x), _empty_values(x.shape)
        _native.channel_values(
            self.isa, address(x.array), x.shape, x.array.strides[0], x.dtype, out, self.threads
        )
        return found

    def channel_errors(self, x: HostMatrix, recipe: Recipe, cells: Cells) -> ChannelErrors:
        x, (found, out) = _with_dense_rows(x), _empty_errors(x.shape, cells)
        _, plan = self._plan(x, recipe)
        plan.channel_errors(
            *_inputs(x, recipe), recipe.columnwise, (*cells.size, *cells.skipped), out, self.threads
        )
        return found

    def measure_channels(
        self, x: HostMatrix, recipe: Recipe, cells: Cells, with_values: bool
    ) -> tuple[Sums, ChannelErrors, ChannelValues | None]:
        x, (errors, errors_out) = _with_dense_rows(x), _empty_errors(x.shape, cells)
        values, values_out = _empty_values(x.shape) if with_values else (None, [0] * 4)
        geometry, plan = self._plan(x, recipe)
        layout = recipe.columnwise, (*cells.size, *cells.skipped)
        found = plan.measure_channels(
            *_inputs(x, recipe), *layout, errors_out, values_out, self.threads
        )
        return sums_of(found, geometry, recipe.stored), errors, values

    def _plan(self, x: HostMatrix, recipe: Recipe) -> tuple[Geometry, _native.Plan]:
        if recipe.stored is not None:
            return Geometry(recipe.format, x.shape, recipe.columnwise), stored_plan(
                self.isa, x, recipe
            )
        if recipe.weights is not None:
            geometry = Geometry(recipe.format, x.shape, recipe.columnwise)
            plan = weighted_plan(self.isa, geometry, x.dtype, x.array.strides, recipe.weights)
            return geometry, plan
        return _array_plan(
            self.isa, recipe.format, recipe.columnwise, x.shape, x.dtype, x.array.strides
        )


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


def _inputs(x: HostMatrix, recipe: Recipe) -> tuple[int, int, tuple[int, int, int]]:
    """What every measuring kernel takes first: the values, any given amax, and the noise."""
    return address(x.array), address(recipe.amax), _noise(recipe)


def _noise(recipe: Recipe) -> tuple[int, int, int]:
    return (random_key(recipe.seed), *recipe.origin) if recipe.format.stochastic else NO_NOISE


def _measured_grid(geometry: Geometry) -> Pair:
    """The oriented grid, in which a format with one scale has a block for each row."""
    return (geometry.oriented[0], 1) if geometry.format.is_one_block else geometry.oriented_grid


def _empty_values(shape: Pair) -> tuple[ChannelValues, list[int]]:
    """Figures of zero for a kernel to fill, and the addresses of their arrays."""
    energy = np.zeros(shape[0]), np.zeros(shape[1])
    amax = np.zeros(shape[0], np.float32), np.zeros(shape[1], np.float32)
    return ChannelValues(energy, amax), [address(array) for array in (*energy, *amax)]


def _empty_errors(shape: Pair, cells: Cells) -> tuple[ChannelErrors, list[int]]:
    """Sums of zero for a kernel to add to, and the addresses of their arrays."""
    error, heat = (np.zeros(shape[0]), np.zeros(shape[1])), np.zeros(cells.touched(shape))
    return ChannelErrors(error, heat), [address(array) for array in (*error, heat)]


def _with_dense_rows(x: HostMatrix) -> HostMatrix:
    if x.array.strides[1] == x.array.itemsize:
        return x
    return HostMatrix(x.array.copy(order="C"), x.dtype)
