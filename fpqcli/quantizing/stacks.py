"""Shows stacked experts as a linear layer for each projection of each expert, and the reverse."""

import glob
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fpqcli.checkpoints.containers.archive import Array, Items
from fpqcli.checkpoints.opening import natural_order
from fpqcli.checkpoints.row_orders import STACK_NAMES, gate_up_rows, stacks_are_input_first
from fpqcli.checkpoints.tensors import ByParts, Checkpoint, TensorInfo, plain_tensor, planes_of
from fpqcli.engines.roles import expert_block
from fpqcli.families.family import Stacks
from fpqcli.results.rows import grouped
from fpqcli.settings.globs import matches
from fpqcli.settings.rules import Selection

_ROLES = (("gate_proj", "up_proj"), ("down_proj",))


@dataclass(frozen=True, eq=False)
class Stack:
    """One stacked tensor, and the layers that stand for it."""

    tensor: TensorInfo
    #: The module that holds the experts, such as `model.layers.3.mlp.experts`.
    block: str
    #: Whether the tensor is [experts, in, out].
    input_first: bool
    #: For each expert, its layers in this stack: gate and up, or down alone. Each is [out, in].
    experts: list[list[TensorInfo]]

    @property
    def layers(self) -> list[TensorInfo]:
        """The layers of all the experts."""
        return [layer for expert in self.experts for layer in expert]


def find_stacks(checkpoint: Checkpoint, model: Stacks) -> list[Stack]:
    """Finds each block's two stacks. Their shapes together say which axis is the inputs'."""
    by_name = {t.name: t for t in checkpoint.tensors if len(t.shape or ()) == 3 and t.values}
    stacks = []
    for name, first in by_name.items():
        for ending, other in STACK_NAMES:
            parent = name.removesuffix(ending)
            if parent == name or (second := by_name.get(parent + other)) is None:
                continue
            input_first = stacks_are_input_first(first.shape or (), second.shape or ())
            is_usable = input_first or not model.only_as
            if (
                input_first is not None
                and is_usable
                and (first.view.parts, *first.view.matrix) == first.shape
            ):
                for tensor, roles in zip((first, second), _ROLES, strict=True):
                    stacks.append(_stack(tensor, f"{parent}experts", roles, input_first, model))
    return stacks


def _stack(
    tensor: TensorInfo, block: str, roles: Sequence[str], input_first: bool, model: Stacks
) -> Stack:
    assert tensor.values is not None
    planes, (count, matrix) = planes_of(tensor.values, tensor.view), tensor.view
    outputs, inputs = matrix[::-1] if input_first else matrix
    height = outputs // len(roles)

    def load(expert: int, n: int) -> Items:
        whole = planes(expert).load()
        whole = whole.T if input_first else whole
        return whole[gate_up_rows(outputs, model.is_interleaved).get(roles[n], slice(None))]

    def layer(expert: int, n: int) -> TensorInfo:
        array = Array(tensor.dtype, (height, inputs), partial(load, expert, n))
        return plain_tensor(f"{block}.{expert}.{roles[n]}.weight", array)

    experts = [[layer(expert, n) for n in range(len(roles))] for expert in range(count)]
    return Stack(tensor, block, input_first, experts)


def with_layers(checkpoint: Checkpoint, stacks: Collection[Stack]) -> Checkpoint:
    """The checkpoint with each of these stacks replaced by its layers."""
    if not stacks:
        return checkpoint
    layers = {stack.tensor: stack.layers for stack in stacks}
    tensors = [part for tensor in checkpoint.tensors for part in layers.get(tensor, [tensor])]
    return replace(checkpoint, tensors=sorted(tensors, key=lambda t: natural_order(t.name)))


def selection_of_layers(
    selection: Selection, stacks: Sequence[Stack], tensors: Sequence[TensorInfo]
) -> Selection:
    """Makes a pattern that names a stack match its layers. `tensors` has those layers."""
    names = {tensor.name for tensor in tensors} if stacks else set()

    def spellings(pattern: str) -> Iterator[str]:
        added = [
            f"{glob.escape(stack.block)}.*.{layer.name.split('.')[-2]}.weight"
            for stack in (() if pattern in names else stacks)
            for layer in (stack.experts[0] if matches(pattern, stack.tensor.name) else ())
            if not matches(pattern, layer.name)
        ]
        # A pattern that is left with nothing to match would be reported as a mistake.
        if not added or (glob.has_magic(pattern) and any(matches(pattern, n) for n in names)):
            yield pattern
        yield from added

    if not stacks:
        return selection
    return replace(
        selection,
        rules=[replace(r, match=text) for r in selection.rules for text in spellings(r.match)],
        include=[text for pattern in selection.include for text in spellings(pattern)],
        exclude=[text for pattern in selection.exclude for text in spellings(pattern)],
    )


def restacked(checkpoint: Checkpoint) -> Checkpoint:
    """Stacks the split experts of a model that loads only so when it is not quantized."""
    model = checkpoint.family.stacks
    if model is None or not model.needs_stacks:
        return checkpoint
    tensors = {tensor.name: tensor for tensor in checkpoint.tensors}
    for block, members in grouped(checkpoint.tensors, lambda t: expert_block(t.name)).items():
        names = [
            [[f"{block}.{e}.{role}.weight" for role in roles] for e in range(len(members) // 3)]
            for roles in _ROLES
        ]
        if block and {n for stack in names for pair in stack for n in pair} == {
            t.name for t in members
        }:
            for ending, stack in zip(STACK_NAMES[0], names, strict=True):
                experts = [[tensors.pop(name) for name in pair] for pair in stack]
                name = block.removesuffix("experts") + ending
                tensors[name] = plain_tensor(name, _joined(experts, model.input_first))
    return replace(checkpoint, tensors=list(tensors.values()))


def _joined(experts: list[list[TensorInfo]], input_first: bool) -> Array:
    def matrix(expert: int) -> Items:
        whole = np.concatenate([layer.arrays[0].load() for layer in experts[expert]])
        return np.ascontiguousarray(whole.T) if input_first else whole

    first = experts[0][0]
    shape = first.view.matrix[0] * len(experts[0]), first.view.matrix[1]
    whole = len(experts), *(shape[::-1] if input_first else shape)
    return Array(first.dtype, whole, ByParts(whole, len(experts), matrix))
