"""The weighted scale search on torch tensors, which `eval` and GPTQ reach through `checked`."""

import torch
from torch import Tensor

from fpq_kernels import eager
from fpq_kernels.arguments import allocate, checked_call, plain_tensor
from fpq_kernels.backend import Results
from fpq_kernels.column_weights import column_weights
from fpq_kernels.formats import parse_format, with_search
from fpq_kernels.given_amax import store_amax


def search_quantize(
    x: Tensor,
    format: str,
    *,
    amax: float | Tensor | None = None,
    weights: Tensor | None = None,
    backend: str | None = None,
) -> Results:
    """Quantizes the rows of x, giving each block the scale with the least weighted squared error.

    Args:
        x: bf16, fp16 or fp32. Its last axis is the input columns.
        format: `nvfp4` or `mxfp4`, with or without `:search`. A format with wider elements has
            nothing to search, and is rounded to nearest.
        amax: The largest magnitude of the tensors that share the tensor scale, if not x's own.
        weights: The mean square of each input column. Reading them waits for their device.
        backend: By default, the fastest for x's device.

    Returns:
        data, scale_inv and amax, which `dequantize` decodes under the same `format`. The search
        maps the amax to a block scale of 256 and plain `nvfp4` maps it to 448, so for that
        spelling the amax that comes back is 1.75 times the one that went in.
    """
    x, named = plain_tensor(x, "x"), parse_format(format)
    fmt = with_search(named)
    if weights is None or not fmt.search:
        out = eager.quantize(x, fmt.name, False, "compact", amax, None, None, None, backend)
    else:
        call = checked_call(fmt.name, x.shape, x.dtype, x.device, False, "compact", backend)
        columns = call.geometry.matrix[1]
        if plain_tensor(weights, "weights").shape != (columns,):
            wanted = f"one value for each of the {columns} columns"
            raise ValueError(f"weights must have {wanted}, not the shape {tuple(weights.shape)}")
        prepared = torch.from_numpy(column_weights(weights.detach().cpu().double().numpy()))
        out = allocate(call)
        if amax is not None:
            store_amax(amax, call, out[2])
        call.backend.quantize_weighted(
            x, call.geometry, out, amax is not None, prepared.to(x.device)
        )
    if named.scale_max != fmt.scale_max:
        out[2].mul_(named.scale_max / fmt.scale_max)
    return out
