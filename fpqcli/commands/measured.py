"""The report that `stats` prints and `check` judges."""

from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from fpqcli.analysis.engine import Compute
from fpqcli.analysis.layers.output_metrics import add_output_metrics, dump_for
from fpqcli.analysis.planning import Request
from fpqcli.analysis.stats import StatsReport, Wanted, add_hotspots, flattered_totals, stats_report
from fpqcli.analysis.trends import add_trends
from fpqcli.commands.running import Setup
from fpqcli.render.progress import Progress


@dataclass(frozen=True)
class DumpChoice:
    folder: Path | None = None
    weight_only: bool = False


def measured_report(
    setup: Setup,
    request: Request,
    where: Compute,
    wanted: Wanted,
    choice: DumpChoice,
    log: TextIO | None,
) -> StatsReport:
    """Progress goes to `log`, if there is one."""
    keys = [*wanted.metrics, *wanted.also, wanted.sort]
    if dump := dump_for(choice.folder, keys, choice.weight_only):
        setup.outputs.check(dump.paths)
    with Progress(log) as progress:
        report = stats_report(request, where, wanted, progress)
    if dump:
        with Progress(log, "multiplied", "pairs") as progress:
            add_output_metrics(
                report, request.checkpoint, dump, choice.weight_only, where.threads, progress
            )
    if wanted.hotspots:
        report.findings += flattered_totals(report.results)
        with Progress(log, "searched") as progress:
            add_hotspots(report, progress)
        with Progress(log, "followed") as progress:
            add_trends(report, request.checkpoint, progress)
    return report
