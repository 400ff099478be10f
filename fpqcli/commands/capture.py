"""The options of `fpq capture`. Its logic is in `workflows/capture`."""

from functools import partial

from fpqcli.commands.options import Flag
from fpqcli.commands.running import Display, command, standard_output
from fpqcli.render.progress import ProgressBar
from fpqcli.render.terminal.capture import show_captured
from fpqcli.workflows.capture import CaptureRequest, run_capture


@command(
    CaptureRequest,
    "quiet",
    model=Flag("", "MODEL", "A causal language model: its folder, or its name on the hub."),
    texts=Flag("--text", "FILE", "Text like what the model will see. Repeatable."),
    no_gradients=Flag("--no-gradients", None, "Record only inputs, a block at a time."),
    max_tokens=Flag("--max-tokens", "N", "Tokens kept of each one. Default: 64.", min=1),
)
def capture(request: CaptureRequest, display: Display) -> None:
    """Record a language model's layer inputs and gradients."""
    captured = run_capture(request, partial(ProgressBar, display.log))
    if not display.quiet:
        with standard_output() as screen:
            show_captured(screen, request, captured)
