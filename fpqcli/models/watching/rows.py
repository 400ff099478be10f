"""Turns what a watched step measured into the rows of the log."""

import math
from collections.abc import Sequence

from fpq_kernels.internal import Floats
from fpqcli.measuring.figures import Figures
from fpqcli.measuring.watch_log.pooling import NUMERIC_KEYS
from fpqcli.models.watching.operands import Reading
from fpqcli.results.rows import Row, orientation_name


def tensor_row(readings: Sequence[Reading]) -> Row:
    """The keys from `format` on, for the calls of one operand in one format and orientation."""
    first, figures = readings[0], Figures.total([reading.figures() for reading in readings])
    moments, scales = figures.values.moments, figures.sums.scales
    row = {
        "format": first.format,
        "orientation": orientation_name(first.recipe.columnwise),
        "recipe": first.recipe.format.name,
        "shape": [sum(reading.shape[0] for reading in readings), first.shape[1]],
        "numel": moments.count,
        "dtype": first.dtype,
        "origin": first.origin,
        "sampled": False,
        **figures.keys(False),
        "skewness": math.sqrt(moments.count) * moments.m3 / moments.m2**1.5 if moments.m2 else None,
        "scale_log2_mean": scales.log2.mean if scales.log2.count else None,
        "held_blocks": figures.sums.errors.held_blocks,
    }
    # NVFP4 has up to 126 scales, which differ in every call, and would be most of the log.
    is_binned = first.recipe.format.rule == "two_level"
    histogram = type(scales.histogram).total([scales.histogram], is_binned)
    row["scale_histogram"] = [{"scale_inv": s, "count": n} for s, n in histogram.items()]
    return row


def outlier_keys(calls: Sequence[Floats], role: str) -> Row:
    """The keys for a tensor's outliers, given the `outlier_figures` of each of its calls."""

    def root(ratio: float) -> float | None:
        return math.sqrt(ratio) if math.isfinite(ratio) else None

    if not calls:
        return {}
    loudest = max(calls, key=lambda figures: root(figures[0]) or 0)
    keys: Row = {"channel_ratio": max(root(figures[2]) or 0 for figures in calls) or None}
    if role != "weight":
        keys |= {"token_ratio": root(loudest[0]), "loudest_token": int(loudest[1])}
    return keys


def product_row(
    fmt: str, columnwise: bool, count: int, is_whole: bool, sums: Sequence[float] | None
) -> Row:
    """The keys from `format` on, for `count` elements of a product.

    `sums` are one format's part of `product_sums`. There are none if an operand has no original.
    """
    row: Row = {"format": fmt, "orientation": orientation_name(columnwise), "recipe": None}
    row |= {"shape": None, "dtype": "float32", "origin": "simulated" if sums else "stored"}
    row |= {"sampled": not is_whole, **dict.fromkeys((*NUMERIC_KEYS, "scale_histogram"))}
    if sums and all(map(math.isfinite, sums)):
        signal, lines, noise, overlap, lost = sums
        row |= {"numel": count, "l2_norm": math.sqrt(signal), "mse": noise / count}
        row["sqnr_db"] = 10 * math.log10(signal / noise) if signal and noise else None
        row["gain"] = 1 + overlap / signal if signal else None
        row["lost_tokens_pct"] = 100 * lost / lines if lines and not columnwise else None
    return row
