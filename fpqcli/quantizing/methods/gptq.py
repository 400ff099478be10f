"""GPTQ for block-scaled formats: each column's error is made up for by the columns after it.

Blocks are taken in order of their most active input, and the columns of a block likewise. A block
stays whole, so the result needs no permutation. Its scale is searched when its turn comes, on the
weights as they have been updated.

torch is imported inside the functions, since `fpq plan` reads this method's record without it.
"""

from typing import TYPE_CHECKING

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
    if fmt.rht or fmt.stochastic:
        raise FormatError("it rounds the weights themselves, each to a value that it chooses")
    return searched_format(fmt)


def _solve(weight: "Tensor", inputs: "InputMoments", fmt: Format, amax: float) -> Encoded:
    """Runs GPTQ if the inputs can bear it, and otherwise the weighted search."""
    why = f"it got {inputs.tokens:,} of the calibration's tokens"
    if inputs.tokens >= least_tokens(weight.shape[1]):
        if found := gptq(weight, inputs, fmt, amax):
            return found
        why = "the second moments of its inputs are singular"
    return searched(weight, inputs, fmt, amax)._replace(fallback=why)


def gptq(weight: "Tensor", inputs: "InputMoments", fmt: Format, amax: float) -> Encoded | None:
    """Returns the bytes of an [out, in] weight in fp32, or None if the moments are singular.

    With the moments as U D U^T, for a unit upper triangle U, GPTQ spreads errors by the inverse of
    U. The panels before a panel act on it through U itself, so only its own square is inverted.
    """
    import torch

    from fpq_kernels.checked import round_panel

    size, (rows, cols) = fmt.block_cols, weight.shape
    activity = inputs.diagonal().to(weight.device).view(-1, size)
    blocks = activity.amax(1).argsort(descending=True, stable=True)
    order = activity.argsort(dim=1, descending=True, stable=True)[blocks] + size * blocks[:, None]
    # Cholesky's factor is U with both axes reversed, so columns are held last first.
    backwards = order.flatten().flip(0)
    if (factor := _factored(inputs.second_moments(backwards))) is None:
        return None
    importance = factor.diagonal().square()
    factor /= factor.diagonal().clone()[:, None]
    # A column of the weight is a row here. Once it is rounded, its error takes its place.
    work = weight.T.index_select(0, backwards)
    codes = torch.empty(cols, rows, dtype=torch.uint8, device=weight.device)
    scales = torch.empty(cols // size, rows, dtype=torch.uint8, device=weight.device)
    for stop in range(cols, 0, -_PANEL):
        own = slice(max(0, stop - _PANEL), stop)
        square = factor[own, own].T.flip(0, 1)
        identity = torch.eye(len(square), device=weight.device)
        spread = torch.linalg.solve_triangular(square, identity, upper=True, unitriangular=True)
        shifts = spread.T.flip(1) @ (factor[own, stop:] @ work[stop:])
        panel = work[own].flip(0).add_(shifts)
        found, of_blocks = round_panel(panel, fmt, amax, spread, importance[own].flip(0))
        codes[backwards[own].flip(0)] = found
        scales[blocks[(cols - stop) // size :][: len(of_blocks)]] = of_blocks
        # Each column's error is now from its updated value, and later panels need the original's.
        work[own] = (spread.T @ panel - shifts).flip(0)
    if not work.sum(0).isfinite().all():
        return None
    packed = codes[::2] | codes[1::2] << 4 if fmt.element.codes_per_byte == 2 else codes
    return Encoded.of(packed.T, scales.T, amax)


def _factored(moments: "Tensor") -> "Tensor | None":
    """Replaces the moments by their upper Cholesky factor, which spares a copy of them."""
    import torch

    diagonal = moments.diagonal().mul_(1 + SHRINKAGE)
    diagonal.add_(DAMPING * diagonal.mean())
    failure = torch.empty((), dtype=torch.int32, device=moments.device)
    torch.linalg.cholesky_ex(moments.T, out=(moments.T, failure))
    return None if failure or not moments.diagonal().isfinite().all() else moments


METHOD = Method(
    name="gptq",
    adapt=_adapt,
    solve=_solve,
    weighs_columns=True,
    needs_moments=True,
    least_tokens=least_tokens,
    smooths=True,
)
