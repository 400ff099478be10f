"""Pools rows of a log, by turning their metrics back into the sums behind them.

A log can hold millions of rows, so this works on whole columns. A null is NaN.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Floats
from fpqcli.results.metrics import ERRORS, SCALES, SIZES, VALUES
from fpqcli.results.rows import Row

#: Maps a metric's name to its column.
Column = Callable[[str], Floats]

#: These are in a log so that the other metrics can be pooled exactly.
EXTRA_KEYS: tuple[str, ...] = ("skewness", "scale_log2_mean", "held_blocks")
#: These are what the alarms go by.
EXTRA_KEYS += ("channel_ratio", "token_ratio", "lost_tokens_pct")
_METRICS = [m for m in (*VALUES, *SCALES, *ERRORS, *SIZES) if not m.on_request]
NUMERIC_KEYS = ("numel", *(metric.name for metric in _METRICS), *EXTRA_KEYS)
_COUNTS = {"numel", "held_blocks", *(m.name for m in _METRICS if m.unit in ("count", "bytes"))}
_EXTREMES: dict[str, np.ufunc] = dict.fromkeys(("min", "scale_inv_min"), np.fmin)
_EXTREMES |= dict.fromkeys(
    ("max", "amax", "scale_inv_max", "channel_ratio", "token_ratio"), np.fmax
)


def column_of(rows: Sequence[Row]) -> Column:
    """The columns of rows that are dicts."""
    return cache(lambda key: np.array([row.get(key) for row in rows], np.float64))


def as_value(key: str, number: float) -> float | int | None:
    """An entry of a column as it is in a row."""
    return None if not math.isfinite(number) else int(number) if key in _COUNTS else number


def pooled_histogram(histograms: Sequence[list[Row] | None]) -> list[Row] | None:
    """Adds up the scale histograms of several rows."""
    counts: Counter[float] = Counter()
    for entry in (entry for histogram in histograms for entry in histogram or ()):
        counts[entry["scale_inv"]] += entry["count"]
    bins = [{"scale_inv": scale, "count": count} for scale, count in sorted(counts.items())]
    return None if histograms[0] is None else bins


class PooledRows:
    """The columns of groups of rows. `groups` gives each row's group, counting from zero."""

    def __init__(self, column: Column, groups: Sequence[int]) -> None:
        self.of, self.groups = column, np.asarray(groups, np.intp)
        self.sizes = np.bincount(self.groups)
        self._known: dict[str, Floats] = {}

    def __call__(self, key: str) -> Floats:
        if key not in self._known:
            # A row that is alone in its group keeps every digit.
            alone = np.empty(len(self.sizes))
            alone[self.groups] = self.of(key)
            with np.errstate(all="ignore"):
                pooled = self._pooled(key) if len(self.sizes) < len(self.groups) else alone
            self._known[key] = np.where(self.sizes > 1, pooled, alone)
        return self._known[key]

    def _pooled(self, key: str) -> Floats:
        of = self.of
        if key in _COUNTS or key == "l1_norm":
            return self._sum(of(key))
        if key in _EXTREMES:
            return self._extreme(_EXTREMES[key], of(key))
        if key.startswith("scale_"):
            return self._of_scales(key)
        if key in ("std", "skewness", "kurtosis"):
            return self._moment(key)
        match key:
            case "l2_norm":
                return np.sqrt(self._sum(of(key) ** 2))
            case "dynamic_range":
                least = self._extreme(np.fmin, of("amax") / 2 ** of(key))
                return np.log2(self("amax") / least)
            case "global_scale_inv":
                low, high = (self._extreme(f, of(key)) for f in (np.minimum, np.maximum))
                return np.where(low == high, low, np.nan)
            case "max_abs_error":
                return self._extreme(np.maximum, of(key))
            case "sqnr_db":
                return _decibels(self("l2_norm") ** 2 / (self("mse") * self("numel")))
            case "block_sqnr_db":
                ratios = np.where(of("mse") == 0, 0.0, 10 ** (-of(key) / 10))
                return _decibels(1 / self._mean(ratios, of("held_blocks")))
            case "gain":
                return self._mean(of(key), of("l2_norm") ** 2)
            case "cosine":
                xx, gain = self("l2_norm") ** 2, self("gain")
                qq = np.maximum(0, self("mse") * self("numel") + (2 * gain - 1) * xx)
                cosine = np.where(qq > 0, gain * np.sqrt(xx / qq), 0 * gain)
                return np.asarray(cosine.clip(-1, 1) + 0 * self("amax"))  # A product has none.
        return self._mean(of(key), of("numel"))

    def _of_scales(self, key: str) -> Floats:
        live = self.of("block_count") - self.of("zero_blocks")
        if key.endswith("_mean"):
            return self._mean(self.of(key), live)
        mean = key.replace("_std", "_mean")
        distance = self.of(mean) - self(mean)[self.groups]
        return np.sqrt(self._mean(self.of(key) ** 2 + distance**2, live))

    def _moment(self, key: str) -> Floats:
        """Moves each row's central moments to the mean of its group."""
        d, std = self.of("mean") - self("mean")[self.groups], self.of("std")
        m3, m4 = (np.nan_to_num(self.of(k)) * std**n for k, n in (("skewness", 3), ("kurtosis", 4)))
        if key == "std":
            return np.sqrt(self._mean(std**2 + d**2, self.of("numel")))
        if key == "skewness":
            return self._mean(m3 + 3 * d * std**2 + d**3, self.of("numel")) / self("std") ** 3
        fourth = m4 + 4 * d * m3 + 6 * d**2 * std**2 + d**4
        return self._mean(fourth, self.of("numel")) / self("std") ** 4

    def _sum(self, values: Floats) -> Floats:
        return np.bincount(self.groups, values).astype(np.float64)

    def _mean(self, values: Floats, weights: Floats) -> Floats:
        return self._sum(np.where(weights == 0, 0.0, values * weights)) / self._sum(weights)

    def _extreme(self, choose: np.ufunc, values: Floats) -> Floats:
        found: NDArray[np.float64] = np.empty(len(self.sizes))
        found[self.groups] = values
        choose.at(found, self.groups, values)
        return found


def _decibels(ratio: Floats) -> Floats:
    return np.where((ratio > 0) & np.isfinite(ratio), 10 * np.log10(ratio), np.nan)


def pooled_rows(
    rows: Sequence[Row], keys: Sequence[tuple[object, ...]]
) -> dict[tuple[object, ...], Row]:
    """The metrics of each group of rows that have the same key, with its `tensor_count`."""
    numbers: dict[tuple[object, ...], int] = {}
    pool = PooledRows(column_of(rows), [numbers.setdefault(key, len(numbers)) for key in keys])
    columns = {key: pool(key).tolist() for key in NUMERIC_KEYS}
    return {
        group: {"tensor_count": int(pool.sizes[n])}
        | {key: as_value(key, values[n]) for key, values in columns.items()}
        for group, n in numbers.items()
    }
