"""The two quick routes by which torch.compile's own code allocates and checks tensors.

Each saves about a microsecond, which is a quarter of a small call. Neither is public, so a torch
that lacks them gets the public way instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_GUARDS: Any = getattr(getattr(torch._C, "_dynamo", None), "guards", None)

#: Takes a shape, strides and a dtype.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


def allocator(device: torch.device) -> Allocator:
    """A function that makes uninitialised tensors on this device."""
    quick: Allocator | None = getattr(_GUARDS, "_empty_strided_cpu", None)
    if quick is not None and device.type == "cpu":
        return quick
    # empty_strided parses its arguments faster than empty.
    empty = torch.empty_strided
    return lambda shape, strides, dtype: empty(shape, strides, dtype=dtype, device=device)


def lookalike_test(*examples: Tensor) -> Callable[..., bool]:
    """A test of whether tensors have the class, dtype, device, shape and strides of these.

    It may reject tensors that have, so a rejection calls for a closer look.
    """
    try:
        guards = _GUARDS.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError):
        return lambda *_: False
    test: Callable[..., bool] = guards.check
    return test
