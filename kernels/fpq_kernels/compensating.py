"""GPTQ's work on a panel of columns, in a few launches for each block and with no wait."""

import torch
from torch import Tensor

from fpq_kernels.arguments import allocate, checked_call
from fpq_kernels.column_weights import LEAST_WEIGHT
from fpq_kernels.formats import Format


def round_panel(
    columns: Tensor,
    fmt: Format,
    amax: float,
    spread: Tensor,
    importance: Tensor,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Rounds columns in order, and has each one's error made up for by those after it.

    Args:
        columns: The panel's transpose, in contiguous fp32. Each is replaced by its error.
        fmt: It has one-byte scales. If it searches, each block's scale is searched in its turn.
        amax: What a tensor scale derives from.
        spread: Upper triangular. Column k has `spread[j, k]` times the error of column j taken off.
        importance: What the squared error of each column counts for in the search.
        backend: By default, the fastest for the device.

    Returns:
        A code for each value of `columns`, and the scale bytes as [blocks, rows].
    """
    size, (count, rows) = fmt.block_cols, columns.shape
    call = checked_call(
        fmt.name, (rows, size), torch.float32, columns.device, False, "compact", backend
    )
    kernels, geometry, (unused, _, given) = call.backend, call.geometry, allocate(call)
    given.fill_(amax)
    codes = columns.new_empty((count // size, size, rows), dtype=torch.uint8)
    scales = codes.new_empty((count // size, rows))
    weights = importance.view(-1, size)
    weights = (weights / weights.amax(1, keepdim=True)).clamp_(min=LEAST_WEIGHT)
    within = spread.reshape(-1, size, count // size, size).diagonal(dim1=0, dim2=2)
    within = within.permute(2, 0, 1).contiguous()
    for n, block in enumerate(torch.split(columns, size)):
        out = unused, scales[n, :, None], given
        if fmt.search:
            kernels.quantize_weighted(block.T, geometry, out, fmt.has_tensor_scale, weights[n])
        else:
            kernels.quantize(block.T, geometry, out, fmt.has_tensor_scale, 0)
        kernels.compensate(block, geometry, (codes[n], scales[n], given), within[n])
        own, later = slice(n * size, (n + 1) * size), slice((n + 1) * size, None)
        columns[later].addmm_(spread[own, later].T, block, alpha=-1)
    return codes.flatten(0, 1), scales
