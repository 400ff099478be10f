"""Findings and skipped tensors, in groups."""

from fpqcli.findings import Finding
from fpqcli.render.html.listing import Listing
from fpqcli.render.notes import finding_groups
from fpqcli.render.text import printable
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, grouped

MAX_GROUPS = 200
#: The most items that are listed. Each group gets an equal share.
MAX_ITEMS = 10_000


def findings_of(report: CommandReport, listing: Listing) -> Row:
    """Returns the report's findings in groups, each linked to its tensor's row."""
    failures = {(f["code"], f["name"], f["message"]): f for f in report.extra.get("failures", ())}

    def item(finding: Finding) -> Row:
        failure = failures.get((finding.code, finding.name, finding.message), {})
        return {
            "name": finding.name and printable(finding.name),
            "message": printable(finding.message),
            "position": listing.held(finding.name, failure),
            "command": printable(failure.get("command") or ""),
        }

    groups = finding_groups(report.findings)[:MAX_GROUPS]
    return {
        "count": len(report.findings),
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
