"""transformers holds a block's experts as stacks of matrices. This treats them as linear layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fpqcli.checkpoints.row_orders import gate_up_rows
from fpqcli.models.local_tensors import Weight, local_part, token_rows, weight_of, whole_shape
from fpqcli.models.taps import Mlp, Reading, Seen, Tap

#: An expert's number, the tokens that it gets, and the weight of its output for each, if any.
Route = tuple[int, Tensor, Tensor | None]


@dataclass(frozen=True)
class ExpertsModule:
    """Describes a module that holds all the experts of a block."""

    name: str
    module: Any
    #: Whether its matrices are [in, out].
    input_first: bool
    #: Llama 4 gives every expert a copy of every token, which is zero unless it was routed there.
    is_dense: bool = False

    @classmethod
    def of(cls, name: str, module: Any) -> "ExpertsModule | None":
        """Returns None for any other module."""
        if type(module).__name__ == "Llama4TextExperts":
            return cls(name, module, True, True)
        is_stack = hasattr(module, "is_transposed") and hasattr(module, "has_gate")
        if not is_stack or getattr(module, "has_post_expert_norm", False):
            return None
        stack = cls(name, module, module.is_transposed)
        return stack if all(hasattr(module, weight) for weight in stack.weights) else None

    @property
    def weights(self) -> tuple[str, str]:
        """The names of the two stacked parameters."""
        return "gate_up_proj" if getattr(self.module, "has_gate", True) else "up_proj", "down_proj"

    def projections(self, width: int) -> list[tuple[str, slice]]:
        """The name and the output channels of each projection in a first matrix of this width."""
        if self.weights[0] == "up_proj":
            return [("up_proj", slice(None))]
        return list(gate_up_rows(width, not getattr(self.module, "is_concatenated", True)).items())

    def activate(self, hidden: Tensor) -> Tensor:
        """The inputs of the second matrix, given the outputs of the first."""
        module = self.module
        if self.is_dense:
            gate, up = hidden.chunk(2, -1)
            return torch.mul(up, module.act_fn(gate))
        activate: Callable[[Tensor], Tensor] = (
            module._apply_gate if module.has_gate else module.act_fn
        )
        return activate(hidden)

    def routes(self, x: Tensor, routing: Sequence[Tensor], count: int) -> list[Route]:
        """Lists the experts that get any token. `routing` is the rest of the call's arguments.

        It waits for the device, since the numbers of tokens are shapes.
        """
        if self.is_dense:
            tokens, shares = x.any(1).nonzero()[:, 0], None
            experts = tokens // (len(x) // count)
        else:
            choices = routing[0].reshape(len(x), -1)
            experts, order = choices.flatten().sort(stable=True)
            tokens, shares = order // choices.shape[1], routing[1].flatten()[order, None]
        ends = torch.searchsorted(experts, torch.arange(count + 1, device=x.device)).tolist()
        spans = (slice(*pair) for pair in pairwise(ends))
        return [
            (expert, tokens[span], None if shares is None else shares[span])
            for expert, span in enumerate(spans)
            if span.start < span.stop
        ]

    def tap(self) -> Tap:
        """The tap whose layers are named as in a checkpoint with a tensor for each expert."""
        roles = [*(role for role, _ in self.projections(0)), "down_proj"]
        experts = range(whole_shape(self.module.down_proj)[0])
        layers = [f"{self.name}.{expert}.{role}" for expert in experts for role in roles]
        return Tap(self.module, layers, self.weights, self._read, 1 if self.is_dense else 3)

    def _read(self, values: Sequence[Any], dtype: torch.dtype | None) -> Reading:
        x, count = token_rows(values[0], dtype), len(local_part(self.module.down_proj))
        routes = self.routes(x, [local_part(v).detach() for v in values[1:]], count)
        tokens = len(x) // count if self.is_dense else len(x)

        def seen() -> Iterator[Seen]:
            for expert, rows, _ in routes:
                yield from self._mlp(expert).seen(x[rows], len(rows) / tokens)

        def backward(gradient: Tensor) -> Iterator[tuple[str, Tensor]]:
            for expert, rows, shares in routes:
                routed = gradient[rows] if shares is None else gradient[rows] * shares
                yield from self._mlp(expert).gradients(x[rows], routed)

        return seen(), backward

    def _mlp(self, expert: int) -> Mlp:
        first, second = (self._weight(name, expert) for name in self.weights)
        bias = getattr(self.module, f"{self.weights[0]}_bias", None)
        prefix = f"{self.name}.{expert}"
        named = [(f"{prefix}.{role}", rows) for role, rows in self.projections(first.shape[0])]
        bias = None if bias is None else local_part(bias)[expert]
        return Mlp(first, named, bias, self.activate, second, f"{prefix}.down_proj")

    def _weight(self, name: str, expert: int) -> Weight:
        weight = weight_of(self.module, name).of_expert(expert)
        return weight.transposed() if self.input_first else weight
