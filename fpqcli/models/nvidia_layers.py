"""Taps for the layers of Transformer Engine and Megatron, which are known by their classes' names.

Neither library is imported. The facts come from Transformer Engine 2.21's pytorch/module/, and from
Megatron's core/tensor_parallel/layers.py.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fpqcli.checkpoints.dumps import member_name
from fpqcli.models.local_tensors import Weight, as_weight, dense, local_part, token_rows, weight_of
from fpqcli.models.taps import Mlp, Reading, Tap, TokenShards, read_linear

_SPLIT_AXES = {"column": 0, "row": 1}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": partial(functional.gelu, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "srelu": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
#: Each gated activation, with the one that it applies to the first half of its input.
_GATED = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu"}
_GATED |= {"swiglu": "silu", "glu": "sigmoid"}


def class_names(module: Any) -> set[str]:
    """The names of a module's class and of its bases."""
    return {kind.__name__ for kind in type(module).__mro__}


def nvidia_tap(name: str, module: Any) -> Tap | None:
    """Returns None for a module of any other class."""
    classes = class_names(module)
    if "LayerNormMLP" in classes and hasattr(module, "fc1_weight"):
        if module.activation not in (*_ACTIVATIONS, *_GATED, "clamped_swiglu"):
            return None
        layers = [member_name(name, role) for role in ("fc1", "fc2")]
        read = partial(_read_mlp, partial(_layer_norm_mlp, layers, module), module)
        shards = _token_shards(module, "column", "row")
        return Tap(module, layers, ("fc1_weight", "fc2_weight"), read, token_shards=shards)
    if "TEFusedMLP" in classes:  # It never calls its two layers, and gives their hooks no tensor.
        layers = [member_name(name, role) for role in ("linear_fc1", "linear_fc2")]
        read = partial(_read_mlp, partial(_fused_mlp, layers, module), module.linear_fc1)
        weights, shards = (
            ("linear_fc1.weight", "linear_fc2.weight"),
            _token_shards(module.linear_fc1, "column", "row"),
        )
        return Tap(module, layers, weights, read, token_shards=shards)
    has_weight = hasattr(module, "weight_names") or "weight" in module._parameters
    if classes & {"Linear", "LayerNormLinear"} and has_weight and hasattr(module, "in_features"):
        names = list(getattr(module, "weight_names", ["weight"]))
        shards = _token_shards(module, getattr(module, "parallel_mode", None))
        read = partial(_read_linear, name, module, names)
        return Tap(module, [name], names, read, token_shards=shards)
    for kind, mode in (("ColumnParallelLinear", "column"), ("RowParallelLinear", "row")):
        if kind in classes and hasattr(module, "weight"):
            read = partial(_read_megatron, name, module, mode)
            return Tap(module, [name], ["weight"], read, 2, 0, _token_shards(module, mode))
    return None


def _token_shards(module: Any, *modes: str | None) -> TokenShards | None:
    """A column-parallel layer gathers its input, and a row-parallel one scatters its output."""
    group = getattr(module, "tp_group", None)
    is_divided = (
        getattr(module, "sequence_parallel", False) and group is not None and group.size() > 1
    )
    if not is_divided or getattr(module, "explicit_expert_comm", False):
        return None
    return TokenShards(group, "column" in modes, "row" in modes)


def _read_megatron(
    name: str, module: Any, mode: str, values: Sequence[Any], dtype: torch.dtype | None
) -> Reading:
    """A head that is tied to the embedding is given its weight with each call."""
    is_given = len(values) > 1 and isinstance(values[1], Tensor) and values[1].dim() == 2
    weight = as_weight(values[1]) if is_given else weight_of(module, "weight")
    return read_linear(name, token_rows(values[0], dtype), placed(weight, module, mode))


