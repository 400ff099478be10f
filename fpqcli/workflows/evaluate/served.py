"""Tells whether damage is the format's, the checkpoint's or the engine's, for `--server`.

With quantized inputs two right implementations round differently. So the server and the stored
checkpoint are each compared with the original on the server's own tokens, and not with each other.
"""

import math
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fpqcli.engines.servers import Continuation, Server
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.judging.review import Review
from fpqcli.models.streaming.comparing import TokenFigures, compare
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.models.streaming.served_scores import ServedScores
from fpqcli.models.streaming.tokens import tokenizer_of
from fpqcli.models.text.sequences import ABSENT, Ids, padded
from fpqcli.results.rows import SERVED, Row
from fpqcli.runtime.progress import Stages
from fpqcli.workflows.evaluate import figures
from fpqcli.workflows.evaluate.same_scheme import judge_checkpoint

_PROMPTS, _NEW_TOKENS = 16, 64
#: Two tokenizers agree if this share of the characters, or of the ids, match.
_ALIKE = 0.85
#: The served KL may exceed the stored one by these standard errors, this part of it, this many of
#: the original's own KL in bf16, and this much for the server's 8-bit inputs and narrow cache.
_ERRORS, _PART, _FLOORS, _LEAST_KL = 3.0, 0.1, 2.0, 0.005


class Served(NamedTuple):
    """What the report gains: the row, the `server` key, and the pair of served and stored."""

    row: Row
    summary: Row
    comparisons: list[Row]


