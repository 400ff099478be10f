"""Findings and skipped tensors, in groups."""

import math
from collections.abc import Iterator
from dataclasses import asdict

from fpqcli.findings import Finding
from fpqcli.measuring.report import StatsReport
from fpqcli.render.html.columns import column
from fpqcli.render.html.details import MAX_OUTLIERS
from fpqcli.render.html.listing import Listing
from fpqcli.render.notes import finding_groups
from fpqcli.render.text import number, printable
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, grouped, tensor_name

MAX_GROUPS = 200
#: The most items that are listed. Each group gets an equal share.
MAX_ITEMS = 10_000


def findings_of(report: CommandReport, listing: Listing) -> Row:
    """Returns the report's findings in groups, each linked to its tensor's row."""
    failures = {failure.finding: asdict(failure) for failure in report.failures}

    alarms = {tensor_name(c): c for c in report.extra.get("changes", ()) if c["alarm"]}

    def item(finding: Finding) -> Row:
        failure = failures.get(finding, {})
        return {
            "name": finding.name and printable(finding.name),
            "message": printable(finding.message),
            "position": listing.held(finding.name, failure or alarms.get(finding.name or "", {})),
            "shortfall": _shortfall(failure),
            "command": printable(failure.get("command") or ""),
        }

    findings = [*report.findings, *_outliers(report)]
    groups = finding_groups(findings)[:MAX_GROUPS]
    return {
        "count": len(findings),
        "groups": [
            {
                "severity": group[0].severity,
                "code": group[0].code,
                "count": len(group),
                "items": list(map(item, group[: MAX_ITEMS // len(groups)])),
            }
            for group in groups
        ],
    }


def _shortfall(failure: Row) -> str | None:
    """Says how far a figure is from its limit or its baseline, if both are finite."""
    value, limit = failure.get("value"), failure.get("limit")
    bound = limit if failure.get("baseline") is None else failure["baseline"]
    if value is None or bound is None or not math.isfinite(gap := value - bound):
        return None
    if failure["code"] in ("nonfinite", "trend"):
        return None
    unit = {"dB": " dB", "percent": " points"}.get(column(failure["metric"]).unit, "")
    what = "limit" if failure["baseline"] is None else "baseline"
    return f"{number(abs(gap))}{unit} {'under' if gap < 0 else 'over'} the {what}"


def _outliers(report: CommandReport) -> Iterator[Finding]:
    """The outlier rows and columns that the terminal names for a single tensor."""
    for found in report.hotspots[:1] if isinstance(report, StatsReport) else ():
        for lines in (lines for lines in found.lines if lines.outliers):
            named = [f"{n} ({lines.rms_ratio[n]:,.0f}x)" for n in lines.outliers[:MAX_OUTLIERS]]
            more = len(lines.outliers) - len(named)
            listed = ", ".join(named) + f", and {more:,} more" * bool(more)
            message = f"these {lines.axis}s are far larger than the median {lines.axis}: {listed}."
            yield Finding("outliers", "info", found.result.row["name"], message)


def skipped_of(report: CommandReport) -> Row:
    """Returns the skipped tensors, grouped by the reason."""
    groups = list(grouped(report.skipped, lambda item: item.summary).values())[:MAX_GROUPS]
    return {
        "count": len(report.skipped),
        "groups": [
            {
                "reason": printable(group[0].summary),
                "count": len(group),
                "items": [
                    {
                        "name": printable(item.name),
                        "message": printable(item.reason.partition(":")[2].strip()),
                    }
                    for item in group[: MAX_ITEMS // len(groups)]
                ],
            }
            for group in groups
        ],
    }
