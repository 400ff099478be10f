"""Runs an original and its variants over the same tokens, and compares them at every position."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.internal import Floats
from fpqcli.errors import FileError
from fpqcli.models.streaming.lockstep import Pass, batches_of, by_block, running
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.runtime.progress import Progress

#: Bounds on the hidden states that wait between blocks, and on the logits that exist at once.
_HIDDEN_BYTES, _LOGIT_ITEMS = 1 << 29, 1 << 24
#: The noise floor is taken on the first sequences that have this many tokens.
_FLOOR_TOKENS = 512


@dataclass
class TokenFigures:
    """One model's figures. Each array is [sequences, length], for the token after a position."""

    kl: Floats
    #: The negative log-likelihood of the text's next token. It is NaN at the last position.
    loss: Floats
    top: NDArray[np.int64]
    #: By block, the sums of squares of the original's hidden state and of this one's error.
    drift: dict[int, Floats] = field(default_factory=dict)

    @classmethod
    def empty(cls, shape: Sequence[int]) -> "TokenFigures":
        """An outcome with no position filled in."""
        return cls(np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape, np.int64))


def compare(
    models: Sequence[StreamedModel],
    other_precision: StreamedModel,
    tokens: Tensor,
    progress: Progress,
) -> tuple[list[TokenFigures], float]:
    """Compares every model with the first. Also returns the KL between its two precisions."""
    original, (count, length) = models[0], tokens.shape
    width = original.module.get_input_embeddings().embedding_dim * original.context.dtype.itemsize
    scale = 1 if original.context.device == "cpu" else 8
    # A paused pass holds its embeddings as well as its hidden state.
    wave = max(1, scale * _HIDDEN_BYTES // (2 * width * length * len(models)))
    few = min(count, wave, -(-_FLOOR_TOKENS // length))
    outcomes = [TokenFigures.empty(tokens.shape) for _ in (*models, other_precision)]
    total = (count * len(models) + few) * (len(original.blocks) + 1)
    with torch.inference_mode():
        for first in range(0, count, wave):
            batches = batches_of(tokens[first : first + wave], original)
            passes = [[Pass(model, batch) for batch in batches] for model in models]
            extra = [[Pass(other_precision, tokens[:few])]] * (first == 0)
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
                _compare_logits(here, outcomes, first + n)
                progress(len(here), total)
            original.context.cache.clear()
    for model in models:
        model.require_cache_reached()
    return outcomes[:-1], float(outcomes[-1].kl[:few].mean())


def _drift(original: Pass, variant: Pass) -> Floats:
    x, y = original.hidden.float(), variant.hidden.float()
    norms = (torch.linalg.vector_norm(z, dim=-1).double().square().sum() for z in (x, y - x))
    return np.array([float(norm) for norm in norms])


def _compare_logits(
    places: Sequence[tuple[Pass, int]], outcomes: Sequence[TokenFigures], sequence: int
) -> None:
    """Fills in one sequence. Each place is a pass, and the sequence's index within it."""
    first, index = places[0]
    tokens, model = first.tokens[index], first.model
    step = max(1, _LOGIT_ITEMS // model.text_config.vocab_size)
    for span in (slice(start, start + step) for start in range(0, len(tokens), step)):
        following, exact = tokens[1:][span, None], None
        for (each, sweep), outcome in zip(places, outcomes, strict=False):
            with running(each.model):
                log_p = each.logits(sweep, span).log_softmax(-1)
            if exact is None:
                if log_p.isnan().any():
                    raise FileError(model.label, "its logits are NaN. Run `fpq lint` on it.")
                exact = log_p.exp(), log_p.clamp(min=-1e30)
            elif log_p.shape != exact[0].shape:
                raise FileError(each.model.label, "its vocabulary is not of its original's size.")
            losses = -log_p[: len(following)].gather(1, following)[:, 0]
            outcome.loss[sequence, :-1][span] = losses.cpu().numpy()
            outcome.top[sequence, span] = log_p.argmax(-1).cpu().numpy()
            gap = log_p.clamp_(min=-1e30).neg_().add_(exact[1]).mul_(exact[0]).sum(-1)
            outcome.kl[sequence, span] = gap.clamp_(min=0).cpu().numpy()
