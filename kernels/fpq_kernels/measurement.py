"""Scale and error metrics, derived from sums."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from fpq_kernels.sums import ErrorSums, Sums


def _decibels(signal: float, noise: float) -> float | None:
    return 10 * math.log10(signal / noise) if noise > 0 and signal > 0 else None


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


class _FromSums:
    """Keeps the arguments of `summarize` out of the fields and out of `vars`, but in a pickle."""

    __slots__ = ("_source",)
    _source: tuple[Sums, bool]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_source": self._source} if hasattr(self, "_source") else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class Measurement(_FromSums):
    """What a format does to a tensor. docs/metrics.md defines each field.

    A figure that does not exist is None: `sqnr_db` of a lossless tensor, or the scale statistics
    when every block decodes to zeros. Adding two gives the figures of both tensors together, and
    `sum` pools any number.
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

    def __add__(self, other: "Measurement") -> "Measurement":
        if not isinstance(other, Measurement):
            return NotImplemented
        try:
            (a, a_compared), (b, b_compared) = self._source, other._source
        except AttributeError:
            raise ValueError(
                "only the results of measure and measure_many can be added: a Measurement that was "
                "built from its fields lacks the sums behind them"
            ) from None
        return summarize(a + b, a_compared and b_compared)

    def __radd__(self, other: int) -> "Measurement":
        """`sum` starts from zero."""
        return self if type(other) is int and other == 0 else NotImplemented


def summarize(sums: Sums, compared: bool = True) -> Measurement:
    """The figures of these sums. Unless `compared` with an original, it has no error metrics."""
    e = sums.errors
    fields = derived(sums if compared else replace(sums, errors=ErrorSums()))
    if not compared:
        fields.update(numel=e.count, nonfinite=e.nonfinite, amax=e.amax)
    fields["scale_histogram"] = sums.scales.histogram.as_dict()
    # The constructor sets one field at a time, which takes longer than measuring a small tensor.
    measurement = Measurement.__new__(Measurement)
    object.__setattr__(measurement, "__dict__", fields)
    object.__setattr__(measurement, "_source", (sums, compared))
    return measurement


def derived(sums: Sums) -> dict[str, Any]:
    """Computes the fields of a Measurement from the kernels' sums, in the order of its fields."""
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
