"""The options of `fpq quantize`. Its logic is in `workflows/quantize`."""

from fpqcli.commands.options import Flag
from fpqcli.commands.running import Display, command, run_and_show
from fpqcli.render.terminal.quantize import show_quantized
from fpqcli.workflows.quantize import QuantizeRequest, run_quantize


@command(
    QuantizeRequest,
    formats=Flag("--format", "FORMAT", "nvfp4, mxfp8, mxfp4, fp8, fp8:row or fp8:128x128."),
    requantize=Flag("--requantize", None, "Start from a quantized checkpoint's decoded values."),
)
def quantize(request: QuantizeRequest, display: Display) -> None:
    """Write a compressed-tensors checkpoint. With no --dump or --calibrate it is weight-only."""
    run_and_show(run_quantize, request, show_quantized, display)
