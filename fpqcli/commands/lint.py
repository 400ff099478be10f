"""The options of `fpq lint`. Its logic is in `workflows/lint`."""

from fpqcli.commands.options import Flag
from fpqcli.commands.running import Display, command, run_and_show
from fpqcli.render.terminal.lint import show_lint
from fpqcli.workflows.lint.workflow import LintRequest, run_lint


@command(
    LintRequest,
    tp=Flag("--tp", "N", "Check N tensor-parallel shards too.", min=1),
    ignore=Flag("--ignore", "CODE", "Findings to drop. Repeated or comma-separated."),
)
def lint(request: LintRequest, display: Display) -> None:
    """Name the faults in a quantized checkpoint: exit 1 on an error."""
    run_and_show(run_lint, request, show_lint, display)
