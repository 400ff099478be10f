"""What a calibration learns of a layer's inputs, and the bytes that it then chooses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.internal import Format, swap_if
from fpq_kernels.searching import search_quantize
from fpqcli.checkpoints.dumps import Recording
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.models.gptq import gptq
from fpqcli.models.job import chosen_device
from fpqcli.models.sources import Source

#: GPTQ needs at least this many tokens, and one for every so many inputs.
_LEAST_TOKENS, _INPUTS_PER_TOKEN = 32, 8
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


class Chosen(NamedTuple):
    """The bytes of the weights that share a tensor scale, one after another."""

    codes: NDArray[np.uint8]
    scales: NDArray[np.uint8]
    amax: float
    #: Why the search stood in for GPTQ, if it did.
    fallback: str = ""


def choose_bytes(weights: Sequence[Tensor], seen: InputMoments, fmt: Format) -> Chosen:
    """Runs GPTQ if the full moments were kept and can bear it, or else the weighted search."""
    weight = torch.cat([part.float() for part in weights])
    if not np.isfinite(amax := float(weight.abs().max())):
        raise ValueError("it holds NaN or Inf")
    found, fallback = None, ""
    if seen.is_full and seen.tokens < max(_LEAST_TOKENS, weight.shape[1] // _INPUTS_PER_TOKEN):
        fallback = f"only {seen.tokens:,} of the calibration's tokens reached it"
    elif seen.upper is not None:
        moments = seen.upper.triu()
        found = gptq(weight, moments.add_(seen.upper.triu(1).T).to(weight.device), fmt, amax)
        fallback = "" if found else "the second moments of its inputs are singular"
    if found is None:
        given = amax if fmt.has_tensor_scale else None
        found = search_quantize(weight, fmt.name, amax=given, weights=seen.squares)[:2]
    codes, scales = (part.view(torch.uint8).cpu().numpy() for part in found)
    return Chosen(codes, scales, amax, fallback)


def chosen_from_dump(
    tensors: Sequence[TensorInfo], recording: Recording | None, fmt: Format, device: str
) -> tuple[Chosen, list[int]]:
    """Runs GPTQ on the tokens that a dump kept. Also returns how many rows each weight has."""
    device, seen = chosen_device(device), InputMoments(True)
    for sample in recording.samples if recording else ():
        seen.add(
            torch.from_numpy(np.array(sample.inputs.floats())).to(device).nan_to_num(0.0, 0.0, 0.0)
        )
    is_transposed = bool(recording and recording.input_first)
    sources = [
        Source(t, t.name, swap_if(is_transposed, t.view.matrix), 0, is_transposed) for t in tensors
    ]
    weights = [source.read(band).to(device) for source in sources for band in source.bands]
    return choose_bytes(weights, seen, fmt), [source.shape[0] for source in sources]
