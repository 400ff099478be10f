"""Things that a user should know about a run, short of an error that stops it."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True, slots=True)
class Finding:
    """An error, warning or note about a run or about one of its tensors."""

    #: Stable: scripts match on it. docs/results.md lists them.
    code: str
    #: An error fails `fpq check`.
    severity: Severity
    #: The tensor, if it is about one.
    name: str | None
    message: str
