"""`fpq selftest` on the terminal."""

from collections.abc import Mapping

from fpqcli.render.screen import Screen
from fpqcli.workflows.selftest import FormatCheck

_MAX_PROBLEMS = 5


def show_environment(screen: Screen, facts: Mapping[str, str]) -> None:
    """Shows the versions and the hardware, for a bug report."""
    for key, value in facts.items():
        screen.line(f"{key:<12} {value}")
    screen.line()


def show_outcome(screen: Screen, outcome: FormatCheck) -> None:
    """Shows one format's result on one back end, as soon as it is known."""
    verdict = ("FAILED", "bold red") if outcome.problems else ("ok", "green")
    screen.spans([(f"{outcome.backend} on {outcome.device}  {outcome.format:<18} ", ""), verdict])
    for problem in outcome.problems[:_MAX_PROBLEMS]:
        screen.line(f"  {problem}")
    if len(outcome.problems) > _MAX_PROBLEMS:
        screen.line(f"  ... and {len(outcome.problems) - _MAX_PROBLEMS} more: --json lists them")
    screen.stream.flush()
