"""Taps for the layers of Transformer Engine and Megatron, which are known by their classes' names.

Neither library is imported. The facts come from Transformer Engine 2.21's pytorch/module/, and from
Megatron's core/tensor_parallel/layers.py.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fpqcli.checkpoints.dumps import member_name
from fpqcli.models.local_tensors import Weight, as_weight, dense, local_part, token_rows, weight_of
from fpqcli.models.taps import Mlp, Reading, Seen, Tap, read_linear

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


def nvidia_tap(name: str, module: Any) -> Tap | None:
    """Returns None for a module of any other class."""
    classes = {kind.__name__ for kind in type(module).__mro__}
    if "LayerNormMLP" in classes and hasattr(module, "fc1_weight"):
        is_known = module.activation in (*_ACTIVATIONS, *_GATED, "clamped_swiglu")
        layers = [member_name(name, role) for role in ("fc1", "fc2")]
        read = partial(_read_mlp, layers, module)
        return Tap(module, layers, ("fc1_weight", "fc2_weight"), read) if is_known else None
    if "GroupedLinear" in classes and getattr(module, "weight0", None) is not None:
        experts = range(module.num_gemms)
        layers = [member_name(name, str(n)) for n in experts]
        weights = [f"weight{n}" for n in experts]
        return Tap(module, layers, weights, partial(_read_grouped, layers, module), 2)
    has_weight = hasattr(module, "weight_names") or "weight" in module._parameters
    if classes & {"Linear", "LayerNormLinear"} and has_weight and hasattr(module, "in_features"):
        weights = list(getattr(module, "weight_names", ["weight"]))
        return Tap(module, [name], weights, partial(_read_linear, name, module, weights))
    for kind, mode in (("ColumnParallelLinear", "column"), ("RowParallelLinear", "row")):
        if kind in classes and hasattr(module, "weight"):
            return Tap(module, [name], ["weight"], partial(_read_megatron, name, module, mode), 2)
    return None


def _read_megatron(
    name: str, module: Any, mode: str, values: Sequence[Any], dtype: torch.dtype | None
) -> Reading:
    """A head that is tied to the embedding is given its weight with each call."""
    is_given = len(values) > 1 and isinstance(values[1], Tensor) and values[1].dim() == 2
    weight = as_weight(values[1]) if is_given else weight_of(module, "weight")
    return read_linear(name, token_rows(values[0], dtype), _placed(weight, module, mode))


def _read_linear(
    name: str, module: Any, names: Sequence[str], values: Sequence[Any], dtype: torch.dtype | None
) -> Reading:
    weight, *others = (weight_of(module, attribute) for attribute in names)
    if others:  # `parameters_split` gives the one matrix several names.
        weight = weight._replace(local=torch.cat([dense(w.local) for w in (weight, *others)]))
    weight = _placed(weight, module, getattr(module, "parallel_mode", None))
    return read_linear(name, _normalized(module, token_rows(values[0], dtype)), weight)


def _read_mlp(
    layers: Sequence[str], module: Any, values: Sequence[Any], dtype: torch.dtype | None
) -> Reading:
    def mlp() -> Mlp:
        modes = ("column", "row") if getattr(module, "set_parallel_mode", False) else (None, None)
        first, second = (
            _placed(weight_of(module, f"fc{n}_weight"), module, mode)
            for n, mode in enumerate(modes, 1)
        )
        bias = getattr(module, "fc1_bias", None)
        bias = bias if bias is not None and bias.numel() else None
        activate = partial(_activated, module)
        return Mlp(first, [(layers[0], slice(None))], bias, activate, second, layers[1])

    x = token_rows(values[0], dtype)
    return mlp().seen(_normalized(module, x)), lambda g: mlp().gradients(_normalized(module, x), g)


def _read_grouped(
    layers: Sequence[str], module: Any, values: Sequence[Any], dtype: torch.dtype | None
) -> Reading:
    x, counts = token_rows(values[0], dtype), values[1]
    ends = accumulate(counts.tolist() if isinstance(counts, Tensor) else counts, initial=0)
    spans = {n: slice(*pair) for n, pair in enumerate(pairwise(ends)) if pair[0] < pair[1]}
    mode = getattr(module, "parallel_mode", None)

    def seen() -> Iterator[Seen]:
        for n, span in spans.items():
            weight = _placed(weight_of(module, f"weight{n}"), module, mode)
            yield Seen(layers[n], x[span], weight, share=(span.stop - span.start) / len(x))

    return seen(), lambda gradient: ((layers[n], gradient[span]) for n, span in spans.items())


def _placed(weight: Weight, module: Any, mode: str | None) -> Weight:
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
