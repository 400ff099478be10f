"""The options of `fpq inspect`. Its logic is in `workflows/inspect`."""

from fpqcli.commands.running import Display, command, run_and_show
from fpqcli.render.terminal.size import show_inspect
from fpqcli.workflows.inspect import run_inspect
from fpqcli.workflows.request import Request


@command(Request)
def inspect(request: Request, display: Display) -> None:
    """List a checkpoint's tensors, formats and bytes. Reads headers only."""
    run_and_show(run_inspect, request, show_inspect, display)
