"""Taps for experts whose tokens arrive sorted by expert, as in grouped GEMMs.

The classes of torchtitan 0.3 and 0.4, Transformer Engine and Megatron are known by their names and
attributes, and none of those libraries is imported. Experts keep their numbers in the whole model.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fpqcli.checkpoints.dumps import member_name
from fpqcli.models.local_tensors import Weight, local_part, token_rows, weight_of, whole_shape
from fpqcli.models.nvidia_layers import class_names, placed
from fpqcli.models.taps import Mlp, Reading, Seen, Tap


def grouped_tap(name: str, module: Any, first: int) -> Tap | None:
    """Returns None for any other module. `first` is the number of this rank's first expert."""
    classes, parameters = class_names(module), module._parameters
    if "GroupedLinear" in classes and (count := _transformer_engines_count(module)):
        return _transformer_engine_tap(name, module, range(first, first + count))
    if "GroupedLinear" in classes and hasattr(module, "group_size"):
        experts = _titans_experts(module.weight, module.group_size)
        return (
            _linear_tap(name, module, ["weight"], experts, _stacked(module), True)
            if experts
            else None
        )
    if "GroupedExperts" in classes and (kind := next((k for k in _TITAN if k in parameters), None)):
        experts = _titans_experts(parameters[kind], module.num_experts)
        return _titan_mlp_tap(name, module, experts, kind) if experts else None
    return None


def _transformer_engines_count(module: Any) -> int:
    count: int = getattr(module, "num_gemms", 0) or getattr(module, "num_groups", 0)
    return count


def _transformer_engine_tap(name: str, module: Any, experts: range) -> Tap:
    if getattr(module, "weight0", None) is None:
        return _linear_tap(name, module, ["weight"], experts, _stacked(module), False)

    def weight(n: int) -> Weight:
        return placed(
            weight_of(module, f"weight{n}"), module, getattr(module, "parallel_mode", None)
        )

    names = [f"weight{n}" for n in range(len(experts))]
    return _linear_tap(name, module, names, experts, weight, False)


def _stacked(module: Any) -> Callable[[int], Weight]:
    return lambda n: weight_of(module, "weight").of_expert(n).as_matrix()


def _titans_experts(stack: Any, count: int) -> range | None:
    """The experts that this rank runs, or None if it has only some and nothing says which."""
    mesh = getattr(stack, "device_mesh", None)
    if mesh is not None and "ep" in (mesh.mesh_dim_names or ()):
        share = count // mesh.size(mesh.mesh_dim_names.index("ep"))
        return range(first := mesh.get_local_rank("ep") * share, first + share)
    return range(count) if whole_shape(stack)[0] == count else None


def _spans(counts: Any, experts: range, are_ends: bool) -> dict[int, slice]:
    """The rows of each of this rank's experts that has any. It waits for the device."""
    sizes = local_part(counts).tolist() if isinstance(counts, Tensor) else counts
    if len(sizes) != len(experts):
        raise ValueError(f"it runs {len(sizes)} experts on this rank, and holds {len(experts)}")
    ends = [0, *(sizes if are_ends else accumulate(sizes))]
    return {n: slice(*pair) for n, pair in enumerate(pairwise(ends)) if pair[0] < pair[1]}


def _linear_tap(
    name: str,
    module: Any,
    weights: Sequence[str],
    experts: range,
    weight_at: Callable[[int], Weight],
    is_titan: bool,
) -> Tap:
    """torchtitan gives the row at which each expert ends, and always multiplies in bf16."""
    layers = [member_name(name, str(number)) for number in experts]

    def read(values: Sequence[Any], dtype: torch.dtype | None) -> Reading:
        x = token_rows(values[0], torch.bfloat16 if is_titan else dtype)
        spans, tokens = _spans(values[1], experts, is_titan), len(x)

        def seen() -> Iterator[Seen]:
            for n, span in spans.items():
                yield Seen(layers[n], x[span], weight_at(n), share=len(x[span]) / tokens)

        return seen(), lambda g: ((layers[n], g.reshape(tokens, -1)[s]) for n, s in spans.items())

    return Tap(module, layers, weights, read, 2)


#: For each kind of torchtitan 0.3's experts, by its first stack: all its stacks, and its layers.
_TITAN = {
    "w1_EFD": (("w1_EFD", "w3_EFD", "w2_EDF"), ("w1", "w3", "w2")),
    "w13": (("w13", "w2_EDF"), ("w1", "w3", "w2")),
    "mlp1_weight_EGD": (("mlp1_weight_EGD", "mlp2_weight_EDF"), ("mlp1", "mlp2")),
}


def _titan_mlp_tap(name: str, module: Any, experts: range, kind: str) -> Tap:
    stacks, roles = _TITAN[kind]
    layers = [[member_name(name, f"{number}.{role}") for role in roles] for number in experts]

    def mlp(n: int) -> Mlp:
        *firsts, second = (weight_of(module, stack).of_expert(n) for stack in stacks)
        if kind == "mlp1_weight_EGD":
            swiglu = sys.modules[type(module).__module__].swiglu
            bias, rows = local_part(module.mlp1_bias_EG)[n], [(layers[n][0], slice(None))]
            limit = module.swiglu_limit
            return Mlp(
                firsts[0], rows, bias, lambda h: swiglu(h, limit=limit), second, layers[n][1]
            )
        halves = firsts[0].local.unbind(1) if kind == "w13" else [w.local for w in firsts]
        first, half = firsts[0]._replace(local=torch.cat(halves)), len(halves[0])
        rows = [(layers[n][0], slice(half)), (layers[n][1], slice(half, None))]
        return Mlp(first, rows, None, _swiglu, second, layers[n][2])

    def read(values: Sequence[Any], _: torch.dtype | None) -> Reading:
        x, spans = token_rows(values[0], torch.bfloat16), _spans(values[1], experts, False)
        return (
            (seen for n, s in spans.items() for seen in mlp(n).seen(x[s], len(x[s]) / len(x))),
            lambda g: (pair for n, s in spans.items() for pair in mlp(n).gradients(x[s], g[s])),
        )

    return Tap(module, [layer for expert in layers for layer in expert], stacks, read, 2)


def _swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, -1)
    return functional.silu(gate) * up
