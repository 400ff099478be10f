"""Reaches the keys and values that attention would put in a cache, without keeping any."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fpq_kernels.checked import fake_quantize
from fpq_kernels.internal import E2M1, E4M3, parse_format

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


def through_cache(fmt: str, x: Tensor, scale: Tensor) -> Tensor:
    """What a cache gives back for [batch, heads, tokens, width]. `scale` may be one for each head.

    NVFP4's blocks run along the width.
    """
    scale = scale.to(x.device).view(-1, 1, 1)
    scaled = x.detach().float() / scale
    if fmt == "fp8":
        found = scaled.clamp(-E4M3.max, E4M3.max).to(torch.float8_e4m3fn).float()
    else:
        found = fake_quantize(scaled.flatten(0, -2), parse_format(fmt), E2M1.max * E4M3.max)
        found = found.view(x.shape).add_(scaled, alpha=0)  # FP4 would otherwise hide NaN.
    return (found * scale).to(x.dtype)
