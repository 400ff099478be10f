"""`fpq lint` on the terminal."""

from collections import Counter

from fpqcli.measuring.report import StatsReport
from fpqcli.render.notes import finding_groups, group_text
from fpqcli.render.screen import Screen
from fpqcli.render.text import counted
from fpqcli.render.verdicts import show_verdict

_STYLES = {"error": "bold red", "warning": "yellow", "info": "dim"}
#: Of one code, unless everything is listed.
_MAX_GROUPS = 3


def show_lint(screen: Screen, report: StatsReport, everything: bool, reserved: int) -> None:
    """Shows the findings by code, and then the verdict."""
    formats = [f"{row['tensor_count']:,} {row['format']}" for row in report.totals]
    screen.title(report.source, counted(len({row["name"] for row in report.rows}), "tensor"))
    compared = len({result.row["name"] for result in report.results})
    against = f"; {compared:,} compared with the original" * bool(compared)
    screen.paragraph(f"Read {', '.join(formats) or 'nothing'}{against}.", "dim")

    shown: Counter[tuple[str, str]] = Counter()
    hidden = 0
    for group in finding_groups(report.findings):
        kind = severity, code = group[0].severity, group[0].code
        shown[kind] += 1
        if shown[kind] > _MAX_GROUPS and not everything:
            hidden += len(group)
            continue
        if shown[kind] == 1:
            screen.line()
            label = "note" if severity == "info" else severity
            screen.spans([(label, _STYLES[severity]), (f" {code}", "bold")])
        for part in [[finding] for finding in group] if everything else [group]:
            screen.paragraph(f"  {group_text(part)}", indent="    ")
    screen.line()
    if hidden:
        screen.line(f"... and {hidden:,} more: --all lists them", "dim")
    if ignored := report.extra["ignored"]:
        screen.paragraph(f"Ignored {', '.join(f'{n:,} {c}' for c, n in ignored.items())}.", "dim")
    show_verdict(screen, report)
