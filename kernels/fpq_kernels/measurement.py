"""Scale and error metrics, derived from sums."""

import math
from dataclasses import dataclass, field
from typing import Any

from fpq_kernels.sums import Sums


def _decibels(signal: float, noise: float) -> float | None:
    return 10 * math.log10(signal / noise) if noise > 0 and signal > 0 else None


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What a format does to a tensor. docs/metrics.md defines each field.

    A figure that does not exist is None: `sqnr_db` of a lossless tensor, or the scale statistics
    when every block decodes to zeros.
    """

    numel: int
    nonfinite: int
    amax: float

    block_count: int
    zero_blocks: int
    flushed_blocks: int
    scale_inv_min: float | None
    scale_inv_max: float | None
    scale_inv_mean: float | None
    scale_inv_std: float | None
    scale_log2_std: float | None
    global_scale_inv: float | None
    #: Blocks by scale, in rising order of scale.
    scale_histogram: dict[float, int] = field(repr=False, hash=False)

    mse: float | None
    sqnr_db: float | None
    block_sqnr_db: float | None
    max_abs_error: float | None
    cosine: float | None
    gain: float | None
    underflow_pct: float | None
    overflow_pct: float | None


def summarize(sums: Sums) -> Measurement:
    fields = derived(sums)
    fields["scale_histogram"] = dict(sums.scales.histogram.items())
    return Measurement(**fields)


def derived(sums: Sums) -> dict[str, Any]:
    """The fields of a Measurement, in its order."""
    e, s = sums.errors, sums.scales
    live = s.linear.count > 0
    # Values that all decode to zero have kept nothing of their direction.
    cosine = _ratio(e.xq, math.sqrt(e.xx) * math.sqrt(e.qq or 1.0))
    return {
        "numel": e.count,
        "nonfinite": e.nonfinite,
        "amax": e.amax,
        "block_count": s.block_count,
        "zero_blocks": s.block_count - s.linear.count,
        "flushed_blocks": s.flushed_blocks,
        "scale_inv_min": s.min if live else None,
        "scale_inv_max": s.max if live else None,
        "scale_inv_mean": s.linear.mean if live else None,
        "scale_inv_std": s.linear.std if live else None,
        "scale_log2_std": s.log2.std if live else None,
        "global_scale_inv": s.global_scale,
        "scale_histogram": s.histogram,
        "mse": _ratio(e.error, e.count),
        "sqnr_db": _decibels(e.xx, e.error),
        "block_sqnr_db": _decibels(e.held_blocks, e.block_ratio),
        "max_abs_error": e.max_error if e.count else None,
        "cosine": None if cosine is None else max(-1.0, min(1.0, cosine)),
        "gain": _ratio(e.xq, e.xx),
        "underflow_pct": _ratio(100 * e.underflow, e.count),
        "overflow_pct": _ratio(100 * e.overflow, e.count),
    }
