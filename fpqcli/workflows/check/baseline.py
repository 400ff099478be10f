"""The rows of the baseline of `fpq check`, whose format docs/gate.md gives."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fpqcli.checkpoints.containers.archive import is_count
from fpqcli.checkpoints.opening import natural_order
from fpqcli.errors import FileError
from fpqcli.judging.baseline_file import HOW_TO_REWRITE, read_rows, replacing_rows
from fpqcli.measuring.figures import CaseResult
from fpqcli.results.rows import Row, RowKey, key_of
from fpqcli.workflows.check.row_failures import figure

BASELINE_METRICS = ("sqnr_db", "block_sqnr_db")
#: Far above the differences between back ends, so that machines rarely disagree.
DECIMALS = 3

#: Lossless, and an original of zeros with a copy that is not.
_SPECIAL = {None: math.inf, "-inf": -math.inf}
_FIELDS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("name", "format"), lambda value: isinstance(value, str)),
    "orientation": lambda value: value in ("rowwise", "columnwise"),
    "origin": lambda value: value in ("simulated", "stored", "requantized"),
    "shape": lambda value: isinstance(value, list) and all(map(is_count, value)),
    **dict.fromkeys(
        BASELINE_METRICS, lambda v: v in (*_SPECIAL,) or (type(v) in (int, float) and abs(v) < 1e6)
    ),
}


@dataclass(frozen=True, slots=True)
class BaselineRow:
    """What a baseline remembers of one tensor in one format and orientation."""

    origin: str
    shape: tuple[int, ...]
    #: For each of BASELINE_METRICS. Lossless is Inf.
    decibels: tuple[float, ...]


Baseline = dict[RowKey, BaselineRow]


def baseline_of(results: Iterable[CaseResult]) -> Baseline:
    """The baseline that these results would write."""
    baseline = {}
    for result in results:
        values = (figure(result, metric) for metric in BASELINE_METRICS)
        # Adding zero turns -0.0 into 0.0.
        decibels = tuple(math.inf if v is None else round(v, DECIMALS) + 0.0 for v in values)
        row = result.row
        baseline[key_of(row)] = BaselineRow(row["origin"], tuple(row["shape"]), decibels)
    return baseline


def update_baseline(path: Path, gone: Collection[RowKey], new: Baseline) -> None:
    """Removes and sets rows of the file as it is now, since another run may have updated it."""
    with replacing_rows(path, "check") as rows:
        kept = {key: row for key, row in load_baseline(path, True).items() if key not in gone}
        rows += _as_rows(kept | new)


def _as_rows(baseline: Baseline) -> Iterator[Row]:
    special = {value: spelling for spelling, value in _SPECIAL.items()}
    for key in sorted(baseline, key=lambda key: (natural_order(key[0]), key)):
        entry = baseline[key]
        yield {
            **dict(zip(("name", "format", "orientation"), key, strict=True)),
            "origin": entry.origin,
            "shape": list(entry.shape),
            **{m: special.get(v, v) for m, v in zip(BASELINE_METRICS, entry.decibels, strict=True)},
        }


def load_baseline(path: Path, updating: bool) -> Baseline:
    """Reads a baseline. Only one that is about to be updated may be absent or empty."""
    baseline: Baseline = {}
    for row in read_rows(path, "check", _FIELDS, updating):
        decibels = tuple(_SPECIAL.get(row[key]) or float(row[key]) for key in BASELINE_METRICS)
        entry = BaselineRow(row["origin"], tuple(row["shape"]), decibels)
        if baseline.setdefault(key_of(row), entry) != entry:
            raise FileError(path, f"it has two different rows for {row['name']}. {HOW_TO_REWRITE}")
    return baseline
