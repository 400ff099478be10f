"""`fpq check` on the terminal."""

from collections.abc import Sequence

from fpqcli.analysis.stats import StatsReport
from fpqcli.render.notes import show_skipped, skipped_summary
from fpqcli.render.screen import SCREEN_LINES, Screen
from fpqcli.render.stats_view import show_totals
from fpqcli.render.text import counted


def show_check(
    screen: Screen, report: StatsReport, limited: Sequence[str], everything: bool, reserved: int
) -> None:
    names = {row["name"] for row in report.rows}
    screen.title(report.source, f"{counted(len(names), 'tensor')}, {report.backend} kernels")
    screen.line()
    usual = ["sqnr_db" if report.totals[0]["mse"] is not None else "amax", "nonfinite"]
    show_totals(screen, report, report.wanted.metrics or list(dict.fromkeys([*limited, *usual])))
    screen.line()

    failures = [finding for finding in report.findings if finding.severity == "error"]
    for shown, failure in enumerate(failures):
        lines = screen.wrapped(f"{failure.name}: {failure.message}", "  ")
        if shown and not everything and screen.lines + len(lines) + reserved > SCREEN_LINES - 3:
            screen.line(f"... and {len(failures) - shown:,} more: --all lists them", "dim")
            break
        for line in lines:
            screen.line(line, "red")
    if everything and report.skipped:
        show_skipped(screen, report.skipped)
        screen.line()
    else:
        screen.paragraph(skipped_summary(report.skipped), "dim")
    if failures:
        failing = {failure.name for failure in failures}
        failed = len(failing)
        screen.line(f"FAILED: {failed:,} of {counted(len(names | failing), 'tensor')}.", "bold red")
    else:
        screen.line(f"PASSED: {counted(len(names), 'tensor')}.", "bold green")
