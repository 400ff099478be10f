"""Reaches the keys and values that attention would put in a cache, without keeping any."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fpq_kernels.internal import E4M3

#: From the number of a block and its keys and values, to those that attention is to use.
Change = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class KvTap:
    """Stands in for the cache of one block's attention."""

    def __init__(self, block: int, change: Change) -> None:
        self.block, self.change, self.was_called = block, change, False

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The one method of a cache that attention calls."""
        self.was_called = True
        return self.change(self.block, keys, values)


def tap_attention(block: nn.Module, number: int, change: Change) -> tuple[str, KvTap] | None:
    """Gives the block's attention a tap for a cache. Returns its name within the block."""
    for name, module in block.named_modules():
        parameters = inspect.signature(module.forward).parameters
        keyword = next(
            (k for k in ("cache", "past_key_values", "layer_past") if k in parameters), None
        )
        if keyword and type(module).__name__.endswith(("Attention", "MLA")):
            extra = {keyword: (tap := KvTap(number, change))}
            module.register_forward_pre_hook(
                lambda _, args, kwargs, extra=extra: (args, kwargs | extra), with_kwargs=True
            )
            return name, tap
    return None


def through_fp8(x: Tensor, scale: Tensor) -> Tensor:
    """What an E4M3 cache gives back for [batch, heads, tokens, width], with scales by head."""
    scale = scale.to(x.device).view(-1, 1, 1)
    codes = (x.float() / scale).clamp(-E4M3.max, E4M3.max).to(torch.float8_e4m3fn)
    return (codes.float() * scale).to(x.dtype)
