"""Compares the logs of two training runs, and finds where and when they part."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Floats
from fpqcli.measuring.changes import onset
from fpqcli.measuring.watch_log.pooling import Column, as_value
from fpqcli.measuring.watch_log.reader import KEY_FIELDS, LoggedStep, SeriesKey
from fpqcli.results.rows import Row, grouped

#: A distance below this is the rounding of sums, which differs between machines.
_ROUNDING = 1e-3
#: The distance of a figure that exists in one run alone, as when the other has NaN.
_FAR = 1000.0


class _Measure(NamedTuple):
    figure: Callable[[Column], Floats]
    #: Whether two figures are compared by their ratio, in octaves.
    is_magnitude: bool
    #: The difference that counts as a distance of 1.
    unit: float


_MEASURES = {
    "nonfinite": _Measure(lambda of: of("nonfinite"), False, 1 / _FAR),
    "rms": _Measure(lambda of: of("l2_norm") / np.sqrt(of("numel")), True, 1.0),
    "amax": _Measure(lambda of: of("amax"), True, 1.5),
    "underflow_pct": _Measure(lambda of: of("underflow_pct"), False, 10.0),
    "sqnr_db": _Measure(lambda of: of("sqnr_db"), False, 6.0),
}


class Comparison:
    """Takes the steps that two logs share, and keeps how far apart each series is in each."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.places: dict[SeriesKey, int] = {}
        #: The series of each log, whether or not the other has them.
        self.series: tuple[set[SeriesKey], set[SeriesKey]] = set(), set()
        #: For each step: the places of its series, and for each the distance, the number of the
        #: measure that gives it, and that measure's two figures.
        self._points: list[tuple[list[int], Floats]] = []

    def add_logs(self, a: Iterator[LoggedStep], b: Iterator[LoggedStep]) -> None:
        """Reads both logs to the end of the shorter."""
        first, second = next(a, None), next(b, None)
        while first and second:
            if first.number == second.number:
                self._add(first, second)
            earlier = min(first.number, second.number)
            first = next(a, None) if first.number == earlier else first
            second = next(b, None) if second.number == earlier else second

    def rows(self) -> list[Row]:
        """A row for each tensor, from its series that parts most. The furthest apart come first."""
        grid = np.full((4, len(self.steps), len(self.places)), np.nan, np.float32)
        for n, (places, point) in enumerate(self._points):
            grid[:, n, places] = point
        rows = [self._row(key, grid[:, :, place]) for key, place in self.places.items()]
        rows.sort(key=lambda row: -row["distance"])
        return [alike[0] for alike in grouped(rows, lambda r: (r["name"], r["role"])).values()]

    @property
    def first_step(self) -> int | None:
        """The first step in which any figure differs."""
        pairs = zip(self.steps, self._points, strict=True)
        return next((step for step, (_, point) in pairs if (point[0] > _ROUNDING).any()), None)

    def _add(self, a: LoggedStep, b: LoggedStep) -> None:
        self.series[0].update(a.keys)
        self.series[1].update(b.keys)
        in_b = {key: n for n, key in enumerate(b.keys)}
        if not (shared := [(n, in_b[key], key) for n, key in enumerate(a.keys) if key in in_b]):
            return
        ours, theirs, keys = map(list, zip(*shared, strict=True))
        with np.errstate(all="ignore"):
            x = np.array([m.figure(a.column)[ours] for m in _MEASURES.values()])
            y = np.array([m.figure(b.column)[theirs] for m in _MEASURES.values()])
        distances = np.array(list(map(_distances, _MEASURES.values(), x, y)))
        worst = distances.argmax(0), np.arange(len(keys))
        places = [self.places.setdefault(key, len(self.places)) for key in keys]
        self.steps.append(a.number)
        self._points.append(
            (places, np.array([distances[worst], worst[0], x[worst], y[worst]], np.float32))
        )

    def _row(self, key: SeriesKey, line: NDArray[np.float32]) -> Row:
        known = np.flatnonzero(~np.isnan(line[0]))
        row: Row = dict(zip(KEY_FIELDS, key, strict=True))
        row |= _parting(line[0, known].astype(np.float64), [self.steps[n] for n in known])
        _, measure, a, b = line[:, int(known[row.pop("peak")])].tolist()
        figures = {
            "metric": list(_MEASURES)[int(measure)],
            "a": as_value("", a),
            "b": as_value("", b),
        }
        return row | (figures if row["status"] == "changed" else dict.fromkeys(figures))


def compared_scalars(a: Sequence[Row], b: Sequence[Row]) -> list[Row]:
    """A row for each recorded number that both logs have in some step."""
    rows, in_b = [], {row["name"]: dict(zip(row["steps"], row["values"], strict=True)) for row in b}
    for ours in a:
        theirs = in_b.get(ours["name"], {})
        pairs = {
            n: (x, theirs[n])
            for n, x in zip(ours["steps"], ours["values"], strict=True)
            if n in theirs
        }
        if pairs:
            x, y = np.array(list(pairs.values()), np.float64).T
            # A tenth of the number's usual size counts as a distance of 1.
            unit = float(np.median(abs(np.nan_to_num(x)))) / 10 or 1.0
            distances = np.where(np.isnan(x) != np.isnan(y), _FAR, np.nan_to_num(abs(x - y) / unit))
            row = {"name": ours["name"]} | _parting(distances, list(pairs))
            row["a"], row["b"] = list(pairs.values())[row.pop("peak")]
            rows.append(row)
    return rows


def _distances(measure: _Measure, x: Floats, y: Floats) -> Floats:
    with np.errstate(all="ignore"):
        gaps = abs(np.log2(x / y) if measure.is_magnitude else x - y) / measure.unit
    bounded: Floats = np.minimum(np.nan_to_num(gaps, nan=0.0, posinf=_FAR), _FAR)
    return bounded


def _parting(distances: Floats, steps: Sequence[int]) -> Row:
    """A single step may be chance, so it counts half unless the next one is as far apart."""
    held = np.maximum(distances / 2, np.minimum(distances, np.append(distances[1:], np.inf)))
    peak = int(held.argmax())
    if distances.max() <= _ROUNDING:
        return {"status": "same", "step": None, "distance": 0.0, "peak": peak}
    step = steps[onset(distances, peak)]
    return {"status": "changed", "step": step, "distance": float(held[peak]), "peak": peak}
