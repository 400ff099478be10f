"""What a watch asks of a model's trainable weights as a whole."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from fpqcli.models.local_tensors import local_part


def nonfinite_weight(stages: Sequence[nn.Module]) -> str | None:
    """The name of a weight that holds NaN or Inf on this rank. It waits for the device."""
    for name, parameter in _trainable(stages):
        values = local_part(getattr(parameter, "ds_tensor", parameter))  # ZeRO-3's own part
        is_plain = type(values) in (Tensor, nn.Parameter) and values.is_floating_point()
        # FSDP frees the memory of a parameter that it has sharded again.
        if is_plain and values.itemsize > 1 and _has_values(values):
            extremes = torch.stack(torch.aminmax(values.detach()))
            if not extremes.isfinite().all():
                return name
    return None


def versions_of(stages: Sequence[nn.Module]) -> list[int]:
    """Numbers that change when an optimizer updates the weights in place."""
    return [parameter._version for _, parameter in islice(_trainable(stages), 8)]


def _has_values(x: Tensor) -> bool:
    return x.numel() > 0 and not x.is_meta and x.untyped_storage().size() > 0


def _trainable(stages: Sequence[nn.Module]) -> Iterator[tuple[str, Any]]:
    named = (pair for stage in stages for pair in stage.named_parameters())
    return (pair for pair in named if pair[1].requires_grad)
