"""Turns a layer's tensors into the plain matrices that this rank's GEMM multiplies."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fpq_kernels.internal import Pair
from fpq_kernels.live import copies_of, decoded, stored_parts

_MEASURABLE = (torch.bfloat16, torch.float16, torch.float32)


class Weight(NamedTuple):
    """This rank's part of a layer's weight, as [out, in]."""

    #: A plain matrix, or a quantized tensor of torchao or Transformer Engine.
    local: Any
    #: The first output and the first input channel of that part.
    origin: Pair = (0, 0)
    #: Whether the ranks of a tensor-parallel group have other parts of it.
    is_shard: bool = False

    @property
    def shape(self) -> Pair:
        """The output and the input channels that this rank has."""
        return self.local.shape[0], self.local.shape[1]

    def as_matrix(self) -> "Weight":
        """The same weight, with any leading axes joined to that of its outputs."""
        return self._replace(local=self.local.flatten(0, -2)) if self.local.dim() > 2 else self

    def of_expert(self, number: int) -> "Weight":
        """The weight of one of this rank's experts, if this is a stack of them."""
        return self._replace(local=self.local[number])

    def transposed(self) -> "Weight":
        """The same weight, for a layer that holds it as [in, out]."""
        return Weight(self.local.t(), (self.origin[1], self.origin[0]), self.is_shard)

    def own_channels(self, x: Any, axis: int) -> Any:
        """Cuts this rank's outputs (axis 0) or inputs (axis 1) out of a matrix that has all."""
        start, count = self.origin[axis], self.shape[axis]
        return x[:, start : start + count] if self.is_shard and x.shape[-1] > count else x


def weight_of(module: nn.Module, name: str) -> Weight:
    """Reads a module's weight without changing any state."""
    if not parametrize.is_parametrized(module, name):
        return as_weight(getattr(module, name))
    # In training, spectral_norm takes a step of its power iteration at every read.
    training = [m for m in module.get_submodule(f"parametrizations.{name}").modules() if m.training]
    try:
        for part in training:
            part.training = False
        return as_weight(getattr(module, name))
    finally:
        for part in training:
            part.training = True


def whole_shape(parameter: Any) -> tuple[int, ...]:
    """A parameter's shape. DeepSpeed's ZeRO-3 leaves a parameter empty between its uses."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def as_weight(tensor: Any) -> Weight:
    """Finds this rank's part of a weight, which may be a DTensor."""
    if not hasattr(tensor, "device_mesh"):
        return Weight(_unwrapped(tensor))
    origin, mesh = [0] * tensor.dim(), tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if (dim := getattr(placement, "dim", None)) is not None:
            origin[dim] += mesh.get_coordinate()[axis] * -(-tensor.shape[dim] // mesh.size(axis))
    return Weight(local_part(tensor), (origin[-2], origin[-1]), True)


def local_part(x: Any) -> Any:
    """The values that this rank holds of a tensor, which may be a DTensor."""
    if hasattr(x, "device_mesh"):
        if any(placement.is_partial() for placement in x.placements):
            raise TypeError("a DTensor has not been reduced, so no rank holds its values")
        x = x._local_tensor
    return _unwrapped(x.wait() if type(x).__name__ == "AsyncCollectiveTensor" else x)


def token_rows(x: Any, dtype: torch.dtype | None = None) -> Any:
    """An activation as a matrix with a row for each token, cast as autocast to `dtype` would.

    One that is already quantized is returned as it is.
    """
    x = local_part(x)
    if is_quantized(x):
        return x
    if x.is_nested:
        return torch.cat([token_rows(part, dtype) for part in x.unbind()])
    x = x.detach().reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return x.to(dtype) if dtype and x.dtype in _MEASURABLE else x


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives a GEMM on x's device, or None if autocast is off."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def is_quantized(x: Any) -> bool:
    """Whether this is a quantized tensor of torchao or Transformer Engine."""
    return type(x) not in (Tensor, nn.Parameter) and bool(copies_of(x))


def dense(x: Any, dtype: torch.dtype | None = None) -> Tensor:
    """The values of a matrix that may be quantized."""
    if is_quantized(x):
        parts = stored_parts((copies_of(x) or [])[0], None)
        x = torch.cat([decoded(part) for part in parts])
    values: Tensor = x.detach()
    return values.to(dtype or values.dtype)


def _unwrapped(x: Any) -> Any:
    """Training libraries wrap a plain weight in a subclass that quantizes it as it is used."""
    if hasattr(x, "__tensor_flatten__") and not x.is_nested and not is_quantized(x):
        inner = (getattr(x, name) for name in x.__tensor_flatten__()[0])
        return next((t for t in inner if (t.shape, t.dtype) == (x.shape, x.dtype)), x)
    return x
