"""`fpq plan`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from fpqcli.analysis.layers.budget import parse_budget
from fpqcli.analysis.layers.choosing import Goal, plan_report
from fpqcli.checkpoints.dumps import HOW_TO_CAPTURE, open_dump
from fpqcli.commands import options as o
from fpqcli.commands.running import guarded, set_up
from fpqcli.errors import FpqError
from fpqcli.render.files import TABLES_AND_PAGE, Outputs
from fpqcli.render.plan_output import write_rules
from fpqcli.render.plan_view import show_plan
from fpqcli.render.progress import Progress

Bits = Annotated[
    float | None,
    o.option(
        "--bits", metavar="BITS", help="The most bits for a weight, as a mean over the layers."
    ),
]
Size = Annotated[
    str | None,
    o.option("--size", metavar="SIZE", help="Or the most for the whole checkpoint, such as 40GB."),
]
Candidates = Annotated[
    list[str] | None,
    o.option(
        "--format",
        metavar="FORMAT",
        help="The candidates, comma-separated; bfloat16 is one. Default: nvfp4,mxfp8.",
    ),
]
Output = Annotated[
    list[Path] | None,
    o.option(
        "--output",
        metavar="FILE",
        help="Write the plan as .toml, or a report as .json, .csv or .html. Repeatable.",
    ),
]


@guarded
def plan(
    path: o.Location = None,
    dump_folder: o.DumpFolder = None,
    bits: Bits = None,
    size: Size = None,
    formats: Candidates = None,
    weight_only: o.WeightOnly = False,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rules: o.Rules = None,
    everything: o.Everything = False,
    as_json: o.Json = False,
    output: Output = None,
    config: o.ConfigFile = None,
    threads: o.Threads = None,
    debug: o.Debug = False,
) -> None:
    """Choose each layer's format, within a size budget."""
    if dump_folder is None:
        problem = "weights alone cannot tell which layers matter, so plan needs --dump DIR"
        raise FpqError(f"{problem}. {HOW_TO_CAPTURE}")
    goal = Goal(parse_budget(bits, size), weight_only)
    outputs = Outputs(output or (), writers={".toml": write_rules} | TABLES_AND_PAGE)
    setup = set_up(config, include, exclude, outputs, formats, rules)
    dump = open_dump(dump_folder)
    outputs.check(dump.paths)
    checkpoint = setup.open(path)
    with Progress(sys.stderr, "multiplied", "pairs") as progress:
        report = plan_report(checkpoint, setup.selection, dump, goal, threads, progress)

    advice = "Pass --output plan.toml to save it as rules."
    for file in (file for file in output or () if file.suffix.lower() == ".toml"):
        writable = all(finding.code != "not-writable" for finding in report.findings)
        words = [
            "fpq",
            "quantize" if writable else "stats",
            checkpoint.label,
            "--config",
            str(file),
        ]
        words += ["--dump", str(dump_folder)] * (not weight_only) + ["--output", "DIR"] * writable
        advice = f"Next: {shlex.join(words)}"
    setup.finish(report, as_json, everything, lambda s, _: show_plan(s, report, advice, everything))
