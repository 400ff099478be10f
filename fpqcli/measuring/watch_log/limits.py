"""Holds the rows of a training run to limits, as they are logged and as they are read."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fpq_kernels.internal import Floats
from fpqcli.errors import FpqError
from fpqcli.measuring.watch_log.pooling import NUMERIC_KEYS, Column
from fpqcli.measuring.watch_log.reader import SeriesKey
from fpqcli.results.rows import tensor_name
from fpqcli.settings.rules import LimitKey, Selection

NONFINITE = LimitKey("max", "nonfinite")


class Breach(NamedTuple):
    """One row's metric on the wrong side of a limit."""

    series: SeriesKey
    limit: LimitKey
    step: int
    value: float
    bound: float

    @property
    def name(self) -> str:
        """The layer's name, followed by the role."""
        return names_of(self.series)[1]

    @property
    def message(self) -> str:
        """Says what broke, without the full stop."""
        _, _, fmt, orientation = self.series
        where = "below the minimum" if self.limit.side == "min" else "above the maximum"
        figure = f"{self.limit.metric} is {self.value:.6g}, {where} of {self.bound:.15g}"
        return f"at step {self.step:,}, {fmt} {orientation} {figure}"


def names_of(series: SeriesKey) -> tuple[str, str]:
    """The names by which a pattern can match a series: its layer's, and that with its role."""
    return series[0], tensor_name({"name": series[0], "role": series[1]})


class Limits:
    """The limits of every series. NaN and Inf break one unless a limit allows them."""

    def __init__(self, selection: Selection) -> None:
        for key in (key for rule in selection.rules for key in rule.limits):
            if key.metric not in NUMERIC_KEYS:
                raise FpqError(
                    f"a training run's rows have no {key.metric}, so it cannot be limited."
                )

        @cache
        def of(series: SeriesKey) -> dict[LimitKey, float]:
            own = selection.settings_of_any(*names_of(series)).limits_for(series[2])
            return {NONFINITE: 0.0} | {key._replace(format=""): own[key] for key in own}

        self.of = of
        self._keys: Sequence[SeriesKey] = ()
        self._bounds: dict[LimitKey, Floats] = {}

    def breaches(self, step: int, keys: Sequence[SeriesKey], column: Column) -> Iterator[Breach]:
        """Yields what one step breaks. A figure that does not exist breaks nothing."""
        if keys != self._keys:
            own = list(map(self.of, keys))
            limits = dict.fromkeys(limit for bounds in own for limit in bounds)
            self._bounds = {k: np.array([b.get(k) for b in own], np.float64) for k in limits}
            self._keys = keys
        for limit, bounds in self._bounds.items():
            values = column(limit.metric)
            is_broken = values < bounds if limit.side == "min" else values > bounds
            for n in np.flatnonzero(is_broken).tolist():
                yield Breach(keys[n], limit, step, float(values[n]), float(bounds[n]))
