"""The options of `fpq plan`. Its logic is in `workflows/plan`."""

from fpqcli.commands.options import Flag
from fpqcli.commands.running import Display, command, run_and_show
from fpqcli.render.terminal.plan import show_plan
from fpqcli.workflows.plan.workflow import PlanRequest, run_plan


@command(
    PlanRequest,
    bits=Flag("--bits", "BITS", "The most bits for a weight, as a mean over the layers."),
    size=Flag("--size", "SIZE", "Or the most for the whole checkpoint, such as 40GB."),
    kl=Flag("--kl", "KL", "Or the most KL divergence, for the smallest plan. Needs --calibrate."),
    formats=Flag("--format", "FORMAT", "The candidates; bfloat16 is one. Default: nvfp4,mxfp8."),
    output=Flag("--output", "FILE", "The plan as .toml, or a report as .json, .csv or .html."),
)
def plan(request: PlanRequest, display: Display) -> None:
    """Choose each layer's format, within a budget of size or of KL divergence."""
    run_and_show(run_plan, request, show_plan, display)
