"""What a calibration learns of a layer's inputs."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fpqcli.runtime.ranks import Ranks

#: Second moments are symmetric, so only the upper triangle's panels of this width are summed.
_PANEL = 256
_ITEMS_AT_ONCE = 1 << 24


@dataclass
class InputMoments:
    """Sums over the tokens that a layer has seen."""

    #: Whether to keep the whole matrix of second moments, as GPTQ needs.
    is_full: bool
    tokens: int = 0
    #: The largest magnitude of each column.
    peaks: Tensor | None = None
    squares: Tensor | None = None
    #: The rows of the second moments, a panel at a time and from the diagonal on.
    panels: list[Tensor] = field(default_factory=list)

    def add(self, x: Tensor) -> None:
        """Takes a matrix with a row for each token. NaN and Inf raise ValueError."""
        for rows in torch.split(x, max(1, _ITEMS_AT_ONCE // x.shape[1])):
            self._add(rows.float())

    def _add(self, x: Tensor) -> None:
        if not (peaks := x.abs().amax(0)).isfinite().all():
            raise ValueError("its inputs hold NaN or Inf")
        self.tokens += len(x)
        self.peaks = peaks if self.peaks is None else peaks.maximum(self.peaks)
        squares = x.square()
        self.squares = squares.sum(0).double() + (0 if self.squares is None else self.squares)
        if self.is_full:
            # At unit RMS, the few tokens with huge activations do not drown all the others.
            x = x * squares.mean(1, keepdim=True).clamp_(min=torch.finfo(x.dtype).tiny).rsqrt_()
            self._make_panels(x)
            for start, panel in self._placed_panels():
                panel.addmm_(x[:, start : start + _PANEL].T, x[:, start:])

    def merge(self, ranks: Ranks, owner: int, device: str) -> None:
        """Adds the sums of every rank to those of `owner`. Every rank must call it."""
        own = [t.cpu() for t in (self.peaks, self.squares) if t is not None]
        if ranks.size == 1 or not (seen := [s for s in ranks.exchange((self.tokens, own)) if s[0]]):
            return
        peaks, squares = (torch.stack([sums[n] for _, sums in seen]).to(device) for n in (0, 1))
        self.tokens, self.peaks, self.squares = (
            sum(s[0] for s in seen),
            peaks.amax(0),
            squares.sum(0),
        )
        if self.is_full:
            self._make_panels(peaks)
            for panel in self.panels:
                ranks.add_up(panel, owner)

    @property
    def amax(self) -> float:
        """The largest magnitude of all."""
        return 0.0 if self.peaks is None else float(self.peaks.max())

    def divide(self, factors: Tensor) -> None:
        """Makes the sums those of the same inputs with each column divided by a factor."""
        assert self.peaks is not None
        assert self.squares is not None
        self.peaks /= factors
        self.squares /= factors.square()
        for start, panel in self._placed_panels():
            panel.div_(factors[start : start + _PANEL].outer(factors[start:]))

    def diagonal(self) -> Tensor:
        """The diagonal of the second moments. They must have been kept, and have seen a token."""
        return torch.cat([panel.diagonal() for panel in self.panels])

    def second_moments(self, order: Tensor) -> Tensor:
        """A copy of the whole symmetric matrix, with its rows and columns in this order."""
        whole, places = self.panels[0].new_empty(len(order), len(order)), order.argsort()
        for n, (start, panel) in enumerate(self._placed_panels()):
            above = (p[:, start - at :][:, :_PANEL].T for at, p in self._placed_panels()[:n])
            whole[places[start : start + _PANEL]] = torch.cat([*above, panel], 1)[:, order]
        return whole

    def _make_panels(self, like: Tensor) -> None:
        widths = range(like.shape[1], 0, -_PANEL)
        self.panels = self.panels or [like.new_zeros(min(_PANEL, n), n) for n in widths]

    def _placed_panels(self) -> list[tuple[int, Tensor]]:
        return [(n * _PANEL, panel) for n, panel in enumerate(self.panels)]
