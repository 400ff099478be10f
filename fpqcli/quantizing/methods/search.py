"""Gives each FP4 block the nearby scale with the least squared error.

The search itself is a kernel, which the writer runs without torch when the inputs come from a dump
or are unknown. Wider elements have nothing to gain from it, and are rounded to nearest.
"""

from typing import TYPE_CHECKING

from fpq_kernels.internal import Format, FormatError, with_search
from fpqcli.quantizing.encoded import Encoded
from fpqcli.quantizing.methods.method import Method

if TYPE_CHECKING:
    from torch import Tensor

    from fpqcli.models.moments import InputMoments


def searched_format(fmt: Format) -> Format:
    """The format with searched scales, unless one of its options already chooses them."""
    try:
        return with_search(fmt)
    except FormatError:
        raise FormatError("it chooses the scales itself") from None


def searched(weight: "Tensor", inputs: "InputMoments", fmt: Format, amax: float) -> Encoded:
    """The bytes of the search, with each column's error weighted by its input's mean square."""
    from fpq_kernels.checked import search_quantize

    given = amax if fmt.has_tensor_scale else None
    codes, scales, _ = search_quantize(weight, fmt, given, inputs.squares)
    return Encoded.of(codes, scales, amax)


def _solve(weight: "Tensor", inputs: "InputMoments", fmt: Format, amax: float) -> Encoded | None:
    return searched(weight, inputs, fmt, amax) if fmt.search else None


METHOD = Method(name="search", adapt=searched_format, solve=_solve, weighs_columns=True)
