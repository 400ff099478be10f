"""Evens out the channels of a norm's output, so that its FP4 blocks lose less.

Each channel of the norm's weight is divided by a factor, and the layers that it feeds have that
column multiplied by it. The model computes the same function, and engines need nothing new.
"""

import torch
from torch import Tensor

from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.models.moments import InputMoments
from fpqcli.models.sources import whole_tensor

#: The power of a channel's ratio of input size to weight size that moves into the weights.
_STRENGTH = 0.5
_MOST = 16.0


def smooth(norm: TensorInfo, weight: Tensor, inputs: InputMoments) -> bytes:
    """Changes `weight` and `inputs` in place, and returns the bytes of the norm's new weight."""
    old = whole_tensor(norm).to(weight.device, getattr(torch, norm.dtype))
    new, factors = _smoothed_norm(old, weight, inputs.diagonal())
    inputs.divide(factors)
    weight.mul_(factors)
    return new.view(torch.uint8).cpu().numpy().tobytes()


def _smoothed_norm(norm: Tensor, weight: Tensor, input_squares: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the norm's new weight in its own dtype, and the factors that it was divided by.

    `weight` is that of all the layers that the norm feeds, and `input_squares` has a sum for each
    of its columns.
    """
    logs = _STRENGTH / 2 * (input_squares.log() - 2 * torch.linalg.vector_norm(weight, dim=0).log())
    # A channel that is all zeros on either side is left as it is.
    is_live = logs.isfinite()
    wanted = torch.where(is_live, logs - logs[is_live].mean(), 0.0).exp().clamp(1 / _MOST, _MOST)
    new = (norm / wanted).to(norm.dtype)
    new = torch.where(new.isfinite() & (new != 0), new, norm)
    # The factors are taken after rounding, so that the weights make up for that too.
    return new, torch.where(new != 0, norm.float() / new.float(), 1.0)
