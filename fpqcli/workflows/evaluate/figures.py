"""Turns what each variant did at every position into the rows and findings of a report."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Floats
from fpqcli.engines.roles import is_router
from fpqcli.findings import Finding
from fpqcli.measuring.format_sizes import matrix_size
from fpqcli.models.streaming.comparing import TokenFigures
from fpqcli.models.streaming.layers import StreamedLinear
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.results.metrics import QUALITY
from fpqcli.results.rows import Row

_WORST_TOKENS, _CONTEXT_TOKENS, _FIRST_POSITIONS = 10, 12, 8
#: A calibrated range clips a few outliers of other text. This share means that the scale is wrong.
_CLIPPING_PCT = 2.0
#: Student's t at 95%, for one to five degrees of freedom. Beyond those, 1.96 + 2.7 / n is close.
_STUDENT, _NORMAL = (12.71, 4.30, 3.18, 2.78, 2.57), 1.96


def model_row(model: StreamedModel, outcome: TokenFigures, original: TokenFigures) -> Row:
    """The row of `models` for one variant. It has no figures if anything in it was NaN."""
    is_weight_only = not any(layer.scheme.input_format for layer in model.linears)
    row: Row = {"variant": model.variant.name, "weight_only": is_weight_only}
    row |= dict.fromkeys(metric.name for metric in QUALITY)
    cache = (variant := model.variant).kv_cache
    row |= {
        "model_bytes": variant.model_bytes,
        "method": variant.method,
        "kv_cache": cache and cache.format,
    }
    is_token = ~np.isnan(original.kl)
    row |= {"bits_per_element": _bits(model.linears), "tokens": int(is_token.sum())}
    row["reference_perplexity"] = _perplexity(original)
    kl = outcome.kl[is_token]
    if np.isfinite(kl).all() and not any(counts["nonfinite"] for counts in outcome.counts):
        row |= {"kl_mean": float(kl.mean()), "kl_stderr": error_bar(outcome.kl)}
        row |= {"kl_median": float(np.median(kl)), "kl_p99": float(np.percentile(kl, 99))}
        row["kl_max"] = float(kl.max())
        row["top1_agreement_pct"] = 100 * float((outcome.top == original.top)[is_token].mean())
        row["perplexity"] = _perplexity(outcome)
        row["perplexity_ratio"] = row["perplexity"] / row["reference_perplexity"]
    return row


def layer_rows(model: StreamedModel, outcome: TokenFigures) -> Iterator[Row]:
    """A row for each block's hidden state, and one for each linear layer with quantized inputs."""
    names = {module: name for name, module in model.module.named_modules()}
    blank = dict.fromkeys(("sqnr_db", "input_overflow_pct", "input_underflow_pct"))
    for block, (signal, noise) in outcome.drift.items():
        sqnr_db = 10 * math.log10(signal / noise) if 0 < noise < math.inf and signal > 0 else None
        place = {"block": block, "name": names[model.blocks[block]], "kind": "block"}
        yield {"variant": model.variant.name, **place, **blank, "sqnr_db": sqnr_db}
    for layer, counts in zip(model.linears, outcome.counts, strict=True):
        if not counts["inputs"]:
            continue
        shares = {
            f"input_{k}_pct": 100 * counts[k] / counts["inputs"] for k in ("overflow", "underflow")
        }
        place = {"block": layer.block, "name": layer.name, "kind": "linear"}
        yield {"variant": model.variant.name, **place, **blank, **shares}


def worst_tokens(
    name: str,
    outcome: TokenFigures,
    original: TokenFigures,
    tokens: NDArray[np.int64],
    decode: Callable[[Sequence[int]], str],
) -> Iterator[Row]:
    """The positions with the largest KL divergence, each with the text before it."""
    order = np.argsort(-outcome.kl, axis=None, kind="stable")[:_WORST_TOKENS]
    for sequence, at in (divmod(int(index), tokens.shape[1]) for index in order):
        if outcome.kl[sequence, at] > 0:
            yield {
                "variant": name,
                "sequence": sequence,
                "position": at,
                "kl": float(outcome.kl[sequence, at]),
                "context": decode(
                    tokens[sequence, max(0, at + 1 - _CONTEXT_TOKENS) : at + 1].tolist()
                ),
                "reference_token": decode([int(original.top[sequence, at])]),
                "variant_token": decode([int(outcome.top[sequence, at])]),
            }


