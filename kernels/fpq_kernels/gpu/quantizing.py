"""The launches behind `quantize`, `quantize_both` and `groups=`. None of them waits."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fpq_kernels.backend import Stored, Target
from fpq_kernels.geometry import Geometry, Pair
from fpq_kernels.gpu import plans, squares
from fpq_kernels.gpu.launch import Launch, architecture, cached
from fpq_kernels.gpu.operands import address, memory_of, noise_of
from fpq_kernels.gpu.parameters import Buffers, Noise
from fpq_kernels.gpu.spec import VECTOR_BYTES
from fpq_kernels.gpu.support import has_kernels
from fpq_kernels.gpu.tiling import Memory
from fpq_kernels.groups import GroupedGeometry
from fpq_kernels.recipe import Seed

Copy = Geometry | GroupedGeometry


@lru_cache(maxsize=4096)
def quantizer(
    geometry: Geometry,
    dtype: torch.dtype,
    strides: Pair | None,
    aligned: bool,
    amax_given: bool,
    device: int,
) -> Callable[[int, tuple[int, int, int, int], Noise], None] | None:
    """A function of x's address, the `Buffers` and the noise, or None if the reference must run."""
    fmt, arch = geometry.format, architecture(device)
    if arch is None or not has_kernels(fmt) or 0 in geometry.matrix:
        return None
    memory = Memory(dtype, strides or (geometry.matrix[1], 1), aligned)
    job, alone = plans.quantize(geometry, memory, arch, amax_given)
    quantize = job.on(device)
    if amax_given or alone:
        return quantize

    clear = cached(plans.clear, device, 4 * geometry.amax_shape[0], arch)
    find = plans.find_amax(geometry, memory, arch).on(device) if job.spec.reads_amax else None
    where = torch.device("cuda", device) if device >= 0 else torch.device("cpu")

    def launch(x: int, buffers: tuple[int, int, int, int], noise: Noise) -> None:
        data, scales, amax, observed = buffers
        clear(observed)
        if job.spec.spans_tiles:
            # These scales derive from each row's amax, which is no result of the call.
            of_rows = torch.zeros(geometry.oriented[0], device=where, dtype=torch.float32)
            amax = address(of_rows)
        if find is not None:
            find(x, amax)
        quantize(x, (data, scales, amax, observed), noise)

    return launch


def quantize_squares(
    matrix: Tensor, targets: Sequence[Target[Any]], ends: Tensor | None, seed: Seed, arch: int
) -> None:
    """Writes one or two copies of a matrix in one pass, after one pass for their amax."""
    device, copies = matrix.get_device(), tuple(target.geometry for target in targets)
    memory = memory_of(matrix, *(target.out[0] for target in targets))
    given = tuple(target.amax_given for target in targets)
    list_bands, find, quantize = _over_squares(copies, memory, given, arch, device)
    buffers, held, noise = [], [], noise_of(_whole(copies[0]), seed)
    for copy, (data, scales, amax), amax_given in targets:
        whole = _whole(copy)
        noise = noise_of(whole, seed) if whole.format.stochastic else noise
        if not amax_given and amax.numel():
            cached(plans.clear, device, amax.nbytes, arch)(address(amax))
        if ends is not None and scales.numel():
            cached(plans.clear, device, scales.nbytes, arch)(address(scales))
        source = amax
        if whole.format.needs_whole_rows and not whole.format.row_scaled:
            groups = 1 if ends is None or not whole.columnwise else len(ends)
            held.append(source := amax.new_zeros(groups * whole.oriented[0]))
        buffers.append(Buffers(address(data), address(scales), address(source), address(amax)))

    bands = 0
    if list_bands and ends is not None:
        held.append(_band_table(ends, copies[0]))
        bands = address(held[-1])
        list_bands(address(ends), bands, buffers[0].observed, buffers[-1].observed)
    for launch in filter(None, (find, quantize)):
        launch(address(matrix), buffers[0], buffers[-1], bands, noise)


def dequantize_squares(
    stored: Stored, ends: Tensor, grouped: GroupedGeometry, out: Tensor, arch: int
) -> None:
    """Decodes groups into `out`. Offsets that cannot be right fill it with NaN and zeros."""
    device, bands = out.get_device(), _band_table(ends, grouped)
    data, scales, amax = (0 if tensor is None else address(tensor) for tensor in stored)
    memory = Memory(out.dtype, (grouped.whole.matrix[1], 1), not data % VECTOR_BYTES)
    list_bands = cached(plans.list_bands, device, (grouped,), arch, out.nbytes // 4)
    list_bands(address(ends), address(bands), address(out), address(out))
    launch = cached(plans.dequantize_squares, device, grouped, memory, arch)
    launch(address(out), Buffers(data, scales, amax, 0), address(bands))


def _band_table(ends: Tensor, grouped: GroupedGeometry) -> Tensor:
    return ends.new_empty(plans.band_count(grouped) * squares.BAND_FIELDS.value, dtype=torch.int64)


@lru_cache(maxsize=4096)
def _over_squares(
    copies: tuple[Copy, ...], memory: Memory, given: tuple[bool, ...], arch: int, device: int
) -> tuple[Launch | None, Launch | None, Launch]:
    """The launches that list the bands, find the amax and quantize."""
    grouped = [copy for copy in copies if isinstance(copy, GroupedGeometry)]
    wanted = [
        _whole(copy).format.needs_amax_pass and not fixed
        for copy, fixed in zip(copies, given, strict=True)
    ]
    return (
        plans.list_bands(grouped, arch).on(device) if grouped else None,
        plans.quantize_squares(copies, memory, arch, wanted).on(device) if any(wanted) else None,
        plans.quantize_squares(copies, memory, arch).on(device),
    )


def _whole(copy: Copy) -> Geometry:
    return copy.whole if isinstance(copy, GroupedGeometry) else copy


def find_amax(x: Tensor, geometry: Geometry, arch: int, finite_only: bool = True) -> Tensor | None:
    """What the format's scales derive from besides their own blocks, if anything."""
    fmt = geometry.format
    if not fmt.needs_amax_pass:
        return None
    amax = x.new_zeros(geometry.oriented[0] if fmt.needs_whole_rows else 1, dtype=torch.float32)
    how = geometry, memory_of(x), arch, finite_only
    cached(plans.find_amax, x.get_device(), *how)(address(x), address(amax))
    return amax
