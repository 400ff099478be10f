"""GPTQ for block-scaled formats: each column's error is made up for by the columns after it.

Blocks are taken in order of their most active input, and the columns of a block likewise. A block
stays whole, so the result needs no permutation. Its scale is searched when its turn comes, on the
weights as they have been updated.

torch is imported inside the functions, since `fpq plan` reads this method's record without it.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Format, FormatError
from fpqcli.quantizing.encoded import Encoded
from fpqcli.quantizing.methods.method import Method
from fpqcli.quantizing.methods.search import searched, searched_format

if TYPE_CHECKING:
    from torch import Tensor

    from fpqcli.models.moments import InputMoments

#: The share of the moments' mean diagonal that is added to the diagonal.
DAMPING = 0.01
#: The share by which each diagonal entry grows. Correlations seen in one text then count for less.
SHRINKAGE = 0.1
#: Errors are passed on to later columns this many columns at a time, by one product.
_PANEL = 128
#: A layer needs at least this many tokens, and one for every so many of its inputs.
_LEAST_TOKENS, _INPUTS_PER_TOKEN = 32, 8


def least_tokens(inputs: int) -> int:
    """The fewest tokens whose moments say enough about a layer with this many inputs."""
    return max(_LEAST_TOKENS, inputs // _INPUTS_PER_TOKEN)


def _adapt(fmt: Format) -> Format:
    if fmt.scale_bytes > 1:
        raise FormatError("it works only on blocks with one-byte scales, as in MX and NVFP4")
    return searched_format(fmt)


def _solve(weight: "Tensor", inputs: "InputMoments", fmt: Format, amax: float) -> Encoded:
    """Runs GPTQ if the inputs can bear it, and otherwise the weighted search."""
    why = f"only {inputs.tokens:,} of the calibration's tokens reached it"
    if inputs.tokens >= least_tokens(weight.shape[1]):
        if found := gptq(weight, inputs.second_moments().to(weight.device), fmt, amax):
            return found
        why = "the second moments of its inputs are singular"
    return searched(weight, inputs, fmt, amax)._replace(fallback=why)


def gptq(weight: "Tensor", moments: "Tensor", fmt: Format, amax: float) -> Encoded | None:
    """Returns the weight's bytes, or None if the moments are singular.

    `weight` is [out, in] and `moments` are the second moments of its inputs, both in fp32.
    """
    import torch

    from fpq_kernels.checked import search_quantize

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
    values, midpoints, code_of = (torch.from_numpy(table).to(weight.device) for table in _grid(fmt))
    # A column of the weight is a row here, so that each step works on contiguous memory.
    work, given = weight.T[order].contiguous(), amax if fmt.has_tensor_scale else None
    codes = torch.empty(cols, rows, dtype=torch.uint8, device=weight.device)
    scales = torch.empty(cols // size, rows, dtype=torch.uint8, device=weight.device)
    for start in range(0, cols, _PANEL):
        stop = min(start + _PANEL, cols)
        for first in range(start, stop, size):
            last = first + size
            block = work[first:last].T.contiguous()
            _, stored, _ = search_quantize(block, fmt, given, pivots[first:last] ** -2)
            scales[first // size] = stored.view(torch.uint8)[:, 0]
            scale = stored.float()[:, 0] * (
                1 if given is None else given / (fmt.element.max * fmt.scale_max)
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
    packed = codes[:, ::2] | codes[:, 1::2] << 4 if fmt.element.codes_per_byte == 2 else codes
    return Encoded.of(packed, scales[blocks.argsort()].T, amax)


def _error_spread(moments: "Tensor") -> "Tensor | None":
    """The upper Cholesky factor of the inverse. In reverse order it takes one factorization."""
    import torch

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


def _grid(fmt: Format) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """An element's finite values in rising order, the midpoints between them, and their codes."""
    sign = 1 << (fmt.element.bits - 1)
    sizes = np.array([fmt.element.value(code) for code in range(sign)], np.float32)
    sizes = sizes[np.isfinite(sizes)]
    positive = np.arange(len(sizes), dtype=np.uint8)
    values = np.concatenate([-sizes[:0:-1], sizes])
    return (
        values,
        (values[1:] + values[:-1]) / 2,
        np.concatenate([positive[:0:-1] | sign, positive]),
    )


METHOD = Method(
    name="gptq",
    adapt=_adapt,
    solve=_solve,
    weighs_columns=True,
    needs_moments=True,
    least_tokens=least_tokens,
    smooths=True,
)
