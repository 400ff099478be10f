"""What a gate concludes: what failed, what it could not look at, and the exit status."""

from collections.abc import Sequence
from dataclasses import dataclass

from fpqcli.findings import Finding

GATE_FAILED, COULD_NOT_RUN = 1, 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """An error finding, with its figures. A field that does not apply is None."""

    code: str
    name: str | None
    format: str | None = None
    orientation: str | None = None
    metric: str | None = None
    #: What the value had to keep to, or else what it was.
    limit: float | None = None
    baseline: float | None = None
    value: float | None = None
    message: str
    #: For a shell. It shows where in the tensor the fault is.
    command: str | None = None

    @property
    def finding(self) -> Finding:
        """The failure as an entry of a report's findings."""
        return Finding(self.code, "error", self.name, self.message)

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.name else self.message


@dataclass(frozen=True)
class Verdict:
    """The outcome of `check`, `lint`, `diff`, or `eval` with a limit or a baseline."""

    failures: Sequence[Failure]
    #: What the verdict does not cover. Each is a phrase that can follow "Not checked:".
    not_checked: Sequence[str] = ()

    @property
    def passed(self) -> bool:
        """Whether nothing failed."""
        return not self.failures

    @property
    def exit_status(self) -> int:
        """The status that the command exits with."""
        return 0 if self.passed else GATE_FAILED


def is_within(side: str, value: float, bound: float) -> bool:
    """Whether a value keeps to a "min" or a "max"."""
    return value >= bound if side == "min" else value <= bound


def past_limit_text(side: str, value: float, bound: float) -> str:
    """Says how a value breaks a limit, with enough digits to show that it does."""
    texts = (f"{value:.{digits}g}" for digits in range(5, 18))
    shown = next(text for text in texts if not is_within(side, float(text), bound))
    where = "below the minimum" if side == "min" else "above the maximum"
    return f"is {shown}, {where} of {bound:.15g}"
