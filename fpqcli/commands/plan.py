"""`fpq plan`."""

import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.containers.folders import LocalFolder
from fpqcli.checkpoints.dumps import HOW_TO_CAPTURE, open_dump
from fpqcli.checkpoints.opening import find_folder
from fpqcli.checkpoints.tensors import Checkpoint, model_config
from fpqcli.commands import options as o
from fpqcli.commands.running import guarded, set_up
from fpqcli.errors import FileError, FpqError, writing
from fpqcli.render.files.plan_rules import write_rules
from fpqcli.render.files.writers import TABLES_AND_PAGE, Outputs
from fpqcli.render.terminal.plan import show_plan
from fpqcli.render.terminal.progress import ProgressBar
from fpqcli.settings.plan_file import is_plan
from fpqcli.workflows.plan.budget import parse_budget
from fpqcli.workflows.plan.workflow import Goal, plan_report

#: How a report starts, in JSON, CSV and HTML.
_REPORT = re.compile(
    rb'\{\s*"schema_version": *[0-9]+,\s*"command":|name,shape,numel,|<!doctype html>.*<title>fpq ',
    re.DOTALL,
)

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
    for file in output or ():
        _require_replaceable(file, checkpoint)
    with ProgressBar(sys.stderr, "multiplied", "pairs") as progress:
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
    if all(row["format"] in BITS for row in report.rows):
        advice = "Every layer fits as it is, so there is nothing to quantize."
    setup.finish(report, as_json, everything, lambda s, _: show_plan(s, report, advice, everything))


def _require_replaceable(file: Path, checkpoint: Checkpoint) -> None:
    """A project and a model have files of their own with the extensions of our outputs."""
    with writing(file):
        if not file.is_file() or not file.stat().st_size:
            return
        if file.suffix.lower() == ".toml":
            if not is_plan(file):
                raise FileError(file, "this exists, and is not a plan by fpq. Name another file.")
        elif _is_in_model(file, checkpoint):
            with file.open("rb") as stream:
                if not _REPORT.match(stream.read(4096)):
                    raise FileError(file, "this is one of the model's files. Name another file.")


def _is_in_model(file: Path, checkpoint: Checkpoint) -> bool:
    """Only a configuration marks the folder of a file as a model's."""
    folder, member = find_folder(checkpoint.label, [])
    if not isinstance(folder, LocalFolder) or (member and not model_config(checkpoint)):
        return False
    # In the hub's cache a model's files are links that lead out of its folder.
    places = file.resolve(), file.parent.resolve()
    return any(place.is_relative_to(folder.path.resolve()) for place in places)
