"""Places tensors on a grid of layers and projections, from their names alone."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fpq_kernels.internal import ceil_div
from fpqcli.checkpoints.numbering import layer_in, with_expert
from fpqcli.checkpoints.opening import natural_order

_NO_LAYER = "other"
_REST = "(the rest)"


@dataclass(frozen=True)
class LayerGrid:
    """The layers and projections of a model, and the cell in which each tensor lies."""

    #: The label of each layer. If there are too many, one label covers several consecutive layers.
    layers: list[str]
    projections: list[str]
    #: The indices of each tensor's layer and projection. A layer's experts share a cell.
    cells: dict[str, tuple[int, int]]

    @property
    def has_layers(self) -> bool:
        """Whether any name has a layer number in it."""
        return bool(set(self.layers) - {_NO_LAYER})


def layer_grid(names: Iterable[str], max_layers: int, max_projections: int) -> LayerGrid:
    """Places tensors on a grid, merging layers or projections if there are too many."""
    split = {name: _split(name) for name in dict.fromkeys(names)}
    layers = sorted({layer for layer, _ in split.values() if layer}, key=_total_order)
    span = max(1, ceil_div(len(layers), max_layers))
    short = _without_common_start(layers)
    groups = (short[at : at + span] for at in range(0, len(short), span))
    labels = [group[0] if len(group) == 1 else f"{group[0]} to {group[-1]}" for group in groups]
    column = {layer: n // span for n, layer in enumerate(layers)} | {"": len(labels)}
    if any(not layer for layer, _ in split.values()):
        labels.append(_NO_LAYER)

    # Those of no layer come last.
    order = sorted({(not layer, *_total_order(rest)) for layer, rest in split.values()})
    kept = _projections([rest for _, rest in split.values()], max_projections)
    listed = dict.fromkeys(kept[rest] for *_, rest in order)
    projections = sorted(listed, key=lambda label: label == _REST)
    row = {label: n for n, label in enumerate(projections)}
    cells = {name: (column[layer], row[kept[rest]]) for name, (layer, rest) in split.items()}
    return LayerGrid(labels, projections, cells)


def _split(name: str) -> tuple[str, str]:
    """The layer, or nothing, and what the tensor is within it."""
    name = with_expert(name.removesuffix(".weight"), "*")
    if (layer := layer_in(name, innermost=True)) is None:
        return "", name
    return name.removesuffix(layer.after), layer.after[1:] or f"{layer.before}*"


def _projections(rests: Sequence[str], most: int) -> dict[str, str]:
    """The label of each. Where there are too many, numbers are folded, and then the rarest."""
    labels = {rest: rest for rest in rests}
    if len(labels) > most:
        labels = {rest: re.sub("[0-9]+", "*", rest) for rest in labels}
    counts = Counter(labels[rest] for rest in rests)
    if len(counts) <= most:
        return labels
    common = {label for label, _ in counts.most_common(most - 1)}
    return {rest: label if label in common else _REST for rest, label in labels.items()}


def _without_common_start(layers: Sequence[str]) -> list[str]:
    first, last = min(layers, default=""), max(layers, default="")
    ends = (n + 1 for n, letter in enumerate(first) if letter in "./_")
    cut = max((end for end in ends if last.startswith(first[:end])), default=0)
    return [layer[cut:] for layer in layers]


def _total_order(name: str) -> tuple[tuple[str | int, ...], str]:
    """`01` and `1` are equal in natural order, and a set's own order changes from run to run."""
    return tuple(natural_order(name)), name
