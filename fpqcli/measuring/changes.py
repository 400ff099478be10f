"""Ranks tensors by their alarms and by how much they changed, and finds where each change began.

A healthy run drifts, fastest at its start. So a change is a departure from a quiet stretch: how far
a figure goes beyond all of that stretch, less that stretch's own range. A change alone is no alarm.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fpq_kernels.internal import Floats
from fpqcli.measuring.alarms import HARMS, Alarm
from fpqcli.measuring.watch_log.files import PRODUCT_ROLES
from fpqcli.results.rows import Row, grouped

#: A change of this share of its signal's `large` is listed.
_LEAST_CHANGE = 0.05
_MAX_CANDIDATES, _SPLITS = 4000, 12
#: A token with this many times the usual RMS is named as the cause of a change.
_LOUD_TOKEN = 1000.0
_HARM_ORDER = [harm.metric for harm in HARMS]


def _octaves(values: Floats) -> Floats:
    return np.log2(np.where(values > 0, values, np.nan))


class Signal(NamedTuple):
    """One way in which a tensor can get worse."""

    words: str
    #: Turns the metric into a figure that rises as things get worse.
    badness: Callable[[Floats], Floats]
    #: A large rise in that figure. It makes the signals comparable, for the ranking.
    large: float


SIGNALS = {
    "nonfinite": Signal("NaN or Inf", np.sign, 0.01),
    "amax": Signal("amax growth", _octaves, 3.0),
    "underflow_pct": Signal("underflow", np.positive, 25.0),
    "flushed_pct": Signal("flushed blocks", np.positive, 10.0),
    "zero_pct": Signal("blocks of zeros", np.positive, 50.0),
    "overflow_pct": Signal("overflow", np.positive, 2.0),
    "scale_log2_std": Signal("scale spread", np.positive, 3.0),
    "sqnr_db": Signal("SQNR fall", np.negative, 12.0),
    "block_sqnr_db": Signal("block SQNR fall", np.negative, 4.0),
    "gain": Signal("bias", lambda gain: abs(gain - 1), 0.2),
    "channel_ratio": Signal("outlier channel", _octaves, 3.0),
    "token_ratio": Signal("loud token", _octaves, 8.0),
    "lost_tokens_pct": Signal("lost tokens", np.positive, 25.0),
    "rms": Signal("runaway growth", _octaves, np.inf),
}
#: The signals that are a share of the blocks, and the metric that counts those blocks.
_COUNTED = {"flushed_pct": "flushed_blocks", "zero_pct": "zero_blocks"}
#: The signals that describe a tensor itself, and so are the same in every format.
OF_NO_FORMAT = ("nonfinite", "amax", "rms", "channel_ratio", "token_ratio")
#: For each signal that is no metric: the metric whose limit takes the place of its alarm.
LIMITED_BY = _COUNTED | {"channel_ratio": "amax", "token_ratio": "amax"}
LIMITED_BY |= {"lost_tokens_pct": "sqnr_db", "rms": "l2_norm"}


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
    alarms: Sequence[Alarm]
    #: Marks the series whose amax follows a loss scale, and so says nothing.
    is_loss_scaled: Sequence[bool] = ()


def signal_values(column: Callable[[str], Floats]) -> dict[str, Floats]:
    """The signals of some rows, given their columns."""
    with np.errstate(all="ignore"):
        derived = {key: 100 * column(of) / column("block_count") for key, of in _COUNTED.items()}
        derived["rms"] = column("l2_norm") / np.sqrt(column("numel"))
    return {key: derived[key] if key in derived else column(key) for key in SIGNALS}


def find_changes(history: History) -> list[Row]:
    """A row for each tensor that got worse. Alarms come first, with the likely origin leading."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Some series have no value at all.
        alarms = [_of_alarm(history, alarm) for alarm in history.alarms]
        drifts = [change for key in SIGNALS for change in _changes_in(history, key)]
    alarms.sort(key=_precedence)
    drifts.sort(key=lambda change: -change["score"])
    # A product's change is told with the alarm of its layer's tensor, which is the likely cause.
    causes = {a["name"]: a["role"] for a in reversed(alarms) if a["role"] not in PRODUCT_ROLES}

    def subject(change: Row) -> object:
        is_product = change["role"] in PRODUCT_ROLES
        role = causes.get(change["name"], "product") if is_product else change["role"]
        return change["name"], role, change["rank"]

    return [_led(changes, history) for changes in grouped([*alarms, *drifts], subject).values()]


