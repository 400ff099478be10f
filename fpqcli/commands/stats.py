"""The options of `fpq stats`. Its logic is in `workflows/stats`."""

from fpqcli.commands.options import Flag
from fpqcli.commands.running import Display, command, run_and_show
from fpqcli.render.terminal.stats import show_stats
from fpqcli.workflows.stats import StatsRequest, run_stats


@command(
    StatsRequest,
    block=Flag(
        "--block",
        "WHICH",
        "Show blocks: 0 (an index), 3,7 (grid row and column), 0:4, worst:10 or all.",
    ),
    dump_blocks=Flag(
        "--dump-blocks",
        "FILE",
        "Write the blocks (default: block 0) to .json, .csv or .safetensors.",
    ),
)
def stats(request: StatsRequest, display: Display) -> None:
    """Show scale statistics, error metrics and single blocks."""
    run_and_show(run_stats, request, show_stats, display)
