"""Decides whether quantization is doing a training run lasting harm, or soon will.

A scale absorbs any growth of a whole tensor, so growth is no harm. Harm is what no scale can undo:
values that one loud token or channel wipes out, underflow, NaN, and weights that run away. It must
last for several watched steps. Each step is judged by the steps before it alone, so reading more of
a log never takes an alarm back. benchmarks/alarms.py tries the levels on healthy and harmed runs.
"""

import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Floats
from fpqcli.checkpoints.numbering import expert_number
from fpqcli.engines import roles
from fpqcli.measuring.watch_log.files import TENSOR_ROLES
from fpqcli.results.rows import Row

#: Maps a signal's key to its value in each series.
Values = Mapping[str, Floats]
Mask = NDArray[np.bool_]

#: Harm lasts if it is in this many watched steps in a row, or in two this many steps apart.
_LASTING_POINTS, _LASTING_STEPS = 3, 10
#: The share of a level that is enough while a harm goes on.
_EASE = 0.7
#: An expert may get few tokens, which makes its figures noisy.
_EXPERT_POINTS = 4
#: A run diverges if this share of its weights run away. Within the first steps they are compared
#: with their first size, and must grow this much more.
_RUNAWAY_SHARE, _FIRST_STEPS, _FIRST_GROWTH = 1 / 3, 500, 10.0
#: These layers feed a softmax, whose gradient is nearly all tiny values that do not matter.
_SOFTMAX = re.compile(r"(^|[._])(head|logits?|unembed\w*|classifier|score)($|\.)")
_PRODUCTS = ("fprop", "dgrad")


class Harm(NamedTuple):
    """One kind of harm, and the levels from which it is an alarm."""

    #: The key of the signal that shows it.
    metric: str
    roles: tuple[str, ...]
    #: A figure that rises with the harm.
    level: Callable[[Values], Floats]
    #: This level is harm whenever it is reached.
    severe: float
    #: This lower one is harm if it is also `growth` times the most of the first half of the run so
    #: far. Some sound models sit at it from their first step.
    rising: float = np.inf
    growth: float = 1.0
    spares_softmax: bool = False


def _of_held(values: Values, key: str) -> Floats:
    """A percentage of all blocks, as one of those that held data. Padding tokens hold none."""
    return 100 * values[key] / (100 - _empty_pct(values))


def _empty_pct(values: Values) -> Floats:
    return values["zero_pct"] - values["flushed_pct"]


def _noise_share(values: Values) -> Floats:
    return np.power(10.0, -values["sqnr_db"] / 10)


#: Of one tensor's alarms, the first here leads, since it tends to cause the later ones.
HARMS = (
    Harm("nonfinite", TENSOR_ROLES, lambda v: v["nonfinite"], 1),
    Harm("channel_ratio", TENSOR_ROLES, lambda v: v["channel_ratio"], 1000, 50, 8, True),
    Harm("underflow_pct", TENSOR_ROLES, lambda v: _of_held(v, "underflow_pct"), 85, 70, 2.5, True),
    Harm("flushed_pct", TENSOR_ROLES, lambda v: _of_held(v, "flushed_pct"), 75, 40, 10, True),
    Harm("token_ratio", ("input",), lambda v: v["token_ratio"], np.inf, 3000, 100),
    Harm("zero_pct", ("output_grad",), _empty_pct, np.inf, 90, 2),
    Harm("overflow_pct", TENSOR_ROLES, lambda v: v["overflow_pct"], 10),
    Harm("lost_tokens_pct", _PRODUCTS, lambda v: v["lost_tokens_pct"], 75),
    Harm("sqnr_db", TENSOR_ROLES, _noise_share, 0.15),
    Harm("sqnr_db", _PRODUCTS, _noise_share, 0.5),
    Harm("rms", ("weight",), lambda v: v["rms"], np.inf, 0, 3),
)
_NONFINITE, _RUNAWAY = 0, len(HARMS) - 1
_SEVERE, _RISING, _GROWTH = (np.array([[h[n]] for h in HARMS], np.float64) for n in (3, 4, 5))


class Alarm(NamedTuple):
    """A harm that has lasted in one series."""

    harm: Harm
    place: int
    #: The first step in which the harm was at its level.
    step: int


