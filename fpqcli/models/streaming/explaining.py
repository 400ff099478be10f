"""Splits a variant's KL divergence among its weights, its inputs and its KV cache.

Each error is multiplied by a factor of its own, and is otherwise held constant. The KL is nearly
quadratic in the factors, so its slopes where all are a half add up to it, and each is one share.
One backward pass gives them all. It holds only each block's input, and runs the block again.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fpqcli.models.job import has_fast_bfloat16
from fpqcli.models.streaming.layers import StreamedLinear
from fpqcli.models.streaming.lockstep import Pass, batches_of, by_block, logit_spans, running
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.models.text.sequences import ABSENT
from fpqcli.runtime.memory import release_free_memory

#: The most that the blocks' inputs take while they wait for the backward pass.
_WAITING_BYTES = 1 << 29
_FACTOR = 0.5
#: A module's name, and "weight", "input" or "kv_cache".
Part = tuple[str, str]


class _Weights(NamedTuple):
    """Some rows of a weight with half of its error, and that error if it has any."""

    halfway: Tensor
    error: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.halfway.nbytes + (0 if self.error is None else self.error.nbytes)


class Halfway:
    """A model that lies halfway between an original and a variant."""

    def __init__(self, original: StreamedModel, variant: StreamedModel) -> None:
        self.original, self.model = original, original.with_variant(variant.variant)
        self.factors: dict[Part, Tensor] = {}
        self._sources = {layer.name: layer.source for layer in original.linears}
        self._held, self._held_block, self._is_backward = ExitStack(), -1, False
        context = self.model.context
        context.halfway = self
        #: A share needs few digits, so its product may be a narrow one.
        self._error_dtype = torch.bfloat16 if has_fast_bfloat16(context.device) else torch.float32
        for number, block in enumerate(self.model.blocks):
            block.forward = partial(self._run_block, number, block.forward)
        self.model.module.get_input_embeddings().register_forward_hook(self._embed)

    def shares(self) -> Counter[Part]:
        """The part of the KL, as a sum over all positions, that each part causes."""
        slopes = ((part, factor.grad) for part, factor in self.factors.items())
        return Counter({part: float(slope) for part, slope in slopes if slope})

    def add(self, finished: Sequence[Pass], advance: Callable[[int], None]) -> None:
        """Takes in the sequences of the original's finished passes."""
        places = [(each, n) for each in finished for n in range(len(each.tokens))]
        model, longest = self.model, max(each.tokens.shape[1] for each in finished)
        room = _WAITING_BYTES * (1 if model.context.device == "cpu" else 8)
        step = max(1, room // (4 * model.hidden_size * len(model.blocks) * longest))
        with torch.inference_mode(False), torch.enable_grad(), running(model):
            for first in range(0, len(places), step):
                self._both_ways(places[first : first + step], advance)

    def between(self, name: str, part: str, exact: Tensor, changed: Tensor) -> Tensor:
        """The values with the factor of this part times their error."""
        error = changed.detach() - exact.detach()
        return torch.addcmul(exact, self._factor(name, part), error).to(exact.dtype)

    def product(self, layer: StreamedLinear, x: Tensor) -> Tensor:
        """x times a layer's weight, which the backward pass reads again."""
        factor, read = self._factor(layer.name, "weight"), partial(self._weights, layer)
        y: Tensor = _Product.apply(x, factor, layer.source.bands, read)  # type: ignore[no-untyped-call]
        return y

    def exact_weight(self, layer: StreamedLinear, band: slice) -> Tensor:
        """Some rows of the original's weight, with any smoothing that the variant has."""
        context = layer.context
        exact = self._sources[layer.name].read(band).to(context.device, context.gemm_dtype)
        if layer.scheme.smoothing:
            rows, cols = (torch.tensor(factors).to(exact) for factors in layer.scheme.smoothing())
            exact.mul_(cols).mul_(rows.expand(layer.source.shape[0])[band, None])
        return exact

    def _both_ways(
        self, places: Sequence[tuple[Pass, int]], advance: Callable[[int], None]
    ) -> None:
        model, rows = self.model, [each.tokens[n] for each, n in places]
        tokens = nn.utils.rnn.pad_sequence(rows, True, ABSENT)
        passes = [Pass(model, batch) for batch in batches_of(tokens, model)]
        for _ in by_block([passes]):
            advance(len(places))
        ends = [each.output[0] for each in passes]
        for each in passes:
            each.output["last_hidden_state"] = each.output[0].detach().requires_grad_()
        own = [(each, n) for each in passes for n in range(len(each.tokens))]
        for (theirs, index), (ours, n) in zip(places, own, strict=True):
            for span in logit_spans(model, ours.tokens.shape[1]):
                logits = ours.logits(n, span)
                with torch.no_grad():
                    slope = logits.softmax(-1).sub_(theirs.logits(index, span).softmax(-1))
                logits.backward(slope)  # type: ignore[no-untyped-call]
            advance(1)
        self._is_backward = True
        with self._held:
            torch.autograd.backward(ends, [each.output[0].grad for each in passes])
        self._held_block, self._is_backward = -1, False

    def _run_block(
        self, number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        context, sequences = self.model.context, self.model.context.sequences

        def run(*args: Any) -> Any:
            if self._is_backward and self._held_block != number:
                self._held.close()
                self._held.enter_context(self.model.loaded(number))
                self._held_block = number
            context.sequences = sequences
            release_free_memory()
            return forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)

    def _embed(self, _: nn.Module, args: tuple[Tensor], embedded: Tensor) -> Tensor:
        exact = self.original.module.get_input_embeddings()(*args)
        return self.between(self.model.embedding.name, "weight", exact, embedded)

    def _factor(self, name: str, part: str) -> Tensor:
        if (name, part) not in self.factors:
            device = self.model.context.device
            self.factors[name, part] = torch.tensor(_FACTOR, device=device, requires_grad=True)
        return self.factors[name, part]

    def _weights(self, layer: StreamedLinear, band: slice) -> _Weights:
        if (
            layer.scheme.round_weight is None
            and layer.source.tensor is self._sources[layer.name].tensor
        ):
            return _Weights(layer.weight(band), None)

        def read() -> _Weights:
            exact = self.exact_weight(layer, band)
            error = layer.read(band).sub_(exact)
            narrow = error.to(self._error_dtype) if error.any() else None
            return _Weights(exact.add_(error, alpha=_FACTOR), narrow)

        return layer.context.cache.get((layer, band.start), read)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        factor: Tensor,
        bands: Sequence[slice],
        read: Callable[[slice], _Weights],
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.bands, ctx.read = bands, read
        parts = [nn.functional.linear(x, read(band).halfway) for band in bands]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x,), of_input = ctx.saved_tensors, None
        slope = x.new_zeros((), dtype=torch.float32)
        for band in ctx.bands:
            (halfway, error), gradient = ctx.read(band), gradients[0][..., band]
            of_input = gradient @ halfway if of_input is None else of_input.add_(gradient @ halfway)
            if error is not None:
                slope += (gradient.to(error.dtype) @ error).float().mul_(x).sum()
        return of_input, slope, None, None
