"""Seeds for stochastic rounding that are fresh at each call, and repeat when a call is recomputed.

A layer's state is a tensor on its device, so drawing never waits, and works in a CUDA graph. Its
first row has the latest seed. The others have the seeds of recent forward calls, each beside a
checksum of that call's input, by which activation checkpointing finds it again.
"""

import hashlib

import torch
from torch import Tensor

from fpqcli.models.hooks import is_recomputing

#: How many forward calls of one layer may wait for their backward pass.
_REMEMBERED = 256


def new_state(identity: object, device: torch.device) -> Tensor:
    """The state of a layer. States with the same `identity` give the same seeds."""
    first = int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:7])
    with torch.inference_mode(False):
        return torch.full(
            (1 + _REMEMBERED, 2), first, device="cpu" if device.type == "meta" else device
        )


@torch.library.custom_op("fpq_emulate::next_seed", mutates_args=())
def next_seed(state: Tensor, x: Tensor, is_forward: bool) -> Tensor:
    """A seed for a product of x, which may also use the number after it.

    A compiler must not know that the state changes, or it would refuse to recompute the call.
    """
    latest, calls = state.data[0, 0], state.data[1:]
    if not is_forward:
        return latest.add_(2).to(x.device, copy=True)
    checksum = x.detach().sum(1).float().view(torch.int32).sum().to(state.device)
    if is_recomputing():
        place = (calls[:, 1] == checksum).int().argmax(0, keepdim=True)
        seed = calls.index_select(0, place)[0, 0]
    else:
        seed = latest.add_(2)
        calls.copy_(torch.cat([torch.stack([seed, checksum])[None], calls[:-1]]))
    return seed.to(x.device, copy=True)


next_seed.register_fake(lambda state, x, _: x.new_empty((), dtype=torch.int64))
