"""The record that describes a method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fpq_kernels.internal import Format, FormatError
from fpqcli.errors import FpqError
from fpqcli.quantizing.encoded import Encoded

if TYPE_CHECKING:
    from torch import Tensor

    from fpqcli.models.moments import InputMoments


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to choose codes and scales: its needs, the formats that it takes, and its solver."""

    name: str
    #: Gives the format whose scales it writes, such as `nvfp4:search` for `nvfp4`. For a format
    #: that it does not take, this raises FormatError with the reason.
    adapt: Callable[[Format], Format] = lambda fmt: fmt
    #: Chooses the bytes of an [out, in] weight in fp32, given what its inputs were, the adapted
    #: format, and the weight's amax. Without it, or where it returns None, the format rounds.
    solve: "Callable[[Tensor, InputMoments, Format, float], Encoded | None] | None" = None
    #: Whether a scale search counts each column's error by the mean square of that input.
    weighs_columns: bool = False
    #: Whether it needs the whole matrix of its inputs' second moments, and so cannot do without
    #: them.
    needs_moments: bool = False
    #: The fewest tokens of text that it needs for a layer with this many inputs.
    least_tokens: Callable[[int], int] = lambda _: 0
    #: Whether quantized NVFP4 inputs are smoothed before it runs.
    smooths: bool = False
    #: Whether nobody asked for it, so that it gives way to a format's own options.
    is_default: bool = False

    def takes(self, fmt: Format) -> bool:
        """Whether it can write this format."""
        try:
            return bool(self.adapt(fmt))
        except FormatError:
            return False

    def format_for(self, fmt: Format) -> Format:
        """The format whose scales this method writes for `fmt`. Raises if it does not take it."""
        try:
            return self.adapt(fmt)
        except FormatError as error:
            problem = f"the method {self.name} cannot go with {fmt}, since {error}"
            raise FpqError(f"{problem}. Use another format, or --method nearest.") from None
