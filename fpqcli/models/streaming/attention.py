"""Runs a model's own attention on a band of queries at a time, so memory follows the length.

A mask for a sliding window, and the scores of eager attention, otherwise grow with its square.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

#: Shorter sequences run just as transformers runs them.
_LONGEST_WHOLE = 1024
#: The most scores that exist at once.
_BAND_ITEMS = 1 << 24


class _LazyMask(Tensor):
    """A mask that is made a band at a time, or whole if a model computes on it."""

    make: Callable[..., Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda mask: mask.make(), (args, kwargs or {}))
        return func(*args, **kwargs)


def attend_in_bands(model: Any) -> None:
    """Switches a model over, if its attention goes through transformers' common interface."""
    config = model.config.get_text_config()
    if model._supports_attention_backend and config._attn_implementation in ("sdpa", "eager"):
        config._attn_implementation = f"banded_{config._attn_implementation}"


def _mask(kind: str, **how: Any) -> Tensor | None:
    make = partial(AttentionMaskInterface()[kind], **how)
    is_causal = how.get("mask_function") is masking_utils.causal_mask_function
    needs_none = kind == "sdpa" and is_causal and how.get("allow_is_causal_skip")
    if needs_none or how.get("q_length", 0) <= _LONGEST_WHOLE:
        whole: Tensor | None = make()
        return whole
    mask = torch.empty(0).as_subclass(_LazyMask)
    mask.make = partial(make, allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return mask


def _attend(
    kind: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **how: Any,
) -> Any:
    own = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    attend, mask = AttentionInterface().get(kind, own), attention_mask
    if not isinstance(mask, _LazyMask):
        return attend(module, query, key, value, mask, **how)
    if any(isinstance(extra, Tensor) and extra.dim() > 2 for extra in how.values()):
        return attend(module, query, key, value, mask.make(), **how)  # Such as a bias by position.
    step, parts = max(16, _BAND_ITEMS // key.shape[2] // query.shape[:2].numel()), []
    # The last band sees most keys. Taken first, it leaves holes in the heap that the others fit.
    for start in reversed(range(0, query.shape[2], step)):
        queries = query[:, :, start : start + step]
        offset = key.shape[2] - query.shape[2] + start
        band = mask.make(q_length=queries.shape[2], q_offset=offset)
        seen = (band if band.dtype is torch.bool else band == 0).flatten(0, 2).any(0).nonzero()
        span = slice(int(seen[0]), int(seen[-1]) + 1)
        parts.append(
            attend(module, queries, key[:, :, span], value[:, :, span], band[..., span], **how)[0]
        )
    return torch.cat(parts[::-1], 1), None


for _kind in ("sdpa", "eager"):
    AttentionInterface.register(f"banded_{_kind}", partial(_attend, _kind))
    AttentionMaskInterface.register(f"banded_{_kind}", partial(_mask, _kind))
