"""GPTQ for block-scaled formats: each column's error is made up for by the columns after it.

Blocks are taken in order of their most active input, and the columns of a block likewise. A block
stays whole, so the result needs no permutation. Its scale is searched when its turn comes, on the
weights as they have been updated.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from fpq_kernels.internal import E2M1, E4M3_VALUES, Format
from fpq_kernels.searching import search_quantize

#: The share of the moments' mean diagonal that is added to the diagonal.
DAMPING = 0.01
#: The share by which each diagonal entry grows. Correlations seen in one text then count for less.
SHRINKAGE = 0.1
#: Errors are passed on to later columns this many columns at a time, by one product.
_PANEL = 128


def gptq(weight: Tensor, moments: Tensor, fmt: Format, amax: float) -> tuple[Tensor, Tensor] | None:
    """Returns the bytes of the codes and of the scales, or None if the moments are singular.

    `weight` is [out, in] and `moments` are the second moments of its inputs, both in fp32.
    """
    size, (rows, cols) = fmt.block_cols, weight.shape
    activity = moments.diagonal().view(-1, size)
    blocks = activity.amax(1).argsort(descending=True, stable=True)
    order = (
        activity.argsort(dim=1, descending=True, stable=True)[blocks] + size * blocks[:, None]
    ).flatten()
    if (spread := _error_spread(moments[order[:, None], order])) is None:
        return None
    pivots = spread.diagonal().clone()
    spread /= pivots[:, None]
    values, midpoints, code_of = (table.to(weight.device) for table in _grid(fmt))
    # A column of the weight is a row here, so that each step works on contiguous memory.
    work, given = weight.T[order].contiguous(), amax if fmt.has_tensor_scale else None
    codes = torch.empty(cols, rows, dtype=torch.uint8, device=weight.device)
    scales = torch.empty(cols // size, rows, dtype=torch.uint8, device=weight.device)
    for start in range(0, cols, _PANEL):
        stop = min(start + _PANEL, cols)
        for first in range(start, stop, size):
            last = first + size
            stored = search_quantize(
                work[first:last].T, fmt.name, amax=given, weights=pivots[first:last] ** -2
            )[1]
            scales[first // size] = stored.view(torch.uint8)[:, 0]
            scale = stored.float()[:, 0] * (
                1 if given is None else given / (E2M1.max * fmt.scale_max)
            )
            inverse = torch.where(scale > 0, 1 / scale, 0.0)
            for column in range(first, last):
                place = torch.bucketize(work[column] * inverse, midpoints)
                codes[column] = code_of[place]
                error = work[column].addcmul_(values[place], scale, value=-1)
                work[column + 1 : last].addr_(spread[column, column + 1 : last], error, alpha=-1)
            work[last:stop].addmm_(spread[first:last, last:stop].T, work[first:last], alpha=-1)
        work[stop:].addmm_(spread[start:stop, stop:].T, work[start:stop], alpha=-1)
    if not work.isfinite().all():
        return None
    codes = codes[order.argsort()].T
    packed = codes[:, ::2] | codes[:, 1::2] << 4 if fmt.element is E2M1 else codes
    return packed.contiguous(), scales[blocks.argsort()].T.contiguous()


def _error_spread(moments: Tensor) -> Tensor | None:
    """The upper Cholesky factor of the inverse. In reverse order it takes one factorization."""
    diagonal = moments.diagonal().mul_(1 + SHRINKAGE)
    diagonal.add_(DAMPING * diagonal.mean())
    lower, failure = torch.linalg.cholesky_ex(moments.flip(0, 1))
    if failure or not lower.isfinite().all():
        return None
    identity = torch.eye(len(lower), device=lower.device)
    spread: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False, out=identity).flip(
        0, 1
    )
    return spread


@cache
def _grid(fmt: Format) -> tuple[Tensor, Tensor, Tensor]:
    """An element's values in rising order, the midpoints between them, and their codes."""
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]) if fmt.element is E2M1 else E4M3_VALUES[:127]
    positive, sign = np.arange(len(sizes)), 1 << (fmt.element.bits - 1)
    values = torch.tensor(np.concatenate([-sizes[:0:-1], sizes]), dtype=torch.float32)
    codes = torch.tensor(np.concatenate([positive[:0:-1] | sign, positive]), dtype=torch.uint8)
    return values, (values[1:] + values[:-1]) / 2, codes
