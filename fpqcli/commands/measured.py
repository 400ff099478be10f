"""The report that `stats` prints and `check` judges."""

from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from fpqcli.commands.running import Setup
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.outliers.trends import add_trends
from fpqcli.measuring.output_error.metrics import add_output_metrics, dump_for
from fpqcli.measuring.report import StatsReport, Wanted
from fpqcli.render.terminal.progress import ProgressBar
from fpqcli.runtime.devices import Compute
from fpqcli.workflows.stats import add_hotspots, flattered_totals, stats_report


@dataclass(frozen=True)
class DumpChoice:
    folder: Path | None = None
    weight_only: bool = False


def measured_report(
    setup: Setup,
    request: Subject,
    where: Compute,
    wanted: Wanted,
    choice: DumpChoice,
    log: TextIO | None,
) -> StatsReport:
    """Progress goes to `log`, if there is one."""
    keys = [*wanted.metrics, *wanted.also, wanted.sort]
    if dump := dump_for(choice.folder, keys, choice.weight_only):
        setup.outputs.check(dump.paths)
    with ProgressBar(log) as progress:
        report = stats_report(request, where, wanted, progress)
    if dump:
        with ProgressBar(log, "multiplied", "pairs") as progress:
            add_output_metrics(
                report, request.checkpoint, dump, choice.weight_only, where.threads, progress
            )
    if wanted.hotspots:
        report.findings += flattered_totals(report.results)
        with ProgressBar(log, "searched") as progress:
            add_hotspots(report, progress)
        with ProgressBar(log, "followed") as progress:
            add_trends(report, request.checkpoint, progress)
    return report