def continuations(
    server: Server, original: StreamedModel, tokens: Ids, seed: int, stage: Stages, review: Review
) -> list[Continuation]:
    """Has the server continue prompts of several lengths. Raises if its vocabulary is another."""
    try:
        tokenizer = tokenizer_of(original.label)
    except FpqError:
        tokenizer = None

    @cache
    def ids_by_text() -> dict[str, int]:
        """SGLang spells a part of a character in Latin-1, so only ASCII is certain."""
        texts = tokenizer.batch_decode([[n] for n in range(len(tokenizer))]) if tokenizer else []
        counts = Counter(texts)
        return {text: n for n, text in enumerate(texts) if text.isascii() and counts[text] == 1}

    server.choose_model()
    limit = getattr(original.text_config, "max_position_embeddings", None) or math.inf
    count, replies = int(min(_NEW_TOKENS, limit // 2)), []
    with stage("asked", "prompts") as progress:
        for n in range(total := max(_PROMPTS, len(tokens))):
            row = (row := tokens[n % len(tokens)])[row != ABSENT]
            # A server whose context is --length long must have room for its answer.
            longest = min(
                len(row), max(tokens.shape[1] - count, tokens.shape[1] // 2), limit - count
            )
            prompt = row[: max(1, int(longest * (1 - 0.75 * n / total)))].tolist()
            replies.append(
                server.complete(
                    prompt, count, (seed + n) % 2**31, lambda text: ids_by_text().get(text)
                )
            )
            progress(1, total)
    replies = [reply for reply in replies if reply.ids]
    if (
        scored := sum(bool(own) for reply in replies for own in reply.candidates)
    ) < total * count / 2:
        problem = f"it gave log-probabilities for only {scored:,} of the {total * count:,} tokens"
        raise FpqError(
            f"{server.url}: {problem}. Is its context too short, or its tokenizer another?"
        )
    _compare_tokenizers(server, tokenizer, original.text_config.vocab_size, replies, review)
    return replies


def judge_served(
    original: StreamedModel,
    stored: StreamedModel,
    tokens: Ids,
    outcome: TokenFigures,
    noise_floor: float,
    replies: Sequence[Continuation],
    stage: Stages,
    review: Review,
) -> Served:
    """`outcome` is what the stored checkpoint did on `tokens`. Findings are added to `review`."""
    scores = ServedScores(replies)
    written = padded([[*reply.prompt, *reply.ids] for reply in replies])
    with stage("scored", "blocks") as progress:
        compare([original, stored], None, written, progress, on_logits=scores.add)
    kl, name = scores.served[~np.isnan(scores.served)], stored.variant.name
    row = {
        "variant": SERVED,
        "kl_mean": float(kl.mean()),
        "kl_stderr": figures.error_bar(scores.served),
    }
    row |= {
        "kl_median": float(np.median(kl)),
        "kl_p99": float(np.percentile(kl, 99)),
        "kl_max": float(kl.max()),
    }
    row |= {"top1_agreement_pct": 100 * scores.agreements / kl.size, "tokens": kl.size}
    summary: Row = dict.fromkeys(("stored_kl_mean", "stored_kl_stderr", "simulated_kl_mean"))
    if np.isnan(scores.stored).sum() > np.isnan(scores.served).sum():  # That has its own finding.
        return Served(row, summary, [])
    summary["stored_kl_mean"] = usual = float(np.nanmean(scores.stored))
    summary["stored_kl_stderr"] = figures.error_bar(scores.stored)
    (pair,) = figures.comparisons({SERVED: scores.served, name: scores.stored})
    allowed = _ERRORS * (pair["stderr"] or 0) + _PART * usual + _FLOORS * noise_floor
    both = (
        f"on the server's own tokens its KL is {kl.mean():.3g}, and the checkpoint's is {usual:.3g}"
    )
    if pair["kl_difference"] > allowed + _LEAST_KL:
        advice = (
            "Check that it serves this checkpoint, and its rotary settings, KV cache and kernels."
        )
        review.findings.append(Finding("engine-differs", "warning", SERVED, f"{both}. {advice}"))
    elif -pair["kl_difference"] > allowed:
        advice = "It may leave the inputs in high precision, or serve another checkpoint."
        review.findings.append(Finding("served-closer", "info", SERVED, f"{both}. {advice}"))
    summary["simulated_kl_mean"] = judge_checkpoint(
        original, stored, tokens, outcome, stage, review
    )
    return Served(row, summary, [pair])


def _compare_tokenizers(
    server: Server, tokenizer: Any, size: int, replies: Sequence[Continuation], review: Review
) -> None:
    ids = [n for r in replies for own in (r.ids, *r.candidates) for n in own]
    other = f"{server.url}: its tokenizer is not this model's"
    if outside := [n for n in ids if not 0 <= n < size]:
        raise FpqError(
            f"{other}. It gives the id {outside[0]:,}, and the model has {size:,} tokens."
        )
    if tokenizer is None:
        review.not_checked.append("the server's tokenizer, since the original has none")
        return

    def letters(text: str) -> str:
        return "".join(c for c in text if c.isascii() and c.isalnum())

    ours = [letters(tokenizer.decode(r.ids, skip_special_tokens=True)) for r in replies]
    if (
        _alike([(own, letters(r.text)) for own, r in zip(ours, replies, strict=True) if r.text])
        < _ALIKE
    ):
        raise FpqError(f"{other}. The ids that it writes stand for another text here.")
    text = tokenizer.decode(replies[0].prompt, skip_special_tokens=True)
    if (theirs := server.tokenize(text)) is None:
        review.not_checked.append("how the server cuts text into tokens, since it has no /tokenize")
    elif _alike([(tokenizer.encode(text, add_special_tokens=False), theirs)]) < _ALIKE:
        message = (
            "it cuts text into other tokens than the original's tokenizer does. Export that again."
        )
        review.findings.append(Finding("changed-tokenizer", "error", SERVED, message))


def _alike(pairs: Sequence[tuple[Sequence[Any], Sequence[Any]]]) -> float:
    """The share of the first sequences' items that the second ones have in runs, in that order."""
    runs = (
        run.size
        for a, b in pairs
        for run in SequenceMatcher(None, a, b, False).get_matching_blocks()
    )
    total = sum(len(a) for a, _ in pairs)
    return sum(runs) / total if total else 1.0
