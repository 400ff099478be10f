"""Compares a product of quantized operands with the exact one, on some of its rows and columns.

The axis that is summed over is never sampled. A weight's gradient adds up over the tokens while its
error partly cancels, so a sample of tokens would give it too low an SQNR.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from fpq_kernels.checked import fake_quantize
from fpq_kernels.internal import Recipe

#: A sample has about this many elements, and at least this many lines.
_SAMPLE_ITEMS, _LEAST_LINES = 1 << 16, 32
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class SampledLines(NamedTuple):
    """Some lines of an operand, each of which runs along the axis that is summed over."""

    #: None for a quantized tensor with no original.
    exact: Tensor | None
    #: For each format: the lines as they are stored, or else a recipe and the whole tensor's amax.
    quantizers: Mapping[str, Tensor | tuple[Recipe, Tensor | float | None]]
    is_whole: bool

    def quantized(self, fmt: str, exact: Tensor) -> Tensor:
        """The lines in a format, given them in fp32."""
        if isinstance(how := self.quantizers[fmt], Tensor):
            return how.nan_to_num(0.0, 0.0, 0.0)
        recipe, amax = how
        return fake_quantize(exact, recipe.format, amax, recipe.seed)


def lines_of(x: Tensor, columnwise: bool, tile: int) -> Tensor:
    """Copies some rows of a matrix, or of its transpose, in runs that keep tiles whole."""
    lines = x.T if columnwise else x
    keep = max(_LEAST_LINES, _SAMPLE_ITEMS // lines.shape[1], tile)
    if keep >= len(lines):
        return lines.clone(memory_format=torch.contiguous_format)
    index = _spread(len(lines) // tile, keep // tile, tile, x.device)
    return x.index_select(int(columnwise), index).movedim(int(columnwise), 0).contiguous()


def product_sums(a: SampledLines, b: SampledLines, formats: tuple[str, ...]) -> Tensor:
    """With y exact and e its error: the sum of y^2, and then of e^2 and y e for each format."""
    assert a.exact is not None
    assert b.exact is not None
    left, right = (lines.float().nan_to_num(0.0, 0.0, 0.0) for lines in (a.exact, b.exact))
    quantized = (a.quantized(fmt, left) @ b.quantized(fmt, right).T for fmt in formats)
    products = torch.stack([left @ right.T, *quantized]).flatten(1).double()
    exact, errors = products[:1], products[1:] - products[:1]
    return torch.cat([exact.square().sum(1), errors.square().sum(1), (errors * exact).sum(1)])


@lru_cache(maxsize=1024)
def _spread(runs: int, count: int, length: int, device: torch.device) -> Tensor:
    """Steps by the golden ratio, which never falls in step with sequences or heads.

    It is the same in every step, so that a change in a figure is not a change of sample.
    """
    step = next(n for n in range(int(runs * _GOLDEN_RATIO), runs + 2) if math.gcd(n, runs) == 1)
    starts = torch.arange(count, device=device) * step % runs * length
    return (starts[:, None] + torch.arange(length, device=device)).flatten()