class Alarms:
    """Takes a run's steps in order. Its arrays have a row for each harm, and a column a series."""

    def __init__(self) -> None:
        self.series: list[Row] = []
        self._count, self._first_step = 0, 0
        empty = np.zeros((len(HARMS), 0))
        self._applies, self._is_expert = empty.astype(bool), np.zeros(0, bool)
        #: How many watched steps in a row have had the harm, the first of them, and the step from
        #: which it first lasted.
        self._streak, self._since, self._raised = empty, empty, empty
        #: The first and the highest level so far, and the highest as of some earlier steps.
        self._first, self._highest = empty, empty
        self._earlier: deque[tuple[int, Floats]] = deque()

    def add(self, step: int, places: Sequence[int], values: Values, new: Sequence[Row]) -> None:
        """`places` are the numbers of the series that `values` has. `new` names any new series."""
        self._widen(new)
        places = list(places)
        self._first_step = self._first_step if self._count else step
        with np.errstate(all="ignore"):
            levels = np.array([harm.level(values) for harm in HARMS])
            first = self._first[:, places] = np.where(
                np.isnan(known := self._first[:, places]), levels, known
            )
            # Once a harm has begun, less keeps it going, so that noise does not end it.
            eased = levels / np.where(self._streak[:, places] > 0, _EASE, 1)
            is_risen = (eased >= _RISING) & (eased >= _GROWTH * self._first_half()[:, places])
            if step - self._first_step <= _FIRST_STEPS:
                is_risen[_RUNAWAY] |= levels[_RUNAWAY] >= _FIRST_GROWTH * first[_RUNAWAY]
            is_risen[_RUNAWAY] &= first[_RUNAWAY] > 0  # A LoRA adapter rightly grows from zero.
            is_expert = self._is_expert[places]
            is_risen[:_RUNAWAY] &= ~is_expert
            is_harmed = (is_risen | (levels >= _SEVERE)) & self._applies[:, places]
        # NaN is measured as zero, so the other figures of a tensor that has any say nothing.
        is_harmed[_NONFINITE + 1 :] &= ~is_harmed[_NONFINITE]
        weights = self._applies[_RUNAWAY, places].sum()
        is_harmed[_RUNAWAY] &= is_harmed[_RUNAWAY].sum() >= max(3, _RUNAWAY_SHARE * weights)

        streak = self._streak[:, places] = (self._streak[:, places] + 1) * is_harmed
        since = self._since[:, places] = np.where(streak == 1, step, self._since[:, places])
        lasts = (streak >= _LASTING_POINTS) | (is_harmed & (step - since >= _LASTING_STEPS))
        lasts &= ~is_expert | (streak >= _EXPERT_POINTS)
        lasts[_NONFINITE] = is_harmed[_NONFINITE]
        raised = self._raised[:, places]
        self._raised[:, places] = np.where(lasts & np.isnan(raised), since, raised)
        self._remember(places, levels)

    @property
    def raised(self) -> list[Alarm]:
        """Every alarm so far."""
        found = np.argwhere(~np.isnan(self._raised)).tolist()
        return [Alarm(HARMS[n], place, int(self._raised[n, place])) for n, place in found]

    @property
    def pending(self) -> list[Row]:
        """The series whose latest steps have a harm that has not lasted yet, and no alarm."""
        is_pending = (self._streak > 0).any(0) & np.isnan(self._raised).all(0) & ~self._is_expert
        return [self.series[place] for place in np.flatnonzero(is_pending).tolist()]

    def _first_half(self) -> Floats:
        """The highest level in about the first half of the steps so far, but never in one alone."""
        while len(self._earlier) > 1 and self._earlier[1][0] <= self._count // 2:
            self._earlier.popleft()
        highest = self._earlier[0][1] if self._earlier else self._highest[:, :0]
        return _widened(highest, len(self.series), np.nan)

    def _remember(self, places: Sequence[int], levels: Floats) -> None:
        self._highest[:, places] = np.fmax(self._highest[:, places], levels)
        if self._count >= max(1, 1.2 * self._earlier[-1][0] if self._earlier else 0):
            self._earlier.append((self._count, self._highest.copy()))
        self._count += 1

    def _widen(self, new: Sequence[Row]) -> None:
        if not new:
            return
        # The layer that runs last gives the logits, whatever it is called.
        last = new[-1]["name"] if not self.series and len({s["name"] for s in new}) > 1 else None
        applies = np.array([_applies(series, series["name"] == last) for series in new]).T
        experts = [expert_number(s["name"]) is not None or ".experts." in s["name"] for s in new]
        self.series += new
        self._applies = np.concatenate([self._applies, applies], 1)
        self._is_expert = np.append(self._is_expert, experts)
        self._streak = _widened(self._streak, len(self.series), 0)
        self._since, self._raised, self._first, self._highest = (
            _widened(known, len(self.series), np.nan)
            for known in (self._since, self._raised, self._first, self._highest)
        )


def _applies(series: Row, is_last: bool) -> list[bool]:
    """A dump's series has no role, but its name ends in one."""
    name, role = series["name"], series.get("role")
    if role is None:
        name, _, ending = name.rpartition(".")
        role, is_last = ending if ending in TENSOR_ROLES else "input", False
    feeds_softmax = is_last or roles.is_head(name) or roles.is_router(name) or _SOFTMAX.search(name)
    is_spared = bool(feeds_softmax) and role == "output_grad"
    return [role in harm.roles and not (is_spared and harm.spares_softmax) for harm in HARMS]


def _widened(array: Floats, width: int, filler: float) -> Floats:
    return np.pad(array, ((0, 0), (0, width - array.shape[1])), constant_values=filler)
