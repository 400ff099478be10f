"""Compares a product of quantized operands with the exact one, on some of its rows and columns.

The axis that is summed over is never sampled. A weight's gradient adds up over the tokens while its
error partly cancels, so a sample of tokens would give it too low an SQNR.
"""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fpq_kernels.checked import fake_quantize
from fpq_kernels.internal import Recipe

#: A sample has about this many elements, and at least this many lines.
_SAMPLE_ITEMS, _LEAST_LINES = 1 << 16, 32
#: A row of a product is lost if its squared error is over this share of its own energy.
_LOST_SHARE = 0.5
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class SampledLines(NamedTuple):
    """Some lines of an operand, each of which runs along the axis that is summed over."""

    #: None for a quantized tensor with no original.
    exact: Tensor | None
    #: For each format that quantizes them: the stored lines, or a recipe and the tensor's amax.
    quantizers: Mapping[str, Tensor | tuple[Recipe, Tensor | float | None]]
    is_whole: bool

    def quantized(self, fmt: str, exact: Tensor) -> Tensor:
        """The lines in a format, given them in fp32."""
        if (how := self.quantizers.get(fmt)) is None:
            return exact
        if isinstance(how, Tensor):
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


def product_sums(a: SampledLines, b: SampledLines, formats: Iterable[str]) -> Tensor:
    """Compares the product of the quantized lines with the exact one, y, whose error is e.

    It gives the sum of y^2 and the number of y's rows that are not zero. Then come the sums of e^2,
    those of y e, and the numbers of rows that are lost, each with an entry for every format.
    """
    assert a.exact is not None
    assert b.exact is not None
    left, right = (lines.float().nan_to_num(0.0, 0.0, 0.0) for lines in (a.exact, b.exact))
    quantized = (a.quantized(fmt, left) @ b.quantized(fmt, right).T for fmt in formats)
    products = torch.stack([left @ right.T, *quantized]).double()
    exact, errors = products[:1], products[1:] - products[:1]
    signal, noise = exact.square().sum(2), errors.square().sum(2)
    is_lost = (noise > _LOST_SHARE * signal) & (signal > 0)
    by_row = signal, (signal > 0).double(), noise, (errors * exact).sum(2), is_lost.double()
    return torch.cat(by_row).sum(1)


def outlier_figures(row_energy: Tensor, rows: Tensor) -> Tensor:
    """How far the loudest row stands out, its index, and how far the hottest column stands out.

    The first is a ratio of energies, to the median row that is not zero. The last is one to the
    mean of all but the hottest sixteenth of the columns. It is taken on some `rows`, each scaled to
    the same energy, so that one loud token does not make a column hot.
    """
    loudest, index = row_energy.max(0)
    usual = row_energy.where(row_energy > 0, torch.nan).nanmedian()
    squares = functional.normalize(rows.double().nan_to_num(0.0, 0.0, 0.0), eps=1e-300).square()
    columns = squares.sum(0).sort(descending=True).values
    rest = columns[max(1, len(columns) // 16) :].mean()
    return torch.stack([loudest / usual, index.double(), columns[0] / rest])


@lru_cache(maxsize=1024)
def _spread(runs: int, count: int, length: int, device: torch.device) -> Tensor:
    """Steps by the golden ratio, which never falls in step with sequences or heads.

    It is the same in every step, so that a change in a figure is not a change of sample.
    """
    step = next(n for n in range(int(runs * _GOLDEN_RATIO), runs + 2) if math.gcd(n, runs) == 1)
    starts = torch.arange(count, device=device) * step % runs * length
    return (starts[:, None] + torch.arange(length, device=device)).flatten()
