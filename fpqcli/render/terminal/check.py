"""`fpq check` on the terminal."""

from fpqcli.measuring.report import StatsReport
from fpqcli.render.notes import show_skipped, skipped_summary
from fpqcli.render.screen import SCREEN_LINES, Screen
from fpqcli.render.terminal.stats import show_totals
from fpqcli.render.terminal.training_log import show_log_title
from fpqcli.render.text import counted
from fpqcli.render.verdicts import gate_metrics, show_verdict, verdict_height
from fpqcli.workflows.training_log import LogReport


def show_check(
    screen: Screen, report: StatsReport | LogReport, everything: bool, reserved: int
) -> None:
    """Shows the totals, as many failures as fit the screen, and the verdict."""
    if isinstance(report, LogReport):
        show_log_title(screen, report)
    else:
        names = {row["name"] for row in report.rows}
        screen.title(report.source, f"{counted(len(names), 'tensor')}, {report.backend} kernels")
        screen.line()
        show_totals(screen, report, gate_metrics(report))
    screen.line()

    failures, reserved = report.failures, reserved + verdict_height(screen, report)
    for shown, failure in enumerate(failures):
        lines = screen.wrapped(str(failure), "  ")
        # A command is never wrapped, so that it can be pasted.
        height = len(lines) + -(-len(failure.command or "") // screen.width)
        if shown and not everything and screen.lines + height + reserved > SCREEN_LINES - 4:
            screen.line(f"... and {len(failures) - shown:,} more: --all lists them", "dim")
            break
        for line in lines:
            screen.line(line, "red")
        if failure.command:
            screen.line(f"  {failure.command}", "dim")
            screen.lines += height - len(lines) - 1
    if everything and report.skipped:
        show_skipped(screen, report.skipped)
        screen.line()
    else:
        screen.paragraph(skipped_summary(report.skipped), "dim")
    show_verdict(screen, report)
