"""The options of `fpq check`. Its logic is in `workflows/check`."""

from fpqcli.commands.options import Flag
from fpqcli.commands.running import Display, command, run_and_show
from fpqcli.render.terminal.check import show_check
from fpqcli.workflows.check.workflow import CheckRequest, run_check


@command(
    CheckRequest,
    min=Flag("--min", "KEY=VALUE", "Fail a row below this. Repeatable."),
    max=Flag("--max", "KEY=VALUE", "Fail a row above this. Repeatable."),
    baseline=Flag("--baseline", "FILE", "Fail a row that is gone, or worse than it was."),
    tolerance_db=Flag("--tolerance-db", "DB", "How far a row may fall. Default: 0.05."),
    update_baseline=Flag("--update-baseline", None, "Write the baseline from this run."),
)
def check(request: CheckRequest, display: Display) -> None:
    """Gate CI on limits, a baseline, and NaN and Inf."""
    run_and_show(run_check, request, show_check, display)
