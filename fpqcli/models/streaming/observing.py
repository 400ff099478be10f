"""Runs a model over calibration tokens a block at a time, and sums up its layers' inputs."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from fpqcli.errors import FileError
from fpqcli.models.moments import InputMoments
from fpqcli.models.streaming.layers import StreamedLinear
from fpqcli.models.streaming.lockstep import Pass, batches_of, by_block, running
from fpqcli.models.streaming.model import StreamedModel

_HEAD_TOKENS = 128
#: The largest magnitudes of a block's keys and of its values.
CacheRange = tuple[float, float]


def observed_blocks(
    model: StreamedModel,
    tokens: Tensor,
    moments: Mapping[StreamedLinear, InputMoments],
    with_cache: bool,
) -> Iterator[tuple[int, CacheRange | None]]:
    """Adds each layer's inputs to its `moments`, and yields a block's number once it has run.

    The caller may then drop that block's moments, so that only one block's exist at a time. Layers
    after the last block, such as the head, count as one more block.
    """
    ranges: dict[int, CacheRange] = {}

    def observe(layer: StreamedLinear, x: Tensor, _: object) -> None:
        try:
            if layer in moments:
                moments[layer].add(x)
        except ValueError as error:
            raise FileError(model.label, f"{layer.name}: {error}. Run `fpq lint` on it.") from None

    def widen(block: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        k, v = ranges.get(block, (0.0, 0.0))
        ranges[block] = max(k, float(keys.abs().max())), max(v, float(values.abs().max()))
        return keys, values

    model.context.observer = observe
    if with_cache:
        model.tap_kv_cache(widen)
    passes = [Pass(model, batch) for batch in batches_of(tokens, model)]
    with torch.inference_mode():
        for number, _ in by_block([passes]):
            yield number, ranges.get(number)
        if any(layer.block is None for layer in moments):
            with running(model):
                for each, n in ((p, k) for p in passes for k in range(len(p.tokens))):
                    for start in range(0, tokens.shape[1], _HEAD_TOKENS):
                        each.logits(n, slice(start, start + _HEAD_TOKENS))
            yield len(model.blocks), None
    model.require_cache_reached()
