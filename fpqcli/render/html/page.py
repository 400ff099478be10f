"""Assembles the page from its parts, and keeps it under a size limit."""

from typing import TextIO

from fpqcli.measuring.report import StatsReport
from fpqcli.render.html.context import context_of
from fpqcli.render.html.details import details_of, rows_with_detail
from fpqcli.render.html.document import Document, packed
from fpqcli.render.html.findings import findings_of, skipped_of
from fpqcli.render.html.layers import LayerCharts
from fpqcli.render.html.listing import Listing
from fpqcli.render.html.quality import quality_of
from fpqcli.render.html.recipes import recipes_of
from fpqcli.render.html.sizes import sizes_of
from fpqcli.render.html.summary import cards_of, compares_formats, heading_of, totals_of
from fpqcli.render.html.tradeoff import tradeoff_of
from fpqcli.render.html.trends import changes_of, trends_of
from fpqcli.results.report import CommandReport
from fpqcli.workflows.request import Request

MAX_BYTES = 9_500_000
#: However large the rest is, the worst tensors keep their detail.
_LEAST_DETAIL_BYTES = 1_000_000


def page_of(report: CommandReport, request: Request, progress: TextIO | None) -> str:
    """Returns the whole HTML page for a report."""
    results = report.results if isinstance(report, StatsReport) else []
    listing = Listing(report)
    layers = LayerCharts(listing, results)
    heading = heading_of(report, listing)
    quality = quality_of(report)
    variants = [variant["name"] for variant in quality["variants"]] if quality else []
    data = {
        "heading": heading,
        "context": context_of(report, request),
        "cases": list(dict.fromkeys([*listing.by_case, *variants])),
        "quality": quality,
        "recipes": recipes_of(report),
        "cards": cards_of(report, listing),
        "totals": totals_of(report, listing),
        "projections": layers.projections,
        "map": layers.map(),
        "spread": layers.spread() if compares_formats(report) else None,
        "sizes": sizes_of(report, layers),
        "changes": changes_of(report),
        "trends": trends_of(report),
        "tradeoff": tradeoff_of(report),
        "findings": findings_of(report, listing),
        "skipped": skipped_of(report),
        "measured": len({report.rows[n]["name"] for n in rows_with_detail(report)}),
        "table": listing.table(),
    }
    title = f"fpq {report.command}: {heading['source']}"
    document = Document(title, ", ".join(filter(None, [heading["verdict"], *heading["facts"]])))
    text = packed(data)
    room = max(_LEAST_DETAIL_BYTES, MAX_BYTES - len(document.text(text, "").encode()))
    details = details_of(report, listing, room, progress)
    return document.text(text, details.text())
