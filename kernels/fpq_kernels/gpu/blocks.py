"""The launches behind single blocks, the block map and the worst blocks. None of them waits."""

from collections.abc import Callable

import torch
from torch import Tensor

from fpq_kernels.geometry import ceil_div
from fpq_kernels.gpu import plans, totals
from fpq_kernels.gpu.launch import cached
from fpq_kernels.gpu.operands import address, memory_of
from fpq_kernels.gpu.parameters import Buffers
from fpq_kernels.gpu.quantizing import find_amax, quantizer
from fpq_kernels.gpu.queue import Request
from fpq_kernels.gpu.spec import TILE_COLS
from fpq_kernels.recipe import Recipe
from fpq_kernels.reference.casts import unpack
from fpq_kernels.reference.metrics import finite


def list_blocks(x: Tensor, recipe: Recipe, arch: int, errors_only: bool) -> dict[str, Tensor]:
    """`totals.BLOCK_FIELDS` on the grid of the oriented matrix, on the device and in fp64."""
    geometry, amax, noise, stored, _ = Request.of(x, recipe)
    if amax is None and stored is None:
        amax = find_amax(x, geometry, arch)
    buffers = stored.buffers if stored else Buffers(0, 0, 0 if amax is None else address(amax), 0)
    fmt, (rows, cols) = recipe.format, geometry.oriented
    names = totals.BLOCK_FIELDS[: 1 if errors_only else None]
    grid = ceil_div(cols, fmt.block_cols or TILE_COLS), ceil_div(rows, fmt.block_rows or 1)
    table = x.new_empty((len(names), *grid), dtype=torch.float64)
    how = geometry, memory_of(x), arch, errors_only, stored and stored.layout
    cached(plans.list_blocks, x.get_device(), *how)(address(x), buffers, address(table), noise)
    found = dict(zip(names, table.mT, strict=True))
    if fmt.block_cols:
        return found
    # A whole row has an entry for each tile that it passes through.
    joins: dict[str, Callable[..., Tensor]] = {
        "error": torch.sum,
        "signal": torch.sum,
        "least": torch.amin,
    }
    return {name: joins.get(name, torch.amax)(t, 1, keepdim=True) for name, t in found.items()}


def round_trip(x: Tensor, recipe: Recipe, arch: int) -> tuple[Tensor, Tensor]:
    """The code and the decoded fp32 value of each element, in the shape of x."""
    x, fmt, device = finite(x).contiguous(), recipe.format, x.get_device()
    geometry, given, noise, _, _ = Request.of(x, recipe)
    data = x.new_empty(geometry.data_shape, dtype=torch.uint8)
    scales = x.new_empty(geometry.scale_shape, dtype=getattr(torch, fmt.scale_dtype))
    amax = x.new_empty(geometry.amax_shape, dtype=torch.float32) if given is None else given
    buffers = Buffers(address(data), address(scales), address(amax), address(amax))
    quantize = quantizer(geometry, x.dtype, None, True, given is not None, device)
    assert quantize is not None
    quantize(address(x), buffers, noise)
    values = x.new_empty(x.shape, dtype=torch.float32)
    cached(plans.dequantize, device, geometry, memory_of(values), arch)(address(values), buffers)
    codes = unpack(fmt.element, data, x.shape[0 if geometry.transposed else 1])
    return codes.T if geometry.transposed else codes, values
