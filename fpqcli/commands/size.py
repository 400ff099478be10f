"""The options of `fpq size`. Its logic is in `workflows/size`."""

from fpqcli.commands.options import Flag
from fpqcli.commands.running import Display, command, run_and_show
from fpqcli.render.terminal.size import show_size
from fpqcli.workflows.size.workflow import SizeRequest, run_size


@command(
    SizeRequest,
    shapes=Flag("--shape", "SHAPE", "Such as 4096x14336, in place of a PATH. Repeatable."),
    tp=Flag("--tp", "N", "Cut into N tensor-parallel shards, each padded by itself.", min=1),
    tp_axis=Flag("--tp-axis", "AXIS", "rows or cols. Default: by layer name; cols for --shape."),
    collective=Flag(
        "--collective", "KIND", "all-gather, reduce-scatter or all-reduce: give bytes on the wire."
    ),
    world_size=Flag("--world-size", "N", "Ranks in the collective.", min=1),
    time=Flag("--time", "TIME", "What the collective took, such as 1.5ms: give bandwidth."),
)
def size(request: SizeRequest, display: Display) -> None:
    """Give padding-aware sizes of a checkpoint or a shape.

    --format also takes plain dtypes, such as bfloat16, int4 and float4_e2m1fn.
    """
    run_and_show(run_size, request, show_size, display)
