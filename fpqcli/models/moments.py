"""What a calibration learns of a layer's inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

#: Second moments are symmetric, so only the upper triangle's panels of this width are summed.
_PANEL = 256


@dataclass
class InputMoments:
    """Sums over the tokens that a layer has seen."""

    #: Whether to keep the whole matrix of second moments, as GPTQ needs.
    is_full: bool
    tokens: int = 0
    #: The largest magnitude of each column.
    peaks: Tensor | None = None
    squares: Tensor | None = None
    upper: Tensor | None = None

    def add(self, x: Tensor) -> None:
        """Takes a matrix with a row for each token. NaN and Inf raise ValueError."""
        x, width = x.float(), x.shape[1]
        if not (peaks := x.abs().amax(0)).isfinite().all():
            raise ValueError("its inputs hold NaN or Inf")
        self.tokens += len(x)
        self.peaks = peaks if self.peaks is None else peaks.maximum(self.peaks)
        squares = x.square()
        self.squares = squares.sum(0).double() + (0 if self.squares is None else self.squares)
        if self.is_full:
            # At unit RMS, the few tokens with huge activations do not drown all the others.
            x = x * squares.mean(1, keepdim=True).clamp_(min=torch.finfo(x.dtype).tiny).rsqrt_()
            self.upper = x.new_zeros(width, width) if self.upper is None else self.upper
            for start in range(0, width, _PANEL):
                span = slice(start, start + _PANEL)
                self.upper[span, start:].addmm_(x[:, span].T, x[:, start:])

    @property
    def amax(self) -> float:
        """The largest magnitude of all."""
        return 0.0 if self.peaks is None else float(self.peaks.max())

    def divide(self, factors: Tensor) -> None:
        """Makes the sums those of the same inputs with each column divided by a factor."""
        divisors = factors, factors.square(), factors.outer(factors)
        for sums, divisor in zip((self.peaks, self.squares, self.upper), divisors, strict=True):
            if sums is not None:
                sums.div_(divisor)

    def second_moments(self) -> Tensor:
        """A copy of the whole symmetric matrix. It must have been kept, and have seen a token."""
        assert self.upper is not None
        return self.upper.triu().add_(self.upper.triu(1).T)
