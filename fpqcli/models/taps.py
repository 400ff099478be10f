"""A tap reads the inputs, weights and output gradients of a module's linear layers from a call."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fpqcli.models.local_tensors import Weight, dense, token_rows


class Seen(NamedTuple):
    """What one linear layer multiplied in one call."""

    layer: str
    #: A row for each token. It is a plain matrix unless the job has already quantized it.
    inputs: Any
    weight: Weight
    #: Whether a checkpoint holds the weight as [in, out].
    input_first: bool = False
    #: The share of the call's tokens that reached the layer. It is under 1 for an expert.
    share: float = 1.0


#: From the gradient of a module's output, to each of its layers' names and output gradients.
Backward = Callable[[Tensor], Iterable[tuple[str, Tensor]]]
#: The layers of a call are yielded one at a time, so that only one's tensors need be in memory.
Reading = tuple[Iterable[Seen], Backward]
#: From a call's arguments and the dtype of any autocast.
Read = Callable[[Sequence[Any], torch.dtype | None], Reading]


@dataclass(frozen=True, eq=False)
class Tap:
    """A module that holds linear layers, and how to read a call of it."""

    module: nn.Module
    layers: Sequence[str]
    #: The names of the module's parameters that are those layers' weights.
    weights: Sequence[str]
    read: Read
    #: How many of the call's first arguments `read` needs.
    arity: int = 1
    #: Where the layer's output is, if the module returns a tuple.
    output_index: int = 0
    token_shards: "TokenShards | None" = None


class TokenShards(NamedTuple):
    """Says which of a layer's tensors sequence parallelism divides along their first axis."""

    #: The process group whose ranks hold the parts.
    group: Any
    of_input: bool
    of_output: bool


def read_linear(name: str, x: Any, weight: Weight, input_first: bool = False) -> Reading:
    """Reads a call of a module that is one linear layer. `x` has a row for each token.

    torchtitan's weight may be [parts, out, in], and its output is then [..., parts, out].
    """
    parts, weight = math.prod(weight.local.shape[:-2]), weight.as_matrix()
    # The function that is returned outlives the call, so it must not hold the weight's memory.
    start, count, is_shard = weight.origin[0], weight.shape[0], weight.is_shard

    def backward(gradient: Tensor) -> Iterator[tuple[str, Tensor]]:
        if parts > 1:
            gradient = gradient.reshape(-1, parts * gradient.shape[-1])
        is_gathered = is_shard and gradient.shape[-1] > count
        yield name, gradient[:, start : start + count] if is_gathered else gradient

    return [Seen(name, weight.own_channels(x, 1), weight, input_first)], backward


class Mlp(NamedTuple):
    """Two linear layers in one module, whose hidden values no hook can reach.

    They are worked out again from the module's input, once in each pass.
    """

    #: The first layer's weight, and the name and the rows of each projection within it.
    first: Weight
    projections: Sequence[tuple[str, slice]]
    bias: Tensor | None
    activate: Callable[[Tensor], Tensor]
    second: Weight
    second_name: str

    def seen(self, x: Tensor, share: float = 1.0) -> Iterator[Seen]:
        """Yields each layer with its inputs."""
        for name, rows in self.projections:
            local = self.first.local if rows == slice(None) else self.first.local[rows]
            yield Seen(name, x, self.first._replace(local=local), share=share)
        yield Seen(self.second_name, self.activate(self._hidden(x)), self.second, share=share)

    def gradients(self, x: Tensor, gradient: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields each layer's output gradient, given the second layer's."""
        gradient = gradient.to(x.dtype)
        yield self.second_name, gradient
        hidden = self._hidden(x).requires_grad_()
        with torch.enable_grad():
            activated = self.activate(hidden)
        upstream = (gradient @ dense(self.second.local, x.dtype)).to(activated.dtype)
        (found,) = torch.autograd.grad(activated, hidden, upstream)
        yield from ((name, found[:, rows]) for name, rows in self.projections)

    def _hidden(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else token_rows(self.bias)[0].to(x.dtype)
        return nn.functional.linear(x, dense(self.first.local, x.dtype), bias)
