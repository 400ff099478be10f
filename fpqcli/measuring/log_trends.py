"""Follows each series of a log through its steps, in bounded memory."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from fpq_kernels.internal import Floats
from fpqcli.measuring.changes import SIGNALS, History, signal_values
from fpqcli.measuring.outliers.lines import MAX_HOT_CHANNELS
from fpqcli.measuring.trends import listed
from fpqcli.measuring.watch_log.reader import KEY_FIELDS, LoggedStep, SeriesKey
from fpqcli.results.rows import Row

#: Beyond this many steps times series, neighbouring steps are merged, each signal at its worst.
MAX_POINTS = 1 << 20
_LEAST_STEPS = 32
_MAX_TRACKED_CHANNELS = 64


class Follower:
    """Takes a log's steps in order, and keeps the signals and the latest row of each series."""

    def __init__(self) -> None:
        self.places: dict[SeriesKey, int] = {}
        self.latest: dict[SeriesKey, Row] = {}
        self.step_count, self.steps_per_point = 0, 1
        #: For each point: its last step, and an array of [signals + 1, series]. The extra line
        #: marks the series that it has.
        self.steps: list[int] = []
        self._points: list[Floats] = []
        self._previous: LoggedStep | None = None
        self._indices: list[int] = []
        #: For each tensor and channel: the steps that it was hot in, their ratios' sum, the last of
        #: those steps, and its ratio then.
        self._hot: dict[tuple[str, str], dict[int, list[Any]]] = {}

    def add(self, step: LoggedStep) -> None:
        """Takes the next step."""
        if self._previous is None or step.keys != self._previous.keys:
            self._indices = [self.places.setdefault(key, len(self.places)) for key in step.keys]
            self._keep_rows_but(set(step.keys))
        self._previous = step
        point = np.full((len(SIGNALS) + 1, len(self.places)), np.nan)
        point[:, self._indices] = [*signal_values(step.column).values(), np.ones(len(step.keys))]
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
        return History(
            series, self.steps, values, lambda n: self.hot_channels(rows[n], True), scaled
        )

    def hot_channels(self, row: Row, only_latest: bool = False) -> list[Row]:
        """The channels that are hot in a series' latest row, and others that were in most steps."""
        found = []
        for index, (count, total, step, ratio) in self._hot.get(
            (row["name"], row["role"]), {}
        ).items():
            if step == row["step"] or (2 * count > self.step_count and not only_latest):
                own = ratio if step == row["step"] else total / count
                found.append({"index": index, "steps": count, "rms_ratio": own})
        return sorted(found, key=lambda channel: -channel["rms_ratio"])[:MAX_HOT_CHANNELS]

    def _keep_rows_but(self, continuing: set[SeriesKey]) -> None:
        """Whole rows are slow to build, so a series' row is built only as the series pauses."""
        if step := self._previous:
            places = [n for n, key in enumerate(step.keys) if key not in continuing]
            rows = step.rows(places) if places else []
            self.latest |= zip((step.keys[n] for n in places), rows, strict=True)

    def _add_hot_channels(self, step: LoggedStep) -> None:
        for part in (part for part in step.parts if part.hot_channels):
            own = self._hot.setdefault((part.name, part.role), {})
            for channel in part.hot_channels:
                entry = own.setdefault(channel.index, [0, 0.0, None, 0.0])
                if entry[2] != step.number:
                    entry[:] = entry[0] + 1, entry[1] + channel.rms_ratio, step.number, 0.0
                entry[3] = max(entry[3], channel.rms_ratio)
            if len(own) > 2 * _MAX_TRACKED_CHANNELS:
                kept = sorted(own.items(), key=lambda item: (item[1][2] == step.number, item[1][0]))
                self._hot[part.name, part.role] = dict(kept[-_MAX_TRACKED_CHANNELS:])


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