def _read_linear(
    name: str, module: Any, names: Sequence[str], values: Sequence[Any], dtype: torch.dtype | None
) -> Reading:
    weight, *others = (weight_of(module, attribute) for attribute in names)
    if others:  # `parameters_split` gives the one matrix several names.
        weight = weight._replace(local=torch.cat([dense(w.local) for w in (weight, *others)]))
    weight = placed(weight, module, getattr(module, "parallel_mode", None))
    return read_linear(name, _normalized(module, token_rows(values[0], dtype)), weight)


def _read_mlp(
    mlp: Callable[[], Mlp], norm: Any, values: Sequence[Any], dtype: torch.dtype | None
) -> Reading:
    """`norm` is the module that normalizes the input, if any does."""
    x = token_rows(values[0], dtype)
    return mlp().seen(_normalized(norm, x)), lambda g: mlp().gradients(_normalized(norm, x), g)


def _layer_norm_mlp(layers: Sequence[str], module: Any) -> Mlp:
    modes = ("column", "row") if getattr(module, "set_parallel_mode", False) else (None, None)
    first, second = (
        placed(weight_of(module, f"fc{n}_weight"), module, mode) for n, mode in enumerate(modes, 1)
    )
    bias, activate = _bias(module, "fc1_bias"), partial(_activated, module)
    return Mlp(first, [(layers[0], slice(None))], bias, activate, second, layers[1])


def _fused_mlp(layers: Sequence[str], module: Any) -> Mlp:
    def activate(hidden: Tensor) -> Tensor:
        function: Callable[[Tensor], Tensor] = module.config.activation_func
        # Transformer Engine's operation for GELU is the tanh approximation.
        function = _ACTIVATIONS["gelu"] if function is functional.gelu else function
        if not module.config.gated_linear_unit:
            return function(hidden)
        gate, linear = hidden.chunk(2, -1)
        return function(gate) * linear

    first, second = (
        placed(weight_of(linear, "weight"), linear, mode)
        for linear, mode in ((module.linear_fc1, "column"), (module.linear_fc2, "row"))
    )
    bias = _bias(module.linear_fc1, "bias")
    return Mlp(first, [(layers[0], slice(None))], bias, activate, second, layers[1])


def _bias(module: Any, name: str) -> Tensor | None:
    """Transformer Engine has an empty tensor where there is no bias."""
    bias: Tensor | None = getattr(module, name, None)
    return bias if bias is not None and bias.numel() else None


def placed(weight: Weight, module: Any, mode: str | None) -> Weight:
    """Says where a weight lies in the whole, if tensor parallelism cut it in this mode."""
    group = getattr(module, "tp_group", None)
    if mode not in _SPLIT_AXES or group is None or group.size() == 1:
        return weight
    start = group.rank() * weight.shape[_SPLIT_AXES[mode]]
    return Weight(weight.local, (start, 0) if mode == "column" else (0, start), True)


def _normalized(module: Any, x: Any) -> Any:
    """The input of the GEMM, for a module that may normalize its own input first."""
    if getattr(module, "layer_norm_weight", None) is None:
        return x
    gamma = local_part(module.layer_norm_weight).float()
    gamma = gamma + bool(getattr(module, "zero_centered_gamma", False))
    values = dense(x, torch.float32)
    if getattr(module, "normalization", "LayerNorm") == "RMSNorm":
        return functional.rms_norm(values, gamma.shape, gamma, module.eps).to(x.dtype)
    beta = local_part(module.layer_norm_bias).float()
    return functional.layer_norm(values, gamma.shape, gamma, beta, module.eps).to(x.dtype)


def _activated(module: Any, hidden: Tensor) -> Tensor:
    if module.activation in _ACTIVATIONS:
        return _ACTIVATIONS[module.activation](hidden)
    gate, linear = hidden.chunk(2, -1)
    if module.activation in _GATED:
        return _ACTIVATIONS[_GATED[module.activation]](gate) * linear
    given = getattr(module, "activation_params", None) or {}
    gate = gate.clamp(max=(limit := given.get("limit", 7.0)))
    linear = linear.clamp(-limit, limit) + given.get("glu_linear_offset", 1.0)
    return torch.mul(gate * torch.sigmoid(given.get("alpha", 1.702) * gate), linear)
