"""One self-contained HTML page. Python works out every figure; the scripts in assets/ draw them."""

from typing import TextIO

from fpqcli.render.html.document import plotly_file
from fpqcli.results.report import CommandReport
from fpqcli.workflows.request import Request

__all__ = ["require", "write_report"]


def require() -> None:
    """Fails before any work is done if the page could not be written."""
    plotly_file()


def write_report(
    stream: TextIO, report: CommandReport, request: Request, progress: TextIO | None
) -> None:
    """Writes the page to `stream`, showing a progress bar on `progress` while blocks are mapped."""
    from fpqcli.render.html.page import page_of

    stream.write(page_of(report, request, progress))
