"""The scale search for FP4: each block keeps the nearby scale that gives it the least error."""

import torch
from torch import Tensor

from fpq_kernels.elements import E4M3
from fpq_kernels.formats import Format
from fpq_kernels.reference import casts
from fpq_kernels.reference.blocking import to_runs
from fpq_kernels.reference.scales import Scales, scales_of_codes

#: What is added to a block's usual E4M3 code. Of two candidates with equal errors, the first wins.
E4M3_OFFSETS = (0, -1, -2, -3, 1, 2, 3, 4, 5, 6, 7, 8)
_LARGEST_E4M3_CODE = 126


def searched_scales(
    fmt: Format, usual: Scales, runs: Tensor, amax: Tensor, weights: Tensor | None
) -> Scales:
    """Improves on the `usual` scales. `weights` has a factor for each column's squared error."""
    sizes, code = runs.abs(), usual.code.int()
    factors = None if weights is None else to_runs(weights[None], fmt)

    def error(candidate: Tensor) -> Tensor:
        """Sums in index order, in units of the candidate's own scale."""
        y = sizes * scales_of_codes(fmt, candidate, amax).encode[..., None]
        deltas = casts.round_to(fmt.element, y) - y
        terms = deltas * deltas if factors is None else (deltas * deltas) * factors
        total = torch.zeros_like(usual.encode)
        for term in terms.unbind(-1):
            total = total + term
        return total

    if not fmt.has_tensor_scale:
        # The only other candidate is half the usual scale, since twice it offers no new value.
        lower = (code - 1).clamp(min=0)
        best = torch.where(error(lower) * 0.25 < error(code), lower, code)
        return scales_of_codes(fmt, best, amax)

    # A scale of zero would hide its error, so only a block of zeros keeps one.
    least = (sizes > 0).any(dim=2).int()
    best = code = code.maximum(least)
    best_error = None
    for offset in E4M3_OFFSETS:
        candidate = (code + offset).maximum(least).clamp(max=_LARGEST_E4M3_CODE)
        scale = casts.decode(E4M3, candidate)
        total = error(candidate) * (scale * scale)
        if best_error is None:
            best_error = total
        better = total < best_error
        best, best_error = candidate.where(better, best), total.where(better, best_error)
    return scales_of_codes(fmt, best, amax)
