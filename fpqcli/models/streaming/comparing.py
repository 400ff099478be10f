"""Runs an original and its variants over the same tokens, and compares them at every position."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.internal import Floats
from fpqcli.errors import FileError
from fpqcli.models.job import memory_of
from fpqcli.models.streaming.explaining import Halfway, Part
from fpqcli.models.streaming.lockstep import Pass, batches_of, by_block, logit_spans, running
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.models.text.sequences import ABSENT, Ids
from fpqcli.runtime.memory import require_memory
from fpqcli.runtime.progress import Progress

#: The most that the hidden states take while they wait between blocks.
_HIDDEN_BYTES = 1 << 29
#: The noise floor is taken on the first sequences that have this many tokens.
_FLOOR_TOKENS = 512
#: Is given a model's index, a sequence, some positions, and their log-probabilities. The first
#: model comes first. It must copy what it keeps.
OnLogits = Callable[[int, int, slice, Tensor], None]


@dataclass
class TokenFigures:
    """One model's figures. Each array is [sequences, length], for the token after a position.

    Past the end of a shorter sequence, `kl` and `loss` are NaN.
    """

    kl: Floats
    #: The negative log-likelihood of the text's next token. It is NaN at the last position.
    loss: Floats
    top: NDArray[np.int64]
    #: By block, the sums of squares of the original's hidden state and of this one's error.
    drift: dict[int, Floats] = field(default_factory=dict)
    #: For each linear layer, its `counts`.
    counts: list[Counter[str]] = field(default_factory=list)
    #: If it was explained, the KL that each part causes, as a sum over the positions.
    shares: Counter[Part] = field(default_factory=Counter)

    @classmethod
    def empty(cls, shape: Sequence[int]) -> "TokenFigures":
        """An outcome with no position filled in."""
        return cls(np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape, np.int64))

    @classmethod
    def joined(cls, parts: Sequence["TokenFigures"]) -> "TokenFigures":
        """The figures of consecutive sets of sequences."""
        kl, loss, top = (np.concatenate([vars(p)[k] for p in parts]) for k in ("kl", "loss", "top"))
        drift = {
            n: np.sum([p.drift[n] for p in parts if p.drift], 0) for p in parts for n in p.drift
        }
        counts = [sum(own, Counter[str]()) for own in zip(*(p.counts for p in parts), strict=True)]
        shares = Counter[Part]()
        for part in parts:
            shares.update(part.shares)
        return cls(kl, loss, top, drift, counts, shares)


def compare(
    models: Sequence[StreamedModel],
    other_precision: StreamedModel | None,
    ids: Ids,
    progress: Progress,
    explains: bool = False,
    on_logits: OnLogits = lambda *_: None,
) -> tuple[list[TokenFigures], float]:
    """Compares every model with the first. Also returns the KL between its two precisions.

    If it `explains`, it also splits each KL into shares.
    """
    original, (count, length), tokens = models[0], ids.shape, torch.from_numpy(ids)
    device, itemsize = original.context.device, original.context.dtype.itemsize
    # A paused pass holds its embeddings as well as its hidden state.
    held = 2 * original.hidden_size * itemsize * length * len(models)
    needed = held + 3 * original.widest * length * itemsize
    require_memory(needed, memory_of(device), f"a sequence of {length:,} tokens", "Lower --length.")
    wave = max(1, (1 if device == "cpu" else 8) * _HIDDEN_BYTES // held)
    few = min(count, wave, -(-_FLOOR_TOKENS // length)) if other_precision else 0
    outcomes = [TokenFigures.empty(tokens.shape) for _ in (*models, other_precision)]
    halfways = [Halfway(original, model) for model in models[1:] if explains]
    total = (count * (len(models) + len(halfways)) + few) * (len(original.blocks) + 1)
    for first in range(0, count, wave):
        batches = batches_of(tokens[first : first + wave], original)
        passes = [[Pass(model, batch) for batch in batches] for model in models]
        extra = []
        if other_precision and not first:
            extra = [[Pass(other_precision, batch) for batch in batches_of(tokens[:few], original)]]
        with torch.inference_mode():
            for number, sweep in by_block([*passes, *extra]):
                if sweep in passes[1:]:
                    drift = outcomes[passes.index(list(sweep))].drift
                    drift[number] = sum(
                        map(_drift, passes[0], sweep), drift.get(number, np.zeros(2))
                    )
                progress(sum(len(each.tokens) for each in sweep), total)
            places = [
                [(each, n) for each in sweep for n in range(len(each.tokens))]
                for sweep in (*passes, *extra)
            ]
            for n in range(len(places[0])):
                here = [sweep[n] for sweep in places if n < len(sweep)]
                _compare_logits(here, outcomes, first + n, on_logits)
                progress(len(here), total)
        original.context.cache.clear()
        del passes[1:], places, extra
        for halfway, outcome in zip(halfways, outcomes[1:], strict=False):
            halfway.add(passes[0], lambda done: progress(done, total))
            outcome.shares = halfway.shares()
    for model, outcome in zip(models, outcomes, strict=False):
        outcome.counts = [layer.counts for layer in model.linears]
        if count:
            model.require_cache_reached()
    floor = outcomes[-1].kl[:few][ids[:few] != ABSENT]
    return outcomes[:-1], float(floor.mean()) if few else 0.0


def _drift(original: Pass, variant: Pass) -> Floats:
    x, y = original.hidden.float(), variant.hidden.float()
    norms = (torch.linalg.vector_norm(z, dim=-1).double().square().sum() for z in (x, y - x))
    return np.array([float(norm) for norm in norms])


def _compare_logits(
    places: Sequence[tuple[Pass, int]],
    outcomes: Sequence[TokenFigures],
    sequence: int,
    on_logits: OnLogits,
) -> None:
    """Fills in one sequence. Each place is a pass, and the sequence's index within it."""
    first, index = places[0]
    tokens, model = first.tokens[index], first.model
    for span in logit_spans(model, len(tokens)):
        following, exact = tokens[1:][span, None], None
        for n, ((each, sweep), outcome) in enumerate(zip(places, outcomes, strict=False)):
            with running(each.model):
                log_p = each.logits(sweep, span).log_softmax(-1)
            if exact is None:
                if log_p.isnan().any():
                    raise FileError(model.label, "its logits are NaN. Run `fpq lint` on it.")
                exact = log_p.exp(), log_p.clamp(min=-1e30)
            elif log_p.shape != exact[0].shape:
                raise FileError(each.model.label, "its vocabulary is not of its original's size.")
            on_logits(n, sequence, span, log_p)
            losses = -log_p[: len(following)].gather(1, following)[:, 0]
            outcome.loss[sequence, : len(tokens) - 1][span] = losses.cpu().numpy()
            outcome.top[sequence, span] = log_p.argmax(-1).cpu().numpy()
            gap = log_p.clamp_(min=-1e30).neg_().add_(exact[1]).mul_(exact[0]).sum(-1)
            outcome.kl[sequence, span] = gap.clamp_(min=0).cpu().numpy()
