"""Ranks tensors by how much they changed over a run, and finds where each change began.

A healthy run drifts, fastest at its start. So a change is a departure from a quiet stretch: how far
a figure goes beyond all of that stretch, less that stretch's own range.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fpq_kernels.internal import Floats
from fpqcli.measuring.watch_log.files import PRODUCT_ROLES
from fpqcli.results.rows import Row, grouped

#: A change of this score is listed, and one of 1 is an alarm.
_LEAST_SCORE = 0.05
_MAX_CANDIDATES, _SPLITS = 4000, 12


class Signal(NamedTuple):
    """One way in which a tensor can get worse."""

    words: str
    #: Turns the metric into a figure that rises as things get worse.
    badness: Callable[[Floats], Floats]
    #: The rise in that figure which is an alarm. A weight's gradient is noisier than the rest.
    alarm: float
    wgrad_alarm: float = 0.0


#: Of a tensor's alarms, the first here leads, since it tends to cause the later ones.
SIGNALS = {
    "nonfinite": Signal("NaN or Inf", np.sign, 0.01),
    "amax": Signal("amax growth", lambda amax: np.log2(np.where(amax > 0, amax, np.nan)), 3.0),
    "underflow_pct": Signal("underflow", np.positive, 25.0),
    "flushed_pct": Signal("flushed blocks", np.positive, 10.0),
    "zero_pct": Signal("blocks of zeros", np.positive, 50.0),
    "overflow_pct": Signal("overflow", np.positive, 2.0),
    "scale_log2_std": Signal("scale spread", np.positive, 3.0),
    "sqnr_db": Signal("SQNR fall", np.negative, 6.0, 12.0),
    "block_sqnr_db": Signal("block SQNR fall", np.negative, 4.0),
    "gain": Signal("bias", lambda gain: abs(gain - 1), 0.1, 0.2),
}
#: The signals that are a share of the blocks, and the metric that counts those blocks.
COUNTED = {"flushed_pct": "flushed_blocks", "zero_pct": "zero_blocks"}


@dataclass
class History:
    """Each signal of each series at each step. A value that is absent is NaN."""

    #: The `name`, `format`, `orientation`, `rank` and, in a log, the `role` of each series.
    series: Sequence[Row]
    steps: Sequence[int]
    #: For each key of SIGNALS, an array of [steps, series].
    values: Mapping[str, Floats]
    #: The channels of a series that stay hot.
    hot_channels: Callable[[int], list[Row]]
    #: Marks the series whose amax follows a loss scale, and so says nothing.
    is_loss_scaled: Sequence[bool] = ()


def signal_values(column: Callable[[str], Floats]) -> dict[str, Floats]:
    """The signals of some rows, given their columns."""
    with np.errstate(all="ignore"):
        shares = {key: 100 * column(own) / column("block_count") for key, own in COUNTED.items()}
    return {key: shares[key] if key in shares else column(key) for key in SIGNALS}


def find_changes(history: History) -> list[Row]:
    """A row for each tensor that got worse. The worst of each kind of alarm come first."""
    if len(history.steps) < 2:
        return []
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Some series have no value at all.
        found = [change for key in SIGNALS for change in _changes_in(history, key)]
    found.sort(key=lambda change: -change["score"])
    # A product's alarm is told with that of its layer's tensor, which is the likely cause.
    tensors = (c for c in reversed(found) if c["role"] not in PRODUCT_ROLES and c["alarm"])
    causes = {change["name"]: change["role"] for change in tensors}

    def subject(change: Row) -> object:
        is_product = change["role"] in PRODUCT_ROLES
        role = causes.get(change["name"], "product") if is_product else change["role"]
        return change["name"], role, change["rank"]

    rows, kinds = list(map(_led, grouped(found, subject).values())), Counter[object]()
    ranked: list[tuple[bool, bool, int]] = []
    for row in rows:
        row["hot_channels"] = history.hot_channels(row.pop("place"))
        kinds[kind := (row["metric"], row["role"])] += 1
        ranked.append((not row["alarm"], kinds[kind] > 1 and row["alarm"], len(ranked)))
    return [rows[n] for *_, n in sorted(ranked)]


def _changes_in(history: History, key: str) -> Iterator[Row]:
    signal, values = SIGNALS[key], history.values[key]
    badness = signal.badness(values)
    if key == "amax" and len(history.is_loss_scaled):
        badness[:, np.asarray(history.is_loss_scaled)] = np.nan
    if key == "amax":
        # What starts at zero, as a LoRA adapter does, rightly grows many times over at first.
        badness[: len(values) // 2, values[0] == 0] = np.nan
    is_wgrad = np.array([series.get("role") == "wgrad" for series in history.series])
    rises, splits = _rises(badness)
    scores = rises / np.where(is_wgrad, signal.wgrad_alarm or signal.alarm, signal.alarm)
    for place in np.argsort(-scores, kind="stable")[:_MAX_CANDIDATES].tolist():
        if scores[place] < _LEAST_SCORE:
            break
        before, onset, peak = _course(badness[:, place], splits[place])
        yield {"role": None, **history.series[place]} | {
            "metric": key,
            "signal": signal.words,
            "step": history.steps[onset],
            "before": float(values[before, place]),
            "after": float(values[peak, place]),
            "score": float(scores[place]),
            "alarm": bool(scores[place] >= 1),
            "place": place,
        }


def _rises(badness: Floats) -> tuple[Floats, list[int]]:
    """Each series' largest rise over a quiet stretch, and the step that ends the stretch."""
    count, width = badness.shape
    least = max(min(2, count - 1), -(-count // 10))
    # The highest from each step on, both of single steps and of two steps in a row.
    single = np.fmax.accumulate(badness[::-1])[::-1]
    held = np.fmax.accumulate(np.minimum(badness, np.roll(badness, -1, 0))[-2::-1])[::-1]
    best, splits = np.zeros(width), np.zeros(width, np.intp)
    for split in np.unique(np.linspace(least, count - 1, _SPLITS).astype(int)).tolist():
        quiet = badness[max(0, min(split // 2, split - 3)) : split]
        high, low = np.fmax.reduce(quiet), np.fmin.reduce(quiet)
        rise = (single[split] - high) / 2  # A single step may be chance, so it counts half.
        rise = np.fmax(rise, held[split] - high) if split < count - 1 else rise
        better = (rise := rise - (high - low)) > best
        best[better], splits[better] = rise[better], split
    return best, splits.tolist()


def _course(badness: Floats, split: int) -> tuple[int, int, int]:
    """The last step before a change, its first step, and its peak.

    It began after the step furthest below the line from the quiet stretch to half the rise.
    """
    known = np.flatnonzero(~np.isnan(badness))
    line, at = badness[known], int(np.searchsorted(known, split))
    start, peak = max(0, at - 3), at + int(line[at:].argmax())
    base = line[start:at].max()
    half = at + int((line[at:] >= (base + line[peak]) / 2).argmax())
    below = np.linspace(base, line[half], half - start + 1)[:-1] - line[start:half]
    knee = start + int(below.argmax())
    return int(known[knee]), int(known[knee + 1]), int(known[peak])


def _led(changes: list[Row]) -> Row:
    """One row for a tensor's changes, which come with the highest score first."""
    strongest = [own[0] for own in grouped(changes, lambda c: (c["role"], c["metric"])).values()]
    alarms = [change for change in strongest if change["alarm"]]

    def precedence(change: Row) -> tuple[bool, float]:
        # Whatever makes a gradient underflow, the underflow is what harms the run.
        is_lost = (change["role"], change["metric"]) == ("output_grad", "underflow_pct")
        return change["role"] in PRODUCT_ROLES, 0.5 if is_lost else list(SIGNALS).index(
            change["metric"]
        )

    lead = min(alarms, key=precedence, default=changes[0])
    keys = ("role", "format", "orientation", "metric", "signal", "step", "before", "after")
    others = [{key: change[key] for key in keys} for change in alarms if change is not lead]
    return lead | {"score": changes[0]["score"], "others": others}
