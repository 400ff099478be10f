"""Finds a model's linear layers, and takes their inputs and gradients out of a call."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_EXPERT_ROLES = ("gate_proj", "up_proj", "down_proj")

#: From how many tokens there are, and the share of the cap that they get, to those that are kept.
Pick = Callable[[int, float], Tensor]


@dataclass(frozen=True)
class Seen:
    """The inputs that one linear layer got in one call, of which some rows are kept."""

    layer: str
    #: Copies of the inputs that were picked.
    rows: Tensor
    tokens: int
    amax: float
    out_features: int
    input_first: bool = False


#: From the gradient of a module's output, a row for each token, to that of each Seen's rows.
Backward = Callable[[Tensor], list[Tensor]]
#: From a call's arguments.
Tap = Callable[[list[Any], Pick], tuple[list[Seen], Backward]]


def find_taps(model: nn.Module, takes: Callable[[str], bool]) -> Iterator[tuple[nn.Module, Tap]]:
    """Yields each module to hook, with the function that takes its layers' inputs from a call."""
    for name, module in _named_modules(model):
        if _is_stack_of_experts(module):
            if any(takes(layer) for layer in _expert_layers(name, module)):
                yield module, partial(_tap_experts, name, module, takes)
        elif (features := _out_features(module)) is not None and takes(name):
            yield module, partial(_tap_linear, name, features, not isinstance(module, nn.Linear))


def layer_names(model: nn.Module) -> Iterator[str]:
    """The names of a model's linear layers, as a saved checkpoint would have them."""
    for name, module in _named_modules(model):
        if _is_stack_of_experts(module):
            yield from _expert_layers(name, module)
        elif _out_features(module) is not None:
            yield name


def arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a call in the order of `forward`'s signature, however they were passed."""
    if not kwargs:
        return list(args)
    names = list(inspect.signature(module.forward).parameters)
    order = sorted(kwargs, key=lambda key: names.index(key) if key in names else len(names))
    return [*args, *(kwargs[key] for key in order)]


def picked(tokens: int, keep: int, seed: tuple[int, ...]) -> Tensor:
    """Picks `keep` tokens at random, since a stride could fall in step with the sequences."""
    if keep >= tokens:
        return torch.arange(tokens, device="cpu")
    chosen = np.random.default_rng(seed).choice(tokens, keep, replace=False)
    return torch.from_numpy(np.sort(chosen))


def _named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """By the names that a saved checkpoint would have."""
    parallel = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    modules = dict(model.named_modules())
    for name, module in modules.items():
        words = name.split(".")
        kept = (
            word
            for n, word in enumerate(words)
            if word not in _WRAPPERS and not isinstance(modules.get(".".join(words[:n])), parallel)
        )
        yield ".".join(kept), module


def _out_features(module: nn.Module) -> int | None:
    if isinstance(module, nn.Linear):
        return module.out_features
    # transformers' Conv1D is a linear layer whose weight is transposed.
    features = getattr(module, "nf", None) if type(module).__name__ == "Conv1D" else None
    return features if isinstance(features, int) else None


def _tap_linear(
    name: str, out_features: int, input_first: bool, values: list[Any], pick: Pick
) -> tuple[list[Seen], Backward]:
    x = _as_multiplied(values[0])
    index = pick(len(x), 1.0).to(x.device)
    seen = [Seen(name, x[index], len(x), _amax(x), out_features, input_first)] if len(x) else []
    return seen, lambda gradient: [gradient[index]]


def _is_stack_of_experts(module: nn.Module) -> bool:
    """transformers holds a block's experts as two stacks, though files have a layer for each."""
    return (
        all(getattr(module, flag, None) is True for flag in ("has_gate", "is_concatenated"))
        and not any(
            getattr(module, flag, False)
            for flag in ("is_transposed", "has_bias", "has_post_expert_norm")
        )
        and all(hasattr(module, name) for name in ("gate_up_proj", "down_proj", "_apply_gate"))
    )


def _expert_layers(name: str, module: Any) -> list[str]:
    return [f"{name}.{n}.{role}" for n in range(len(module.down_proj)) for role in _EXPERT_ROLES]


def _tap_experts(
    name: str, module: Any, takes: Callable[[str], bool], values: list[Any], pick: Pick
) -> tuple[list[Seen], Backward]:
    """What happens inside the stack has no module to hook, so it is worked out again."""
    x, choices, shares = _as_multiplied(values[0]), values[1], values[2].detach()
    seen: list[Seen] = []
    routes: list[tuple[int, Tensor, Tensor, Tensor, list[bool]]] = []
    for expert in range(len(module.down_proj)):
        tokens, slots = torch.where(choices == expert)
        layers = [f"{name}.{expert}.{role}" for role in _EXPERT_ROLES]
        if not len(tokens) or not any(wanted := [takes(layer) for layer in layers]):
            continue
        routed = x[tokens]
        gate_up = routed @ module.gate_up_proj[expert].to(x.dtype).T
        hidden = module._apply_gate(gate_up)
        index = pick(len(tokens), len(tokens) / len(x)).to(x.device)
        widths = hidden.shape[1], hidden.shape[1], module.down_proj.shape[1]
        parts = zip(layers, (routed, routed, hidden), widths, wanted, strict=True)
        seen += [Seen(n, v[index], len(v), _amax(v), width) for n, v, width, on in parts if on]
        routes.append((expert, tokens[index], shares[tokens, slots][index], gate_up[index], wanted))

    def backward(gradient: Tensor) -> list[Tensor]:
        found = []
        for expert, tokens, share, gate_up, wanted in routes:
            down = (gradient[tokens] * share[:, None]).to(gate_up.dtype)
            upstream = down @ module.down_proj[expert].detach().to(down.dtype)
            with torch.enable_grad():
                leaf = gate_up.detach().requires_grad_()
                gated = module._apply_gate(leaf)
                (both,) = torch.autograd.grad(gated, leaf, upstream.to(gated.dtype))
            found += [g for g, on in zip((*both.chunk(2, -1), down), wanted, strict=True) if on]
        return found

    return seen, backward


def token_rows(x: Tensor) -> Tensor:
    """A detached view of an activation as a matrix with a row for each token."""
    if x.is_nested:
        return torch.cat([token_rows(part) for part in x.unbind()])
    return x.detach().reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _as_multiplied(x: Tensor) -> Tensor:
    """A row for each token, in the dtype that the GEMM gets."""
    x = token_rows(x)
    if x.dtype is torch.float32 and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _amax(x: Tensor) -> float:
    low, high = map(float, torch.aminmax(x))
    if math.isfinite(low) and math.isfinite(high):
        return max(abs(low), abs(high))
    return float(x.nan_to_num(0.0, 0.0, 0.0).abs().max())
