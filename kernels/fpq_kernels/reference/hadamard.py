"""Transformer Engine's random Hadamard transform of each run of 16 along a row.

A last run of fewer than 16 has no room for 16 outputs, and stays as it is.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fpq_kernels.elements import BFLOAT16_MAX, FLOAT32_MAX


def rotate(x: Tensor, signs: int) -> Tensor:
    """Rounded to bf16, saturating."""

    def transform(runs: Tensor) -> Tensor:
        quarter = _butterflies(runs * (_signs(signs, x.device) / 16))
        # Adding zero turns -0 into +0, as a matrix product does.
        rounded = (quarter * 4 + 0.0).clamp(-BFLOAT16_MAX, BFLOAT16_MAX).bfloat16().float()
        return torch.where(quarter.isfinite(), rounded, quarter)

    return _on_full_runs(x, transform)


def unrotate(q: Tensor, signs: int) -> Tensor:
    def transform(runs: Tensor) -> Tensor:
        quarter = _butterflies(runs.clamp(-FLOAT32_MAX, FLOAT32_MAX) / 16)
        return (quarter * (_signs(signs, q.device) * 4)).clamp(-FLOAT32_MAX, FLOAT32_MAX)

    return _on_full_runs(q, transform)


def _on_full_runs(x: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
    count = x.shape[1] // 16
    runs = x[:, : count * 16].reshape(len(x), count, 16)
    return torch.cat([transform(runs).flatten(1), x[:, count * 16 :]], dim=1)


def _signs(mask: int, device: torch.device) -> Tensor:
    return (
        1 - 2 * (torch.full((16,), mask, device=device) >> torch.arange(16, device=device) & 1)
    ).float()


def _butterflies(runs: Tensor) -> Tensor:
    """Fixes the order of summation. Inputs come divided by 16, so no partial sum overflows."""
    for distance in (1, 2, 4, 8):
        a, b = torch.unflatten(runs, -1, (8 // distance, 2, distance)).unbind(-2)
        runs = torch.stack([a + b, a - b], dim=-2).flatten(-3)
    return runs
