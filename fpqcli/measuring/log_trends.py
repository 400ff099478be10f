"""Follows each series of a log through its steps, in bounded memory."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import overload

import numpy as np

from fpq_kernels.internal import Floats
from fpqcli.measuring.alarms import Alarms
from fpqcli.measuring.changes import SIGNALS, History, signal_values
from fpqcli.measuring.outliers.lines import MAX_HOT_CHANNELS, stays_hot
from fpqcli.measuring.trends import listed
from fpqcli.measuring.watch_log.reader import KEY_FIELDS, LoggedStep, SeriesKey
from fpqcli.results.rows import Row

#: Beyond this many steps times series, neighbouring steps are merged, each signal at its worst.
MAX_POINTS = 1 << 20
_LEAST_STEPS = 32
_MAX_TRACKED_CHANNELS = 64


@dataclass(slots=True)
class _Channel:
    #: Its RMS over the median channel's, in each step that it was hot in.
    ratios: "array[float]" = field(default_factory=lambda: array("f"))
    #: The last of those steps, counted among its tensor's, and how many in a row ended there.
    last: int = 0
    run: int = 0


class Follower:
    """Takes a log's steps in order, and keeps the signals and the latest row of each series."""

    def __init__(self) -> None:
        self.places: dict[SeriesKey, int] = {}
        self.latest: dict[SeriesKey, Row] = {}
        self.step_count, self.steps_per_point, self.alarms = 0, 1, Alarms()
        #: For each point: its last step, and an array of [signals + 1, series]. The extra line
        #: marks the series that it has.
        self.steps: list[int] = []
        self._points: list[Floats] = []
        self._previous: LoggedStep | None = None
        self._indices: list[int] = []
        #: For each tensor: how many steps had it, and its channels that have been hot.
        self._seen: Counter[tuple[str, str]] = Counter()
        self._hot: dict[tuple[str, str], dict[int, _Channel]] = {}

    def add(self, step: LoggedStep) -> None:
        """Takes the next step."""
        new = []
        if self._previous is None or step.keys != self._previous.keys:
            new = [dict(zip(KEY_FIELDS, k, strict=True)) for k in step.keys if k not in self.places]
            self._indices = [self.places.setdefault(key, len(self.places)) for key in step.keys]
            self._keep_rows_but(set(step.keys))
        self._previous = step
        point = np.full((len(SIGNALS) + 1, len(self.places)), np.nan)
        values = signal_values(step.column)
        point[:, self._indices] = [*values.values(), np.ones(len(step.keys))]
        self.alarms.add(step.number, self._indices, values, new)
        if self.step_count % self.steps_per_point:
            point, _ = _worst(self._points.pop(), point), self.steps.pop()
        self._points.append(point)
        self.steps.append(step.number)
        self.step_count += 1
        self._add_hot_channels(step)
        count = len(self._points)
        is_full = count * len(self.places) > MAX_POINTS and count > _LEAST_STEPS
        if is_full and self.step_count % (2 * self.steps_per_point) == 0:
            self._points = list(map(_worst, self._points[::2], self._points[1::2]))
            self.steps, self.steps_per_point = self.steps[1::2], 2 * self.steps_per_point

    def history(self) -> History:
        """Ends the following. `latest` is complete only after this."""
        self._keep_rows_but(set())
        self.latest = {key: self.latest[key] for key in self.places}
        grid = np.empty((len(SIGNALS) + 1, len(self._points), len(self.places)))
        while self._points:
            point = _widened(self._points.pop(), len(self.places))
            grid[:, len(self._points)] = point
        self.present = grid[-1] == 1
        rows = list(self.latest.values())
        series = [{key: row[key] for key in KEY_FIELDS} | {"rank": None} for row in rows]
        scaled = [(row["role"], row["dtype"]) == ("output_grad", "float16") for row in rows]
        values = dict(zip(SIGNALS, grid, strict=False))
        alarms = self.alarms.raised
        return History(
            series, self.steps, values, lambda n: self.hot_channels(rows[n]), alarms, scaled
        )

    def hot_channels(self, row: Row) -> list[Row]:
        """The channels of a series' tensor that stay hot, the largest first."""
        seen = self._seen[tensor := (row["name"], row["role"])]
        found = [
            {"index": index, "steps": len(c.ratios), "rms_ratio": median(c.ratios)}
            for index, c in self._hot.get(tensor, {}).items()
            if stays_hot(len(c.ratios), c.run * (c.last == seen), seen)
        ]
        return sorted(found, key=lambda channel: -channel["rms_ratio"])[:MAX_HOT_CHANNELS]

    def _keep_rows_but(self, continuing: set[SeriesKey]) -> None:
        """Whole rows are slow to build, so a series' row is built only as the series pauses."""
        if step := self._previous:
            places = [n for n, key in enumerate(step.keys) if key not in continuing]
            rows = step.rows(places) if places else []
            self.latest |= zip((step.keys[n] for n in places), rows, strict=True)

    def _add_hot_channels(self, step: LoggedStep) -> None:
        self._seen.update({key[:2] for key in step.keys})
        for part in (part for part in step.parts if part.hot_channels):
            tensor = part.name, part.role
            channels, now = self._hot.setdefault(tensor, {}), self._seen[tensor]
            for hot in part.hot_channels:
                channel = channels.get(hot.index) or channels.setdefault(hot.index, _Channel())
                if channel.last != now:  # Otherwise another rank has already given it.
                    channel.run = channel.run * (channel.last == now - 1) + 1
                    channel.last = now
                    channel.ratios.append(hot.rms_ratio)
            if len(channels) > 2 * _MAX_TRACKED_CHANNELS:
                kept = sorted(channels.items(), key=lambda c: (c[1].last == now, len(c[1].ratios)))
                self._hot[tensor] = dict(kept[-_MAX_TRACKED_CHANNELS:])


class Trends(Sequence[Row]):
    """The rows of `trends`, each built as it is read. Tensors come in the order of `changes`."""

    def __init__(self, follower: Follower, history: History, changes: Sequence[Row]) -> None:
        self.follower, self.history, self.rows = follower, history, list(follower.latest.values())
        ranks = {(change["name"], change["role"]): n for n, change in enumerate(changes)}
        keys = [ranks.get((row["name"], row["role"]), len(changes)) for row in self.rows]
        self.order = sorted(range(len(keys)), key=keys.__getitem__)

    def __len__(self) -> int:
        return len(self.order)

    def __iter__(self) -> Iterator[Row]:
        return map(self._trend, self.order)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return list(map(self._trend, self.order[index]))
        return self._trend(self.order[index])

    def _trend(self, place: int) -> Row:
        history, row = self.history, self.rows[place]
        points = np.flatnonzero(self.follower.present[:, place])
        return (
            history.series[place]
            | {"steps": [history.steps[n] for n in points.tolist()]}
            | {key: listed(key, values[points, place]) for key, values in history.values.items()}
            | {"hot_channels": self.follower.hot_channels(row), "sampled": row["sampled"]}
        )


def _widened(point: Floats, width: int) -> Floats:
    return np.pad(point, ((0, 0), (0, width - point.shape[1])), constant_values=np.nan)


def _worst(earlier: Floats, later: Floats) -> Floats:
    earlier = _widened(earlier, later.shape[1])
    merged = np.where(np.isnan(later), earlier, later)
    with np.errstate(all="ignore"):
        for n, signal in enumerate(SIGNALS.values()):
            is_worse = signal.badness(earlier[n]) > signal.badness(later[n])
            merged[n, is_worse] = earlier[n, is_worse]
    return merged
