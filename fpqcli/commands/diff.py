"""The options of `fpq diff`. Its logic is in `workflows/diff`."""

from fpqcli.commands.options import Flag
from fpqcli.commands.running import Display, command, run_and_show
from fpqcli.render.terminal.diff import show_diff
from fpqcli.workflows.diff.workflow import DiffRequest, run_diff


@command(
    DiffRequest,
    a=Flag("", "A", "A checkpoint or a dump, in any layout."),
    b=Flag("", "B", "Another. Either may be the original of the other."),
    formats=Flag("--format", "FORMAT", "The recipe whose bytes the quantized side must have."),
)
def diff(request: DiffRequest, display: Display) -> None:
    """Compare two checkpoints or dumps: exit 1 if they differ."""
    run_and_show(run_diff, request, show_diff, display)
