"""`fpq size`."""

from typing import Annotated

from fpqcli.commands import options as o
from fpqcli.commands.running import guarded, set_up
from fpqcli.errors import FpqError
from fpqcli.render.files.writers import Outputs
from fpqcli.render.terminal.size import show_size
from fpqcli.results.metrics import SIZES
from fpqcli.settings.parsing import one_of, sort_key
from fpqcli.workflows.size.parallelism import COLLECTIVES, Parallel, parse_seconds
from fpqcli.workflows.size.workflow import shapes_as_checkpoint, size_report

_AXES = ("rows", "cols")

Shapes = Annotated[
    list[str] | None,
    o.option(
        "--shape", metavar="SHAPE", help="Such as 4096x14336, in place of a PATH. Repeatable."
    ),
]
Degree = Annotated[
    int,
    o.option(
        "--tp", metavar="N", min=1, help="Cut into N tensor-parallel shards, each padded by itself."
    ),
]
Axis = Annotated[
    str | None,
    o.option(
        "--tp-axis",
        metavar="AXIS",
        help="rows or cols. Default: by the layer's name; cols for --shape.",
    ),
]
Collective = Annotated[
    str | None,
    o.option(
        "--collective",
        metavar="KIND",
        help="all-gather, reduce-scatter or all-reduce: give bytes on the wire.",
    ),
]
WorldSize = Annotated[
    int | None, o.option("--world-size", metavar="N", min=1, help="Ranks in the collective.")
]
Time = Annotated[
    str | None,
    o.option(
        "--time", metavar="TIME", help="What the collective took, such as 1.5ms: give bandwidth."
    ),
]


@guarded
def size(
    path: o.Location = None,
    shapes: Shapes = None,
    formats: o.Formats = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rules: o.Rules = None,
    orientation: o.Orientation = None,
    degree: Degree = 1,
    axis: Axis = None,
    collective: Collective = None,
    world_size: WorldSize = None,
    time: Time = None,
    sort: o.Sort = None,
    everything: o.Everything = False,
    as_json: o.Json = False,
    output: o.Output = None,
    config: o.ConfigFile = None,
    debug: o.Debug = False,
) -> None:
    """Give padding-aware sizes of a checkpoint or a shape.

    --format also takes plain dtypes, such as bfloat16, int4 and float4_e2m1fn.
    """
    if shapes and path is not None:
        raise FpqError("pass a PATH or --shape, not both.")
    if (collective is None) != (world_size is None) or (time is not None and collective is None):
        raise FpqError("--collective and --world-size go together, and --time needs both.")
    parallel = Parallel(
        degree,
        None if axis is None else _AXES.index(one_of(axis, _AXES, "--tp-axis")),
        None if collective is None else one_of(collective, COLLECTIVES, "--collective"),
        world_size or 1,
        None if time is None else parse_seconds(time),
    )
    key = sort_key(sort, [metric.name for metric in SIZES])
    setup = set_up(config, include, exclude, Outputs(output or ()), formats, rules, orientation)
    checkpoint = shapes_as_checkpoint(shapes) if shapes else setup.open(path)
    report = size_report(checkpoint, setup.selection, parallel, key)
    setup.finish(
        report, as_json, everything, lambda s, n: show_size(s, report, bool(shapes), everything, n)
    )
