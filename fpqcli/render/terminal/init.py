"""`fpq init` on the terminal."""

from fpqcli.measuring.report import StatsReport
from fpqcli.render.notes import skipped_summary
from fpqcli.render.screen import Screen
from fpqcli.render.terminal.check import show_check
from fpqcli.render.text import counted
from fpqcli.render.verdicts import not_checked_text


def show_init(screen: Screen, report: StatsReport, everything: bool, reserved: int) -> None:
    """Says what was written and what to do next, or shows why nothing was written."""
    if report.failures:
        show_check(screen, report, everything, reserved + 1)
        screen.line("Nothing was written. Mend these tensors, or leave them out with --exclude.")
        return
    tensors = counted(len({row["name"] for row in report.rows}), "tensor")
    formats = ", ".join(dict.fromkeys(row["format"] for row in report.totals))
    screen.title(report.source, f"{tensors}, in {formats}")
    screen.paragraph(skipped_summary(report.skipped), "dim")
    screen.paragraph(not_checked_text(report), "dim", "  ")
    screen.line(f"Wrote {' and '.join(report.extra['written'])}. Commit them both.", "bold green")
    screen.paragraph("`fpq check` now fails if a tensor gets worse, is lost, or holds NaN or Inf.")
