"""`fpq eval --train` on the terminal."""

from fpqcli.render.quality import recipe_table, rule_lines, sequences_text
from fpqcli.render.screen import Screen
from fpqcli.render.text import counted, number
from fpqcli.render.verdicts import show_failures
from fpqcli.results.report import CommandReport

_SHOWN_LAYERS = 5
_LEGEND = (
    "cosine and gain hold a batch's gradient against the exact one, and sum does so for their "
    "sum. noise is the variance that is added, over that between batches."
)


def show_recipes(screen: Screen, report: CommandReport, everything: bool, reserved: int) -> None:
    """Shows each recipe's figures, then the layers that harm the worst one, and rules for them."""
    screen.title(
        report.source, f"{sequences_text(report)}, exact loss {report.rows[0]['loss']:.3f}"
    )
    screen.line()
    headings, *lines = recipe_table(report.rows)
    screen.table([headings], lines, drop=False)
    screen.paragraph(_LEGEND, "dim")
    ranked = sorted(report.rows, key=lambda row: -(row["loss_gap"] or 0))
    names = [
        row["recipe"] for row in ranked[: None if everything else 1] if row["loss_gap"] is not None
    ]
    for name in names:
        layers = [row for row in report.extra["layers"] if row["recipe"] == name]
        lines = [
            [
                row["name"],
                "-" if row["share"] is None else f"{row['share']:.1%}",
                *(number(row[key], 2) for key in ("loss_gap", "loss_gap_stderr", "grad_cosine")),
            ]
            for row in layers[: None if everything else _SHOWN_LAYERS]
        ]
        screen.line()
        screen.table(
            [[f"layers under {name}", "share", "loss gap", "+-", "cosine"]], lines, whole_names=True
        )
    for name in names:
        if rules := [rule for rule in report.extra["rules"] if rule["recipe"] == name]:
            share = sum(rule["share"] for rule in rules)
            screen.line()
            screen.paragraph(
                f"To keep wide the {counted(len(rules), 'layer')} with {share:.0%} of "
                f"{name}'s gap, add:"
            )
            for line in rule_lines(rules):
                screen.line(line)
    show_failures(screen, report)
