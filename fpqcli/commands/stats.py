"""`fpq stats`."""

import sys
from pathlib import Path
from typing import Annotated

from fpqcli.commands import options as o
from fpqcli.commands.measured import DumpChoice, measured_report
from fpqcli.commands.running import compute, guarded, set_up
from fpqcli.measuring.blocks.choice import parse_blocks
from fpqcli.measuring.report import Wanted
from fpqcli.render.files.writers import TABLES_AND_PAGE, Outputs
from fpqcli.render.terminal.stats import show_stats
from fpqcli.settings.parsing import chosen_metrics, sort_key

Block = Annotated[
    str | None,
    o.option(
        "--block",
        metavar="WHICH",
        help="Show blocks: 0 (an index), 3,7 (grid row and column), 0:4, worst:10 or all.",
    ),
]
DumpBlocks = Annotated[
    list[Path] | None,
    o.option(
        "--dump-blocks",
        metavar="FILE",
        help="Write the blocks (default: block 0) to .json, .csv or .safetensors.",
    ),
]
Output = Annotated[
    list[Path] | None,
    o.option("--output", metavar="FILE", help="Also write .json, .csv or .html. Repeatable."),
]


@guarded
def stats(
    path: o.Location = None,
    formats: o.Formats = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rules: o.Rules = None,
    orientation: o.Orientation = None,
    block: Block = None,
    dump_blocks: DumpBlocks = None,
    metrics: o.Metrics = None,
    sort: o.Sort = None,
    amax: o.Amax = None,
    seed: o.Seed = 0,
    reference: o.Reference = None,
    dump_folder: o.DumpFolder = None,
    weight_only: o.WeightOnly = False,
    requantize: o.Requantize = False,
    scale_layout: o.StoredScaleLayout = None,
    everything: o.Everything = False,
    as_json: o.Json = False,
    output: Output = None,
    config: o.ConfigFile = None,
    device: o.Device = "auto",
    backend: o.BackendName = None,
    threads: o.Threads = None,
    debug: o.Debug = False,
) -> None:
    """Show scale statistics, error metrics and single blocks."""
    block = "0" if block is None and dump_blocks else block
    blocks = None if block is None else parse_blocks(block)
    shown = chosen_metrics(metrics, with_dump=dump_folder is not None)
    wanted = Wanted(shown, sort=sort_key(sort), blocks=blocks, hotspots=True)
    where = compute(device, backend, threads)
    outputs = Outputs(output or (), dump_blocks or (), TABLES_AND_PAGE)
    setup = set_up(config, include, exclude, outputs, formats, rules, orientation)
    request = setup.request(path, reference, scale_layout, requantize, amax, seed)
    dump = DumpChoice(dump_folder, weight_only)
    report = measured_report(setup, request, where, wanted, dump, sys.stderr)
    setup.finish(report, as_json, everything, lambda s, n: show_stats(s, report, everything, n))
