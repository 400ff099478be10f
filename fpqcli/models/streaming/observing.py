"""Runs a model over calibration tokens a block at a time, and sums up its layers' inputs."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from fpqcli.errors import FileError
from fpqcli.models.moments import InputMoments
from fpqcli.models.streaming.layers import Routing, StreamedLinear
from fpqcli.models.streaming.lockstep import Pass, batches_of, by_block, running
from fpqcli.models.streaming.model import StreamedModel

_HEAD_TOKENS = 128
#: The largest magnitudes of a block's keys and of its values.
CacheRange = tuple[float, float]


class Observation:
    """Holds what the layers of the block that has just run were given.

    The moments of all its experts would not fit in memory. So it keeps their tokens, and works out
    one expert's moments when they are asked for.
    """

    def __init__(
        self, model: StreamedModel, wanted: Collection[StreamedLinear], is_full: bool
    ) -> None:
        self.model, self.wanted, self.is_full = model, wanted, is_full
        self.cache_ranges: dict[int, CacheRange] = {}
        self._moments: dict[StreamedLinear, InputMoments] = {}
        self._routings: list[Routing] = []
        #: For each layer of an expert: its stack's layers, its number there, and its role.
        self._experts: dict[StreamedLinear, tuple[object, int, str]] = {}

    def blocks(self, tokens: Tensor, with_cache: bool) -> Iterator[int]:
        """Yields each block's number once it has run. Layers after the last count as one more."""
        model, has_head = self.model, any(layer.block is None for layer in self.wanted)
        if not len(tokens):  # There are more ranks than sequences.
            yield from range(len(model.blocks) + has_head)
            return
        model.context.observer, model.context.on_experts = self._observe, self._keep
        if with_cache:
            model.tap_kv_cache(self._widen)
        passes = [Pass(model, batch) for batch in batches_of(tokens, model)]
        with torch.inference_mode():
            for number, _ in by_block([passes]):
                yield number
                self._routings.clear()
            if has_head:
                with running(model):
                    for each, n in ((p, k) for p in passes for k in range(len(p.tokens))):
                        for start in range(0, each.tokens.shape[1], _HEAD_TOKENS):
                            each.logits(n, slice(start, start + _HEAD_TOKENS))
                yield len(model.blocks)
        model.require_cache_reached()

    def take(self, layer: StreamedLinear) -> InputMoments:
        """The sums of a wanted layer's inputs. Each may be taken once."""
        experts, number, role = self._experts.get(layer, (None, 0, ""))
        for routing in (routing for routing in self._routings if routing.experts is experts):
            for x in (routing.x[rows] for n, rows, _ in routing.routes if n == number):
                self._add(
                    layer, routing.activations(number, x, [len(x)]) if role == "down_proj" else x
                )
        self.model.context.cache.clear()
        return self._moments.pop(layer, None) or InputMoments(self.is_full)

    def _observe(self, layer: StreamedLinear, x: Tensor, _: object) -> None:
        if layer in self.wanted and layer not in self._experts:
            self._add(layer, x)

    def _add(self, layer: StreamedLinear, x: Tensor) -> None:
        try:
            self._moments.setdefault(layer, InputMoments(self.is_full)).add(x)
        except ValueError as error:
            problem = f"{layer.name}: {error}. Run `fpq lint` on it."
            raise FileError(self.model.label, problem) from None

    def _keep(self, routing: Routing) -> None:
        self._routings.append(routing._replace(x=routing.x.clone()))
        for number, layers in enumerate(routing.experts):
            self._experts |= {layers[role]: (routing.experts, number, role) for role in layers}

    def _widen(self, block: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        k, v = self.cache_ranges.get(block, (0.0, 0.0))
        self.cache_ranges[block] = (
            max(k, float(keys.abs().max())),
            max(v, float(values.abs().max())),
        )
        return keys, values
