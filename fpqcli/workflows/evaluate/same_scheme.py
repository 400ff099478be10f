"""Holds a stored checkpoint to a plain simulation of its own scheme."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fpqcli.findings import Finding
from fpqcli.judging.review import Review
from fpqcli.models.streaming import rounding
from fpqcli.models.streaming.comparing import TokenFigures, compare
from fpqcli.models.streaming.layers import StreamedLinear
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.models.streaming.variants import KvCache, Scheme, Variant
from fpqcli.models.text.sequences import Ids
from fpqcli.runtime.progress import Stages
from fpqcli.workflows.evaluate.figures import error_bar

#: The stored KL may be this many times the simulated one, with this much more for casts.
_TIMES, _LEAST_KL, _ERRORS = 1.5, 0.002, 3.0
_EXPLAINED_TOKENS, _MOST_NAMED = 2048, 5


def judge_checkpoint(
    original: StreamedModel,
    stored: StreamedModel,
    tokens: Ids,
    outcome: TokenFigures,
    stage: Stages,
    review: Review,
) -> float:
    """Returns the simulation's KL, and adds a finding if the checkpoint's is far above it."""
    with stage("simulated", "blocks") as progress:
        (_, found), _ = compare(
            [original, _simulation(original, stored, review)], None, tokens, progress
        )
    ours, usual = (float(np.nanmean(kl)) for kl in (outcome.kl, found.kl))
    if ours - usual > max(
        (_TIMES - 1) * usual + _LEAST_KL, _ERRORS * (error_bar(outcome.kl - found.kl) or 0)
    ):
        few = tokens[: max(1, _EXPLAINED_TOKENS // tokens.shape[1])]
        with stage("explained", "blocks") as progress:
            (_, found), _ = compare([original, stored], None, few, progress, explains=True)
        by_layer = Counter[str]()
        for (name, _), share in found.shares.items():
            by_layer[name] += abs(share)
        worst = by_layer.most_common(_MOST_NAMED)
        names = ", ".join(name for name, share in worst if share >= worst[0][1] / 4)
        message = (
            f"its KL is {ours:.3g}, and plain rounding to the same formats gives {usual:.3g}. "
        )
        message += f"Most comes from {names}. " * bool(names) + "Run `fpq lint --reference` on it."
        review.findings.append(
            Finding("checkpoint-differs", "warning", stored.variant.name, message)
        )
    return usual


def _simulation(original: StreamedModel, stored: StreamedModel, review: Review) -> StreamedModel:
    """Rounds each of the original's weights to nearest. No stored scale is used."""
    cache = stored.variant.kv_cache
    model = original.with_variant(
        replace(
            Variant.plain(original.variant.checkpoint), kv_cache=cache and KvCache(cache.format, {})
        )
    )
    theirs, copied = {layer.name: layer for layer in (stored.embedding, *stored.linears)}, []
    for layer in (model.embedding, *model.linears):
        own = theirs.get(layer.name, layer)
        if own.source.tensor.ggml_blocks:
            layer.scheme = Scheme(None, partial(_as_stored, own))
            copied.append(own.source.name)
        elif copies := own.source.tensor.copies:
            amax = max(float(layer.source.read(band).abs().max()) for band in layer.source.bands)
            rounded = partial(rounding.by_format, copies[0].format, amax, None)
            layer.scheme = Scheme(copies[0].format, rounded, 1.0, own.scheme.input_format)
    review.leave_out(copied, "against a simulation, which fpq has none of for their type")
    return model


def _as_stored(layer: StreamedLinear, band: slice, _: object) -> Any:
    return layer.read(band)
