"""The options of `fpq init`. Its logic is in `workflows/init`."""

from fpqcli.commands.running import Display, command, run_and_show
from fpqcli.render.terminal.init import show_init
from fpqcli.workflows.init import InitRequest, run_init


@command(InitRequest)
def init(request: InitRequest, display: Display) -> None:
    """Write fpq.toml and a baseline, so that `fpq check` is a gate."""
    run_and_show(run_init, request, show_init, display)