def position_rows(name: str, outcome: TokenFigures) -> Iterator[Row]:
    """The mean KL divergence in ranges of positions, each of which ends at twice the last."""
    first, length = 0, outcome.kl.shape[1]
    while first < length:
        stop = min(length, max(_FIRST_POSITIONS, 2 * first))
        kl = (span := outcome.kl[:, first:stop])[~np.isnan(span)]
        yield {
            "variant": name,
            "first": first,
            "last": stop - 1,
            "kl_mean": float(kl.mean()),
            "tokens": kl.size,
        }
        first = stop


def comparisons(divergences: Mapping[str, Floats]) -> Iterator[Row]:
    """Compares each two variants sequence by sequence, which cancels what the text gives both."""
    for a, b in combinations(divergences, 2):
        gaps = divergences[a] - divergences[b]
        mean, stderr = float(np.nanmean(gaps)), error_bar(gaps)
        is_clear = stderr is not None and abs(mean) > _NORMAL * stderr
        yield {"a": a, "b": b, "kl_difference": mean, "stderr": stderr, "distinguishable": is_clear}


def findings_of(
    rows: Sequence[Row], layers: Sequence[Row], pairs: Sequence[Row]
) -> Iterator[Finding]:
    """What is broken, and what the text is too short to show."""
    for row in rows:
        name = row["variant"]
        if row["kl_mean"] is None:
            yield Finding(
                "nonfinite",
                "error",
                name,
                "it gives NaN or Inf, so it has no figures. Run `fpq lint` on it.",
            )
        of_variant = (layer for layer in layers if layer["variant"] == name)
        if clipping := [
            layer for layer in of_variant if (layer["input_overflow_pct"] or 0) > _CLIPPING_PCT
        ]:
            worst = max(clipping, key=lambda layer: layer["input_overflow_pct"])
            message = (
                f"{len(clipping):,} of its layers clip their inputs, {worst['name']} as much as "
                f"{worst['input_overflow_pct']:.1f}% of them. Its input scales are too narrow. "
                "Calibrate them again."
            )
            yield Finding("input-range", "warning", name, message)
    if any(row["kl_mean"] is not None and row["kl_stderr"] is None for row in rows):
        yield Finding(
            "text-too-short",
            "warning",
            None,
            "one sequence gives no error bar. Run more text, or lower --length.",
        )
    for pair in (p for p in pairs if not p["distinguishable"] and p["stderr"]):
        message = (
            f"the text is too short to tell {pair['a']} from {pair['b']}: their KL differs by "
            f"{abs(pair['kl_difference']):.2g}, with a standard error of {pair['stderr']:.2g}. "
            "Run more text."
        )
        yield Finding("text-too-short", "warning", None, message)


def error_bar(values: Floats) -> float | None:
    """The error bar of the mean of [sequences, length]. 1.96 of them make a 95% interval.

    Positions of one sequence are not independent, so each sequence is one sample. A few sequences
    can agree by chance, so their variance is taken as no less than that of their quarters or of the
    positions. Those floors are worth about one more degree of freedom in Student's t. NaN is
    past the end of a sequence, and longer sequences count for more.
    """
    if (count := len(values)) < 2:
        return None
    rows = [row[~np.isnan(row)] for row in values - np.nanmean(values)]
    quarters = [part for row in rows for part in np.array_split(row, 4) if part.size]
    sums = [row.sum() for row in rows], [part.sum() for part in quarters], np.concatenate(rows)
    variance = max(np.square(each).sum() * len(each) / (len(each) - 1) for each in sums)
    variance /= len(sums[2]) ** 2
    student = _STUDENT[count - 1] if count <= len(_STUDENT) else _NORMAL + 2.7 / count
    return math.sqrt(variance) * student / _NORMAL


def _perplexity(outcome: TokenFigures) -> float:
    return math.exp(min(700.0, float(np.nanmean(outcome.loss))))


def _bits(linears: Sequence[StreamedLinear]) -> float:
    """Scales and their GEMM padding count. A head or a router counts only if it is quantized."""
    total = count = 0
    for layer in linears:
        tensor, shape = layer.source.tensor, layer.source.shape
        fmt = layer.scheme.format or (tensor.copies[0].format if tensor.copies else None)
        if tensor.ggml_blocks:
            total += tensor.nbytes * math.prod(shape) // tensor.numel
            count += math.prod(shape)
        elif fmt or (layer.block is not None and not is_router(layer.name)):
            total += matrix_size(fmt or tensor.dtype, shape, False).total_bytes
            count += math.prod(shape)
    return 8 * total / count
