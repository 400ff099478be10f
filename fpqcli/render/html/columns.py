"""The keys of a report's rows as columns: what each is called, how it reads and how it sorts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from fpqcli.render.html.meanings import MEANINGS
from fpqcli.render.text import case_label, metric_text, number, printable, shape_text
from fpqcli.results.metrics import GROUPS, METRICS
from fpqcli.results.rows import Row

_GROUP_OF = {metric.name: group for group, metrics in GROUPS.items() for metric in metrics}
#: The key that `annotated_rows` adds.
CHANGE = "sqnr_change_db"
_BASELINE = "baseline_"
#: The value of `passed`, between false and true, for a row that could not be fully checked.
NOT_COMPARED = 0.5
_RESULTS = {False: "failed", NOT_COMPARED: "not compared", True: "passed"}

#: Longer headings than the terminal's, since a page has room for them.
_HEADINGS = {
    "name": "tensor",
    "numel": "elements",
    "tensor_count": "tensors",
    "block_sqnr_db": "block SQNR dB",
    "underflow_pct": "underflow %",
    "overflow_pct": "overflow %",
    "scale_log2_std": "scale log2 std",
    "dynamic_range": "range, octaves",
    "output_sqnr_db": "output SQNR dB",
    "model_bytes": "whole checkpoint",
    "zero_blocks": "zero blocks",
    "flushed_blocks": "flushed blocks",
    "bits_per_element": "bits/element",
}

#: The columns of `--explain`: the heading of each, and what it is the share of.
_SHARES = {
    "kl_pct": ("% of KL", "this layer"),
    "weight_kl_pct": ("weight, % of KL", "this layer's weight"),
    "input_kl_pct": ("input, % of KL", "this layer's input"),
    "kv_cache_kl_pct": ("cache, % of KL", "this layer's KV cache"),
}
#: The figures in order of interest.
_TELLING = (
    CHANGE,
    *_SHARES,
    "share_pct",
    "loss_gap",
    "grad_cosine",
    "summed_cosine",
    "noise_ratio",
    "damage",
    "sensitivity",
    "output_sqnr_db",
    "sqnr_db",
    "codes_differ_pct",
    "scales_differ_pct",
    "block_sqnr_db",
    "input_underflow_pct",
    "input_overflow_pct",
    "underflow_pct",
    "max_abs_error",
    "scale_log2_std",
    "kurtosis",
    "amax",
)
_SIZES = ("total_bytes", "bits_per_element")
_IDENTIFYING = (
    "name",
    "format",
    "other_format",
    "status",
    "passed",
    "recipe",
    "step",
    "rank",
    "shape",
)
_HIDDEN: tuple[str, ...] = ("scale_histogram", "first_block_bytes", "hot_channels")
#: A log has these only so that its ranks can be pooled.
_HIDDEN += ("shard", "shared", "held_blocks", "skewness", "scale_log2_mean")


@dataclass(frozen=True)
class Column:
    """How the page labels, prints and ranks one key of a report's rows."""

    key: str
    heading: str
    group: str
    unit: str = ""
    meaning: str = ""
    better: str = ""

    def value(self, row: Row) -> Any:
        """Returns the row's value or None. Infinite decibels, which rows hold as null, are Inf."""
        if row.get("nonfinite") and self._is_void(row):
            return None
        value = row.get(self.key)
        if value is None and self.key == "sqnr_db" and row.get("status") == "same":
            return math.inf
        if value is None and self.key == "sqnr_db" and row.get("mse") is not None:
            return -math.inf if row["mse"] else math.inf
        if value is None and self.key == "block_sqnr_db" and row.get("mse") == 0:
            return math.inf if row.get("block_count") else None
        return None if value != value else value

    def _is_void(self, row: Row) -> bool:
        """NaN and Inf are measured as zero, and must not make a tensor look exact or all zeros."""
        if self.group in ("Error", "Output"):
            return row.get("mse") == 0 and not self.key.startswith(_BASELINE)
        is_counted = self.key in ("nonfinite", "block_count")
        return self.group in ("Values", "Scales") and row.get("amax") == 0 and not is_counted

    def badness(self, row: Row) -> float:
        """Returns a sort key that is largest for the worst row and least for a missing value."""
        if self.key == "format":
            return -float(row.get("bits_per_element") or math.inf)
        value = self.value(row)
        return -math.inf if value is None else -value if self.better == "higher" else float(value)

    def text(self, row: Row) -> str:
        """Formats the row's value for display."""
        key, value = self.key, self.value(row)
        if value is None:
            return "-"
        if key == "format":
            return printable(case_label(row) if "orientation" in row else value)
        if key == "passed":
            return _RESULTS[value]
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, str):
            return printable(value)
        if isinstance(value, list | tuple):
            return shape_text(value) if key.endswith("shape") else ", ".join(map(str, value))
        if self.unit == "dB":
            return "exact" if value == math.inf else f"{value:{'+z' * (key == CHANGE)}.2f}"
        if key in METRICS:
            return metric_text(key, row)
        if key.endswith("_bytes"):
            return metric_text("total_bytes", {"total_bytes": value})
        return number(value) if isinstance(value, float) else f"{value:,}"

    def figure(self, row: Row) -> Row:
        """Returns the row's formatted value with its heading and meaning."""
        return {"heading": self.heading, "meaning": self.meaning, "text": self.text(row)}

    def describe(self) -> Row:
        """Returns the column's own fields, for the page's scripts."""
        return dict(vars(self))


