"""`fpq stats` measures scale statistics and errors, and reads single blocks."""

import math
from dataclasses import dataclass
from functools import cached_property

from fpqcli.findings import Finding
from fpqcli.measuring.blocks.choice import BlockChoice, parse_blocks
from fpqcli.measuring.figures import CaseResult
from fpqcli.measuring.outliers.channels import MAX_LINES
from fpqcli.measuring.outliers.hotspots import find_hotspots, sum_channels
from fpqcli.measuring.report import StatsReport, Wanted
from fpqcli.measuring.trends import add_trends
from fpqcli.results.rows import format_and_orientation, grouped
from fpqcli.runtime.progress import Progress, Stages, silently
from fpqcli.workflows.measured import measured_report
from fpqcli.workflows.request import CHOOSING, MEASURING, MeasureRequest
from fpqcli.workflows.training_log import LogReport, log_files, log_report

_FLATTERY_DB = 1.0


@dataclass(frozen=True, kw_only=True)
class StatsRequest(MeasureRequest):
    """The options of `fpq stats`."""

    options = f"path {CHOOSING} block dump_blocks {MEASURING}"
    suffixes = (".json", ".csv", ".html")

    block: str | None = None

    @cached_property
    def block_choice(self) -> BlockChoice | None:
        """The blocks to show. `--dump-blocks` by itself saves block 0."""
        block = "0" if self.block is None and self.dump_blocks else self.block
        return None if block is None else parse_blocks(block)


def run_stats(request: StatsRequest, stage: Stages = silently) -> StatsReport | LogReport:
    """Measures the checkpoint, and then locates a single tensor's outliers or a dump's trends."""
    if log_files(request):
        return log_report(request, stage)
    subject = request.open_subject()
    wanted = Wanted(request.columns, (), request.sort_key, request.block_choice, hotspots=True)
    report = measured_report(request, subject, wanted, stage)
    report.findings += _flattered_totals(report.results)
    with stage("searched", "elements") as progress:
        add_hotspots(report, progress)
    with stage("followed", "elements") as progress:
        add_trends(report, subject.checkpoint, progress)
    return report


def add_hotspots(report: StatsReport, progress: Progress) -> None:
    """Adds the hotspots to a report that is about a single tensor, and leaves others alone."""
    if len({result.case.tensor for result in report.results}) != 1:
        return
    tensor = report.results[0].case.tensor
    parts, (rows, cols) = tensor.view
    for axis, count in (("rows", parts * rows), ("columns", cols)):
        if count > MAX_LINES:
            message = f"it has over {MAX_LINES:,} {axis}, too many to rank."
            report.findings.append(Finding("no-hotspots", "info", tensor.name, message))
    channels = report.channels or sum_channels(report.results, report.host, progress)
    report.hotspots = find_hotspots(report.results, channels)
    report.extra["hotspots"] = [row for found in report.hotspots for row in found.rows()]


def _flattered_totals(results: list[CaseResult]) -> list[Finding]:
    """A mask or a table of constants adds signal but no error."""

    def signal(result: CaseResult) -> float:
        return result.figures.sums.errors.xx

    for group in grouped(results, lambda result: format_and_orientation(result.row)).values():
        exact = [result for result in group if result.row["mse"] == 0]
        lossy = sum(signal(result) for result in group if result.row["mse"])
        if lossy and (lift := 10 * math.log10(1 + sum(map(signal, exact)) / lossy)) > _FLATTERY_DB:
            largest = max(exact, key=signal)
            message = (
                f"lossless tensors such as this raise the total {largest.case.label} SQNR by "
                f"{lift:.1f} dB. --exclude leaves them out."
            )
            return [Finding("lossless-in-total", "info", largest.row["name"], message)]
    return []
