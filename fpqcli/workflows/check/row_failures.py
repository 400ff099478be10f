"""Builds the failure of one row, with the command that shows where in the tensor it lies."""

import glob
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from fpqcli.measuring.figures import CaseResult
from fpqcli.results.verdict import Failure

_WORST_BLOCKS = "worst:5"


@dataclass(frozen=True)
class Rerun:
    """How the checkpoint was opened and measured, as words for a shell."""

    path: str
    #: Flags that `stats` and `lint` both take.
    opening: Sequence[str] = ()
    measuring: Sequence[str] = ()
    #: Whether anything sets an orientation, so that the default cannot be relied on.
    oriented: bool = False

    def worst_blocks(self, result: CaseResult) -> str:
        """The `fpq stats` command that shows the worst blocks of this row."""
        case, row = result.case, result.row
        words = [*self._start("stats", row["name"]), *self.measuring]
        if case.origin != "stored":
            words += ["--format", row["format"]]
        if case.origin == "requantized":
            words += ["--requantize"]
        if case.amax is not None:
            words += ["--amax", repr(case.amax)]
        if case.columnwise or self.oriented:
            words += ["--orientation", row["orientation"]]
        if case.has_blocks and case.has_error:
            words += ["--block", _WORST_BLOCKS]
        return shlex.join(words)

    def nonfinite_values(self, name: str) -> str:
        """The `fpq lint` command that locates this tensor's NaN and Inf."""
        return shlex.join(self._start("lint", name))

    def _start(self, command: str, name: str) -> list[str]:
        path = f"./{self.path}" if self.path.startswith("-") else self.path
        return ["fpq", command, path, "--tensor", glob.escape(name), *self.opening]


def row_failure(
    result: CaseResult,
    rerun: Rerun,
    code: str,
    metric: str,
    value: float,
    how: str,
    *,
    limit: float | None = None,
    baseline: float | None = None,
) -> Failure:
    """The failure of one metric. `how` ends the message "nvfp4 sqnr_db ..."."""
    return Failure(
        code=code,
        name=result.row["name"],
        format=result.row["format"],
        orientation=result.row["orientation"],
        metric=metric,
        limit=limit,
        baseline=baseline,
        value=value,
        message=f"{result.case.label} {metric} {how}.",
        command=rerun.worst_blocks(result),
    )


def figure(result: CaseResult, metric: str) -> float | None:
    """A row's value of a metric, or None if it has none to break a limit, as when lossless."""
    row = result.row
    if metric == "sqnr_db" and row[metric] is None and row["mse"]:
        return -math.inf  # the original is all zeros, and this is not
    value: float | None = row[metric]
    return value
