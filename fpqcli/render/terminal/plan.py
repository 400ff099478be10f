"""`fpq plan` on the terminal."""

import shlex
from collections.abc import Sequence

from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.numbering import folded
from fpqcli.render.notes import show_skipped, skipped_summary
from fpqcli.render.screen import Screen
from fpqcli.render.text import byte_size, counted, large_count, metric_text, number
from fpqcli.results.rows import Row, grouped
from fpqcli.workflows.plan.workflow import PlanReport

_POINTS = 6
_MAX_KINDS = 7


def show_plan(screen: Screen, report: PlanReport, everything: bool, reserved: int) -> None:
    """Shows the plan among others of different sizes, and the formats that layers got."""
    points = report.extra["tradeoff"]
    chosen = next(point for point in points if point["chosen"])
    weights = large_count(sum(row["numel"] for row in report.rows))
    summary = f"{counted(len(report.rows), 'layer')}, {weights} weights"
    screen.title(
        report.source,
        f"{summary} at {chosen['bits_per_element']:.3f} bits, by {report.extra['method']}",
    )
    screen.line()
    _show_tradeoff(screen, points, chosen)
    screen.line()
    if everything:
        screen.table(
            [["layer", "format", "bits", "damage"]],
            [
                [r["name"], r["format"], metric_text("bits_per_element", r), number(r["damage"])]
                for r in report.rows
            ],
            left=2,
            whole_names=True,
        )
        show_skipped(screen, report.skipped)
    else:
        _show_kinds(screen, report.rows)
        screen.paragraph(f"{skipped_summary(report.skipped)} --all lists all.".strip(), "dim")
    if all(row["format"] in BITS for row in report.rows):
        screen.line("Every layer fits as it is, so there is nothing to quantize.", "dim")
    elif report.next_command:
        screen.line(f"Next: {shlex.join(report.next_command)}", "dim")
    else:
        screen.line("Pass --output plan.toml to save it as rules.", "dim")


def _show_tradeoff(screen: Screen, points: Sequence[Row], chosen: Row) -> None:
    """At sizes spread evenly from the smallest to the largest."""
    low, high = points[0]["total_bytes"], points[-1]["total_bytes"]
    nearest = (
        min(points, key=lambda p: abs(p["total_bytes"] - low - n * (high - low) / (_POINTS - 1)))
        for n in range(_POINTS)
    )
    shown = {point["total_bytes"]: point for point in (*nearest, chosen)}
    most = points[0]["damage"]
    screen.table(
        [
            [
                "",
                "bits",
                "checkpoint",
                "damage" if chosen["predicted_kl"] is None else "predicted KL",
                "relative",
            ]
        ],
        [
            [
                "this plan" if point is chosen else "",
                f"{point['bits_per_element']:.3f}",
                byte_size(point["model_bytes"]),
                number(point["damage"]),
                f"{point['damage'] / most:.1%}" if most else "-",
            ]
            for _, point in sorted(shown.items())
        ],
    )


def _show_kinds(screen: Screen, rows: Sequence[Row]) -> None:
    """How many layers of each kind got each format."""
    formats = list(
        grouped(sorted(rows, key=lambda r: r["bits_per_element"]), lambda r: r["format"])
    )
    kinds = list(grouped(rows, lambda row: folded(row["name"])).items())
    screen.table(
        [["layer", *formats]],
        [
            [name, *(f"{sum(row['format'] == fmt for row in group):,}" for fmt in formats)]
            for name, group in kinds[:_MAX_KINDS]
        ],
        drop=False,
    )
    if len(kinds) > _MAX_KINDS:
        screen.line(f"... and {len(kinds) - _MAX_KINDS:,} more", "dim")