_OF_ALARMS = {
    "channel_ratio": ("channel ratio", "ratio"),
    "token_ratio": ("token ratio", "ratio"),
    "lost_tokens_pct": ("lost tokens %", "percent"),
    "rms": ("RMS", "value"),
}


def column(key: str) -> Column:
    """Returns the column for a key of a row."""
    if metric := METRICS.get(key):
        heading, group = _HEADINGS.get(key, metric.heading), _GROUP_OF.get(key, "Error")
        meaning = MEANINGS.get(key, metric.meaning)
        return Column(key, heading, group, metric.unit, meaning, metric.better)
    if key == CHANGE:
        return Column(
            key, "change dB", "Error", "dB", "How far SQNR has moved since the baseline", "higher"
        )
    if metric := METRICS.get(key.removeprefix(_BASELINE)):
        heading, meaning = (
            f"baseline {column(metric.name).heading}",
            f"The {column(metric.name).heading} that the baseline holds",
        )
        return Column(key, heading, "Error", metric.unit, meaning, metric.better)
    if key in ("input_overflow_pct", "input_underflow_pct"):
        like = column(key.removeprefix("input_"))
        return replace(like, key=key, heading=f"input {like.heading}")
    if key in _SHARES:
        heading, cause = _SHARES[key]
        return Column(
            key, heading, "Error", "percent", f"The part of the KL that {cause} causes", "lower"
        )
    if key == "flushed_pct":
        return Column(key, "flushed blocks %", "Scales", "percent", MEANINGS[key], "lower")
    if key in _OF_ALARMS:
        heading, unit = _OF_ALARMS[key]
        return Column(key, heading, "Error", unit, MEANINGS[key], "lower")
    if key == "passed":
        return Column(key, "result", "Identity", better="higher")
    if key == "damage":
        return Column(
            key, key, "Error", "value", "How much harm this format is predicted to do", "lower"
        )
    return Column(key, _HEADINGS.get(key, key.replace("_", " ")), "Identity")


def columns_of(
    rows: Sequence[Row], special: Mapping[str, Column] | None = None
) -> dict[str, Column]:
    """Returns the columns in which at least one row has a value. `own` overrides the usual ones."""
    keys = dict.fromkeys(chain.from_iterable(dict.fromkeys(map(tuple, rows))))
    columns = ((special or {}).get(key) or column(key) for key in keys if key not in _HIDDEN)
    return {c.key: c for c in columns if any(c.value(row) is not None for row in rows)}


def telling(columns: dict[str, Column], asked: Iterable[str] = ()) -> list[Column]:
    """Returns the figures in order of interest, starting with those that the user asked for."""
    return [columns[key] for key in dict.fromkeys([*asked, *_TELLING]) if key in columns]


def leading(columns: dict[str, Column], asked: Iterable[str], most: int) -> list[Column]:
    """Returns the columns shown first: the row's identity, up to `most` figures, and its size."""
    figures = [c.key for c in telling(columns, asked)[:most]]
    keys = dict.fromkeys([*_IDENTIFYING, *figures, *_SIZES])
    return [columns[key] for key in keys if key in columns]


def compact(value: float | None) -> float | str | None:
    """Rounds a value to 7 digits for sorting and drawing. Inf becomes JavaScript's word for it."""
    if value is None or isinstance(value, int):
        return value
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return None if math.isnan(value) else float(f"{value:.7g}")
