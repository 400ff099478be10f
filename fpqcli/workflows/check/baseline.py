"""The rows of the baseline of `fpq check`, whose format docs/gate.md gives."""

import math
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, convert, to_builtins

from fpqcli.checkpoints.opening import natural_order
from fpqcli.errors import FileError
from fpqcli.judging.baseline_file import HOW_TO_REWRITE, read_rows, replacing_rows
from fpqcli.measuring.figures import CaseResult
from fpqcli.results.rows import RowKey, key_of
from fpqcli.workflows.check.row_failures import figure

BASELINE_METRICS = ("sqnr_db", "block_sqnr_db")
#: Far above the differences between back ends, so that machines rarely disagree.
DECIMALS = 3

#: null means +inf dB. "-inf" means that only the original is zero.
_Decibels = Annotated[float, Meta(gt=-1e6, lt=1e6)] | Literal["-inf"] | None


class BaselineRow(Struct, frozen=True):
    """What a baseline remembers of one tensor in one format and orientation."""

    name: str
    format: str
    orientation: Literal["rowwise", "columnwise"]
    origin: Literal["simulated", "stored", "requantized"]
    shape: tuple[Annotated[int, Meta(ge=0)], ...]
    sqnr_db: _Decibels
    block_sqnr_db: _Decibels

    @property
    def decibels(self) -> list[float]:
        """The figure for each of BASELINE_METRICS, which may be infinite."""
        return [float("inf" if db is None else db) for db in (self.sqnr_db, self.block_sqnr_db)]


Baseline = dict[RowKey, BaselineRow]


def baseline_of(results: Iterable[CaseResult]) -> Baseline:
    """The baseline that these results would write."""
    baseline = {}
    for result in results:
        fields = dict(result.row)
        for metric in BASELINE_METRICS:
            db = figure(result, metric)
            # Adding zero turns -0.0 into 0.0.
            db = math.inf if db is None else round(db, DECIMALS) + 0.0
            fields[metric] = {math.inf: None, -math.inf: "-inf"}.get(db, db)
        baseline[key_of(fields)] = convert(fields, BaselineRow)
    return baseline


def update_baseline(path: Path, gone: Collection[RowKey], new: Baseline) -> None:
    """Removes and sets rows of the file as it is now, since another run may have updated it."""
    with replacing_rows(path, "check") as rows:
        kept = {key: row for key, row in load_baseline(path, True).items() if key not in gone}
        merged = sorted((kept | new).items(), key=lambda item: (natural_order(item[0][0]), item[0]))
        rows += (to_builtins(row) | {"shape": list(row.shape)} for _, row in merged)


def load_baseline(path: Path, updating: bool) -> Baseline:
    """Reads a baseline. Only one that is about to be updated may be absent or empty."""
    baseline: Baseline = {}
    for row in read_rows(path, "check", BaselineRow, updating):
        if baseline.setdefault((row.name, row.format, row.orientation), row) != row:
            raise FileError(path, f"it has two different rows for {row.name}. {HOW_TO_REWRITE}")
    return baseline