def onset(line: Floats, high: int) -> int:
    """The place at which a figure began its rise to `line[high]`. It is 0 if it was always high.

    That is just after the point furthest below the straight way from its usual level to half the
    rise, which finds the foot of a jump and of a ramp alike.
    """
    if not high:
        return 0
    half = high
    while half and line[half - 1] >= (line[:high].min() + line[high]) / 2:
        half -= 1
    usual = np.median(line[: max(1, half // 2)])
    below = np.linspace(usual, line[half], half + 1)[:-1] - np.maximum(line[:half], usual)
    return int(below.argmax()) + 1 if half else 0


def _row(history: History, key: str, place: int, points: Sequence[int], score: float) -> Row:
    """`points` are the last before the change, its first, and its worst."""
    values = history.values[key][:, place]
    return {"role": None, **history.series[place]} | {
        "metric": key,
        "signal": SIGNALS[key].words,
        "step": history.steps[points[1]],
        "before": float(values[points[0]]),
        "after": float(values[points[2]]),
        "score": score,
        "alarm": score >= 1,
        "place": place,
        "point": points[2],
    }


def _of_alarm(history: History, alarm: Alarm) -> Row:
    key = alarm.harm.metric
    badness = SIGNALS[key].badness(history.values[key][:, alarm.place])
    known = np.flatnonzero(~np.isnan(badness))
    line, point = badness[known], np.searchsorted(history.steps, alarm.step)
    high = min(int(np.searchsorted(known, point)), len(known) - 1)
    # A figure that had hardly moved was harmful all along.
    has_risen = line[high] - line[: high + 1].min() > min(SIGNALS[key].large, 3.0) / 4
    first = onset(line, high) if has_risen else 0
    points = known[[max(0, first - 1), first, high + int(line[high:].argmax())]].tolist()
    return _row(history, key, alarm.place, points, 1.0) | {"raised": alarm.step}


def _precedence(alarm: Row) -> tuple[object, ...]:
    """Harm spreads forward through inputs and backward through gradients.

    Series are numbered in the order in which their layers ran.
    """
    is_backward = alarm["role"] in ("output_grad", "dgrad")
    layer, order = alarm["place"], _HARM_ORDER.index(alarm["metric"])
    return (
        alarm.pop("raised"),
        alarm["role"] in PRODUCT_ROLES,
        is_backward,
        order,
        -layer if is_backward else layer,
    )


def _changes_in(history: History, key: str) -> Iterator[Row]:
    if len(history.steps) < 2 or np.isinf(SIGNALS[key].large):
        return
    signal, values = SIGNALS[key], history.values[key]
    badness = signal.badness(values)
    if key == "amax" and len(history.is_loss_scaled):
        badness[:, np.asarray(history.is_loss_scaled)] = np.nan
    if key == "amax":
        # What starts at zero, as a LoRA adapter does, rightly grows many times over at first.
        badness[: len(values) // 2, values[0] == 0] = np.nan
    rises, splits = _rises(badness)
    for place in np.argsort(-rises, kind="stable")[:_MAX_CANDIDATES].tolist():
        if (size := float(rises[place]) / signal.large) < _LEAST_CHANGE:
            break
        yield _row(
            history, key, place, _course(badness[:, place], splits[place]), size / (1 + size)
        )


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


def _course(badness: Floats, split: int) -> list[int]:
    """The last point before a change that follows the quiet stretch, its first, and its peak."""
    known = np.flatnonzero(~np.isnan(badness))
    at = int(np.searchsorted(known, split))
    line = badness[known[(start := max(0, at - 3)) :]]
    peak = at - start + int(line[at - start :].argmax())
    first = max(1, onset(line, peak))
    points: list[int] = known[[start + first - 1, start + first, start + peak]].tolist()
    return points


def _led(changes: list[Row], history: History) -> Row:
    """One row for a tensor's changes. Its alarms come first, and the highest score of the rest."""
    alarms = [
        alike[0]
        for alike in grouped(changes, lambda c: (c["role"], c["metric"])).values()
        if alike[0]["alarm"]
    ]
    lead = min(alarms, key=lambda alarm: alarm["role"] in PRODUCT_ROLES, default=changes[0])
    keys = ("role", "format", "orientation", "metric", "signal", "step", "before", "after")
    place, ratio = lead.pop("place"), history.values["token_ratio"][lead.pop("point")]
    token = float(ratio[place]) if ratio[place] >= _LOUD_TOKEN else None
    return lead | {
        "others": [{key: alarm[key] for key in keys} for alarm in alarms if alarm is not lead],
        "loud_token": token,
        "hot_channels": [] if token else history.hot_channels(place),
    }
