"""Finds a model's linear layers, and the matrices that belong to none."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn

from fpqcli.checkpoints.dumps import member_name
from fpqcli.errors import FpqError
from fpqcli.models.experts import ExpertsModule
from fpqcli.models.grouped_layers import grouped_tap
from fpqcli.models.local_tensors import token_rows, weight_of, whole_shape
from fpqcli.models.module_names import Named, named_modules
from fpqcli.models.nvidia_layers import nvidia_tap
from fpqcli.models.taps import Reading, Tap, read_linear
from fpqcli.settings.globs import matches

_LISTED = 8

#: From a class of module, or a glob on modules' names, to the attribute that is its weight.
#: ".T" after that says that the weight is [in, out].
OwnLayers = Mapping[type | str, str]


@dataclass(frozen=True)
class Layers:
    """The linear layers of a model that were asked for."""

    taps: list[Tap]
    #: Whether a layer of this name was asked for. A tap may also hold others.
    takes: Callable[[str], bool]
    #: The matrix parameters that were asked for too, but are the weight of no layer that fpq knows.
    unattached: list[str]
    #: The number of values in those, and in the weights of each tap.
    unattached_size: int
    sizes: dict[Tap, int]

    @property
    def names(self) -> list[str]:
        """The layers' names, as a saved checkpoint would have them."""
        return [layer for tap in self.taps for layer in tap.layers if self.takes(layer)]

    def unattached_text(self, function: str) -> str:
        """The sentence that lists the unattached parameters."""
        more = len(self.unattached) - _LISTED
        listed = ", ".join(self.unattached[:_LISTED]) + f" and {more:,} more" * (more > 0)
        advice = "Name their modules with layers=, or leave them out with exclude=."
        return f"{function} cannot attach to these matrix parameters: {listed}. {advice}"


def find_layers(
    model: nn.Module | Sequence[nn.Module],
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    custom: OwnLayers | None = None,
) -> Layers:
    """Raises if there is no layer, or if a pattern to include matches none."""
    modules = named_modules(model)
    taps = list(_taps(modules, custom or {}))
    if not (layers := [layer for tap in taps for layer in tap.layers]):
        advice = "Name the modules that multiply by a matrix with layers=."
        raise FpqError(f"{type(model).__name__} has no linear layer that fpq knows. {advice}")
    takes = name_filter(layers, include, exclude)
    loose = {n: size for n, size in _unattached(modules, taps) if takes(n.removesuffix(".weight"))}
    sizes = {tap: sum(map(_size, _weights(tap))) for tap in taps if any(map(takes, tap.layers))}
    return Layers(list(sizes), takes, list(loose), sum(loose.values()), sizes)


def _weights(tap: Tap) -> list[Any]:
    """Only parameters count, since reading a parametrized weight can change its state."""
    return [
        p
        for name, p in tap.module.named_parameters()
        if name in tap.weights or "parametrizations" in name
    ]


def _size(parameter: Any) -> int:
    return math.prod(whole_shape(parameter))


def name_filter(
    layers: Sequence[str], include: Sequence[str], exclude: Sequence[str]
) -> Callable[[str], bool]:
    """Returns a test of a layer's name. Raises if the patterns take none of these layers."""

    def named(pattern: str, layer: str) -> bool:
        return matches(pattern, layer) or matches(pattern, member_name(layer, "weight"))

    @cache
    def takes(layer: str) -> bool:
        included = not include or any(named(pattern, layer) for pattern in include)
        return included and not any(named(pattern, layer) for pattern in exclude)

    for pattern in include:
        if not any(named(pattern, layer) for layer in layers):
            hint = f"A pattern must match a whole name, such as {layers[0]!r}."
            raise FpqError(f"the pattern {pattern!r} matches no linear layer. {hint}")
    if not any(map(takes, layers)):
        raise FpqError("the patterns to exclude leave no linear layer.")
    return takes


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' Conv1D, a linear layer whose weight is [in, out]."""
    return type(module).__name__ == "Conv1D" and isinstance(getattr(module, "nf", None), int)


def _taps(modules: Sequence[Named], custom: OwnLayers) -> Iterator[Tap]:
    if not isinstance(custom, Mapping) or not all(isinstance(v, str) for v in custom.values()):
        raise FpqError(f'layers must be a dict such as {{MyLinear: "weight"}}, not {custom!r}.')
    idle = set(custom)
    # torch's attention reads the weight of its output layer, and never calls that.
    uncalled: set[nn.Module] = {
        m.out_proj for _, m, _ in modules if isinstance(m, nn.MultiheadAttention)
    }
    for name, module, first_expert in modules:
        if hasattr(module, "_orig_mod") or module in uncalled:
            continue
        key = next((key for key in custom if _fits(key, name, module, custom[key])), None)
        if key is not None:
            idle.discard(key)
            weight = custom[key]
            yield _plain_tap(name, module, weight.removesuffix(".T"), weight.endswith(".T"))
        elif isinstance(module, nn.Linear) or is_conv1d(module):
            yield _plain_tap(name, module, "weight", is_conv1d(module))
        elif stack := ExpertsModule.of(name, module):
            yield stack.tap()
        elif tap := grouped_tap(name, module, first_expert) or nvidia_tap(name, module):
            uncalled.update(module.get_submodule(w.rpartition(".")[0]) for w in tap.weights)
            yield tap
    for key in idle:
        raise FpqError(f"layers: no module that fits {key!r} has a matrix named {custom[key]!r}.")


def _fits(key: type | str, name: str, module: nn.Module, weight: str) -> bool:
    is_meant = isinstance(module, key) if isinstance(key, type) else matches(str(key), name)
    matrix = getattr(module, weight.removesuffix(".T"), None) if is_meant else None
    return isinstance(matrix, torch.Tensor) and len(whole_shape(matrix)) == 2


def _plain_tap(name: str, module: nn.Module, weight_name: str, input_first: bool) -> Tap:
    def read(values: Sequence[Any], dtype: torch.dtype | None) -> Reading:
        weight = weight_of(module, weight_name)
        weight = weight.transposed() if input_first else weight
        return read_linear(name, token_rows(values[0], dtype), weight, input_first)

    # Llama 4's router is a linear layer that returns its scores before its own output.
    return Tap(module, [name], [weight_name], read, 1, int(type(module).__name__ == "Llama4Router"))


def _unattached(modules: Sequence[Named], taps: Sequence[Tap]) -> Iterator[tuple[str, int]]:
    """Embeddings are looked up and norms multiply by element, so neither is a layer's weight."""
    attached = {id(weight) for tap in taps for weight in _weights(tap)}
    for name, module, _ in modules:
        kind = type(module).__name__
        is_table = isinstance(module, nn.Embedding) or kind.endswith(("Embedding", "Norm"))
        if is_table or ".parametrizations." in f".{name}":
            continue
        for attribute, parameter in module.named_parameters(recurse=False):
            is_matrix = sum(size > 1 for size in whole_shape(parameter)) > 1
            if is_matrix and "bias" not in attribute and id(parameter) not in attached:
                yield member_name(name, attribute), _size(parameter)
