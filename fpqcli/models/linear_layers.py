"""Finds a model's linear layers, and the matrices that belong to none."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn

from fpqcli.checkpoints.dumps import member_name
from fpqcli.errors import FpqError
from fpqcli.models.experts import ExpertsModule
from fpqcli.models.local_tensors import token_rows, weight_of
from fpqcli.models.nvidia_layers import nvidia_tap
from fpqcli.models.taps import Reading, Tap, read_linear
from fpqcli.settings.globs import matches

_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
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
    model: nn.Module,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    custom: OwnLayers | None = None,
) -> Layers:
    """Raises if there is no layer, or if a pattern to include matches none."""
    if not isinstance(model, nn.Module):
        raise FpqError(f"the model must be a torch.nn.Module, not {type(model).__name__}.")

    modules = list(named_modules(model))
    taps = list(_taps(modules, custom or {}))
    if not (layers := [layer for tap in taps for layer in tap.layers]):
        advice = "Name the modules that multiply by a matrix with layers=."
        raise FpqError(f"{type(model).__name__} has no linear layer that fpq knows. {advice}")
    takes = name_filter(layers, include, exclude)
    loose = (n for n in _unattached(modules, taps) if takes(n.removesuffix(".weight")))
    return Layers([tap for tap in taps if any(map(takes, tap.layers))], takes, list(loose))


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


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields each module under the name that a saved checkpoint would give it."""
    parallel = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    modules = dict(model.named_modules())
    for name, module in modules.items():
        words, kept = name.split("."), []
        for n, word in enumerate(words):
            if word in _WRAPPERS or isinstance(modules.get(".".join(words[:n])), parallel):
                continue
            # Each of Megatron's pipeline stages counts its own layers from zero.
            block = modules.get(".".join(words[: n + 1]))
            number = getattr(block, "layer_number", None) if word.isdecimal() else None
            kept.append(str(number - 1) if type(number) is int and number > 0 else word)
        yield ".".join(kept), module


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' Conv1D, a linear layer whose weight is [in, out]."""
    return type(module).__name__ == "Conv1D" and isinstance(getattr(module, "nf", None), int)


def _taps(modules: Sequence[tuple[str, nn.Module]], custom: OwnLayers) -> Iterator[Tap]:
    if not isinstance(custom, Mapping) or not all(
        isinstance(text, str) for text in custom.values()
    ):
        raise FpqError(f'layers must be a dict such as {{MyLinear: "weight"}}, not {custom!r}.')
    idle = set(custom)
    # torch's attention reads the weight of its output layer, and never calls that.
    uncalled = {m.out_proj for _, m in modules if isinstance(m, nn.MultiheadAttention)}
    for name, module in modules:
        if hasattr(module, "_orig_mod") or module in uncalled:
            continue
        if (
            key := next((key for key in custom if _fits(key, name, module, custom[key])), None)
        ) is not None:
            idle.discard(key)
            yield _plain_tap(
                name, module, custom[key].removesuffix(".T"), custom[key].endswith(".T")
            )
        elif isinstance(module, nn.Linear) or is_conv1d(module):
            yield _plain_tap(name, module, "weight", is_conv1d(module))
        elif stack := ExpertsModule.of(name, module):
            yield stack.tap()
        elif tap := nvidia_tap(name, module):
            yield tap
    for key in idle:
        raise FpqError(f"layers: no module that fits {key!r} has a matrix named {custom[key]!r}.")


def _fits(key: type | str, name: str, module: nn.Module, weight: str) -> bool:
    is_meant = isinstance(module, key) if isinstance(key, type) else matches(str(key), name)
    return is_meant and getattr(getattr(module, weight.removesuffix(".T"), None), "ndim", 0) == 2


def _plain_tap(name: str, module: nn.Module, weight_name: str, input_first: bool) -> Tap:
    def read(values: Sequence[Any], dtype: torch.dtype | None) -> Reading:
        weight = weight_of(module, weight_name)
        weight = weight.transposed() if input_first else weight
        return read_linear(name, token_rows(values[0], dtype), weight, input_first)

    # Llama 4's router is a linear layer that returns its scores before its own output.
    return Tap(module, [name], [weight_name], read, 1, int(type(module).__name__ == "Llama4Router"))


def _unattached(modules: Sequence[tuple[str, nn.Module]], taps: Sequence[Tap]) -> Iterator[str]:
    """Embeddings are looked up and norms multiply by element, so neither is a layer's weight."""
    weights = {tap.module: tap.weights for tap in taps}
    for name, module in modules:
        kind = type(module).__name__
        is_table = isinstance(module, nn.Embedding) or kind.endswith(("Embedding", "Norm"))
        if is_table or ".parametrizations." in f".{name}":
            continue
        for attribute, parameter in module.named_parameters(recurse=False):
            is_matrix = sum(size > 1 for size in parameter.shape) > 1 and not attribute.endswith(
                "bias"
            )
            if is_matrix and attribute not in weights.get(module, ()):
                yield member_name(name, attribute)
