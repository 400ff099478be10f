"""`fpq check`."""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TextIO

from fpqcli.commands import options as o
from fpqcli.commands.measured import DumpChoice, measured_report
from fpqcli.commands.running import Setup, compute, guarded, set_up
from fpqcli.errors import FpqError
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.report import StatsReport, Wanted
from fpqcli.render.files.json_report import write_document
from fpqcli.render.files.writers import TABLES, VERDICTS, Outputs
from fpqcli.render.terminal.check import show_check
from fpqcli.results.report import CommandReport
from fpqcli.runtime.devices import Compute
from fpqcli.settings.parsing import chosen_metrics, parse_limit, sort_key
from fpqcli.settings.rules import LimitKey
from fpqcli.workflows.check import baseline as baselines
from fpqcli.workflows.check.limits import limited_metrics
from fpqcli.workflows.check.row_failures import Rerun
from fpqcli.workflows.check.verdict import DEFAULT_TOLERANCE_DB, HOW_TO_LIMIT, Gate, apply_gate

Minimums = Annotated[
    list[str] | None,
    o.option("--min", metavar="KEY=VALUE", help="Fail a row below this. Repeatable."),
]
Maximums = Annotated[
    list[str] | None,
    o.option("--max", metavar="KEY=VALUE", help="Fail a row above this. Repeatable."),
]
BaselineFile = Annotated[
    str | None,
    o.option("--baseline", metavar="FILE", help="Fail a row that is gone, or worse than it was."),
]
Tolerance = Annotated[
    float | None,
    o.option("--tolerance-db", metavar="DB", help="How far a row may fall. Default: 0.05."),
]
Update = Annotated[bool, o.option("--update-baseline", help="Write the baseline from this run.")]


@guarded
def check(
    path: o.Location = None,
    minimums: Minimums = None,
    maximums: Maximums = None,
    baseline: BaselineFile = None,
    tolerance_db: Tolerance = None,
    update_baseline: Update = False,
    formats: o.Formats = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rules: o.Rules = None,
    orientation: o.Orientation = None,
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
    output: o.VerdictOutput = None,
    config: o.ConfigFile = None,
    device: o.Device = "auto",
    backend: o.BackendName = None,
    threads: o.Threads = None,
    debug: o.Debug = False,
) -> None:
    """Gate CI on limits, a baseline, and NaN and Inf."""
    limits = [*_limits("min", minimums), *_limits("max", maximums)]
    where = compute(device, backend, threads)
    outputs = Outputs(output or (), writers=VERDICTS)
    setup = set_up(config, include, exclude, outputs, formats, rules, orientation, limits)
    wanted = Wanted(chosen_metrics(metrics, dump_folder is not None), sort=sort_key(sort))
    # Release 0.1 made a run with no limit a gate on NaN and Inf, and scripts may rely on that.
    as_released = all(file.suffix.lower() in TABLES for file in output or ())
    gate = Gate(setup.selection)
    if where.ranks.rank == 0:
        gate = gate_of(setup, baseline, tolerance_db, update_baseline, as_released)
    request = setup.request(path, reference, scale_layout, requantize, amax, seed)
    dump = DumpChoice(dump_folder, weight_only)
    report = check_report(setup, request, gate, where, wanted, dump, sys.stderr)
    setup.finish(report, as_json, everything, lambda s, n: show_check(s, report, everything, n))


def gate_of(
    setup: Setup,
    baseline: str | None,
    tolerance_db: float | None,
    updating: bool,
    may_lack_limits: bool = False,
) -> Gate:
    """Reads the baseline, so that a bad one is refused before any work is done."""
    if baseline == "":
        raise FpqError("--baseline is empty. Is a shell variable unset?")
    if (name := baseline or setup.config.baseline) is None:
        if updating or tolerance_db is not None:
            flag = "--update-baseline" if updating else "--tolerance-db"
            raise FpqError(f"{flag} needs --baseline FILE, or `baseline` in the configuration.")
        if not (may_lack_limits or limited_metrics(setup.selection)):
            raise FpqError(f"no limit was given, so the gate could not fail. {HOW_TO_LIMIT}")
        return Gate(setup.selection)
    if tolerance_db is not None and not 0 <= tolerance_db < math.inf:
        raise FpqError(f"--tolerance-db must be zero or more, and finite, not {tolerance_db}.")
    path = Path(name).expanduser()
    old = baselines.load_baseline(path, updating)
    setup.outputs.check([path])
    if updating:
        replace(setup.outputs, others={path: TABLES[".json"]}).check([])
    tolerance_db = DEFAULT_TOLERANCE_DB if tolerance_db is None else tolerance_db
    return Gate(setup.selection, path, old, tolerance_db, updating)


def check_report(
    setup: Setup,
    request: Subject,
    gate: Gate,
    where: Compute,
    wanted: Wanted,
    dump: DumpChoice,
    log: TextIO | None,
) -> StatsReport:
    """An updated baseline joins the setup's outputs."""
    wanted = replace(wanted, also=limited_metrics(setup.selection), skipped_nonfinite=True)
    report = measured_report(setup, request, where, wanted, dump, log)
    if (updated := apply_gate(report, gate, _rerun(setup, request))) and gate.baseline_path:

        def write(stream: TextIO, _: CommandReport) -> None:
            rows = {"baseline": baselines.baseline_rows(updated)}
            write_document(stream, "check", rows, baselines.VERSION)

        setup.outputs.others[gate.baseline_path] = write
    return report


def _rerun(setup: Setup, request: Subject) -> Rerun:
    def words(flags: Mapping[str, object]) -> list[str]:
        return [word for flag, value in flags.items() if value for word in (flag, str(value))]

    checkpoint, reference = request.checkpoint, request.reference
    opening = {"--config": setup.config_flag, "--stored-scale-layout": checkpoint.scale_layout}
    measuring = {"--reference": reference and reference.label, "--seed": request.seed}
    oriented = any(rule.orientations for rule in setup.selection.rules)
    return Rerun(checkpoint.label, words(opening), words(measuring), oriented)


def _limits(side: str, texts: list[str] | None) -> Iterator[tuple[LimitKey, float]]:
    for text in (part for listed in texts or () for part in listed.split(",")):
        metric, equals, bound = text.partition("=")
        if not equals:
            raise FpqError(f"--{side} {text!r}: write KEY=VALUE, as in sqnr_db=20.")
        yield parse_limit(side, metric, bound, f"--{side}")
