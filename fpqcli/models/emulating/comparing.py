"""Runs batches exactly and under recipes, and compares their losses and their weights' gradients.

It holds four copies of the linear layers' gradients, whatever the numbers of recipes and batches:
a batch's exact and emulated ones, and the sum of each. So each recipe runs the exact pass again.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fpq_kernels.internal import Floats
from fpqcli.errors import FpqError
from fpqcli.models.emulating.emulation import Emulation
from fpqcli.models.emulating.products import own_values
from fpqcli.models.emulating.seams import Gemm
from fpqcli.runtime.progress import Progress
from fpqcli.settings.recipes import EXACT, Formats

Gradients = dict[Gemm, Tensor]


class RecipeSums(NamedTuple):
    """What one recipe did. g is an exact gradient, and e an emulated one less that."""

    #: The exact and the emulated loss of each batch.
    losses: Floats
    #: Each layer's share of each batch's loss gap, as [batches, layers].
    shares: Floats
    #: The sums of g g, g e and e e, as [batches, layers, 3].
    products: Floats
    #: The same for the gradients that are summed over the batches, as [layers, 3].
    summed: Floats


class Comparison:
    """Runs a model whose layers an `Emulation` has taken over."""

    def __init__(
        self, stages: Sequence[nn.Module], emulation: Emulation, loss_of: Callable[[Any], Tensor]
    ) -> None:
        self.stages, self.emulation, self.loss_of = stages, emulation, loss_of
        self.buffers = [(b, b.clone()) for stage in stages for _, b in stage.named_buffers()]

    def sums_of(
        self, formats: Mapping[str, Formats], batches: Sequence[Any], progress: Progress
    ) -> RecipeSums:
        """Every recipe meets the same dropout in a batch, and each batch has its own."""
        self.emulation.use(formats)
        gemms, losses, shares, products = self.emulation.gemms, [], [], []
        sums: tuple[Gradients, Gradients] = {}, {}
        with _same_randomness():
            for batch in batches:
                with _same_randomness():
                    loss, emulated = self._run(batch, _emulated)
                with _same_randomness():
                    is_exact = all(gemm.formats[0] == EXACT[0] for gemm in gemms)
                    own = {} if is_exact else self._run(batch, _halfway)[1]
                exact_loss, exact = self._run(batch, _exact)
                losses.append((exact_loss, loss))
                shares.append([float(own.get(gemm, 0.0)) for gemm in gemms])
                products.append([_products(exact.get(g), emulated.get(g)) for g in gemms])
                for total, gradients in zip(sums, (exact, emulated), strict=True):
                    while gradients:
                        _add(total, *gradients.popitem())
                progress(1, len(batches))
        summed = [_products(sums[0].get(gemm), sums[1].get(gemm)) for gemm in gemms]
        return RecipeSums(*map(np.array, (losses, shares, products, summed)))

    def _run(
        self, batch: Any, how: Callable[..., tuple[Tensor, Tensor]]
    ) -> tuple[float, Gradients]:
        """`how` gives a product and a new leaf that it depends on. Returns their gradients."""
        leaves: list[tuple[Gemm, Tensor]] = []
        recorded = set()

        def probe(gemm: Gemm, x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
            y, leaf = how(gemm, x, weight.detach(), ends)
            leaves.append((gemm, leaf))
            recorded.add(torch.is_grad_enabled())
            return y

        for gemm in self.emulation.gemms:
            gemm.probe = probe
        with self._leaving_no_trace(), torch.enable_grad():
            loss = self.loss_of(batch)
            if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise FpqError("loss_of must return one number, as a tensor that has a gradient.")
            if not leaves:
                raise FpqError(
                    "loss_of ran none of the layers to emulate. Does it call this model?"
                )
            # Reentrant checkpointing hides its layers until an unrestricted backward pass.
            inputs = None if False in recorded else [leaf for _, leaf in leaves]
            torch.autograd.backward(loss, inputs=inputs)
        found: Gradients = {}
        for gemm, leaf in leaves:
            if leaf.grad is not None:
                _add(found, gemm, leaf.grad)
                leaf.grad = None
        return float(loss.detach()), found

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        gradients = [(p, p.grad) for stage in self.stages for p in stage.parameters()]
        with ExitStack() as unsynchronized:
            for stage in (
                s for s in self.stages if isinstance(s, nn.parallel.DistributedDataParallel)
            ):
                unsynchronized.enter_context(stage.no_sync())
            try:
                for parameter, _ in gradients:
                    parameter.grad = None
                yield
            finally:
                for parameter, gradient in gradients:
                    parameter.grad = gradient
                for buffer, values in self.buffers:
                    buffer.data.copy_(values)


def _exact(gemm: Gemm, x: Tensor, weight: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    return gemm.under(EXACT, x, weight.requires_grad_(), ends), weight


def _emulated(gemm: Gemm, x: Tensor, weight: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    return gemm.under(gemm.formats, x, weight.requires_grad_(), ends), weight


def _halfway(gemm: Gemm, x: Tensor, weight: Tensor, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    """Adds a factor times the layer's error. The loss is nearly quadratic in all those factors.

    So its slopes where each is a half add up to the loss gap, and each is that layer's share.
    """
    factor = torch.full((), 0.5, device=x.device, requires_grad=True)
    y = gemm.under(EXACT, x, weight, ends)
    error = gemm.under(gemm.formats, x.detach(), weight, ends) - y.detach()
    return (y + factor * error.float()).to(y.dtype), factor


def _add(sums: Gradients, gemm: Gemm, gradient: Any) -> None:
    gradient = own_values(gradient).float()
    sums[gemm] = sums[gemm].add_(gradient) if gemm in sums else gradient


def _products(exact: Tensor | None, emulated: Tensor | None) -> list[float]:
    if exact is None or emulated is None:
        return [0.0] * 3
    g, e = exact.flatten().double(), (emulated - exact).flatten().double()
    return torch.stack([g @ g, g @ e, e @ e]).tolist()


@contextmanager
def _same_randomness() -> Iterator[None]:
    """Afterwards puts back the random states of torch, numpy and Python."""
    own, numpys = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(own)
        np.random.set_state(numpys)
