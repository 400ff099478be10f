"""`fpq diff` on the terminal."""

from collections import Counter

from fpqcli.render.notes import finding_lines, skipped_summary
from fpqcli.render.screen import SCREEN_LINES, Screen
from fpqcli.render.text import LOG_WORDS, case_label, counted, number
from fpqcli.render.verdicts import show_verdict, verdict_height
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, tensor_name
from fpqcli.workflows.diff.runs import RunsReport

_LEAST_ROWS = 3
_SHOWN_CODES = 32


def show_diff(screen: Screen, report: CommandReport, everything: bool, reserved: int) -> None:
    """Shows the tensors that differ, the most changed first, and the first differing block."""
    counts = (f"{t['tensor_count']:,} {t['status']}" for t in report.totals if t["tensor_count"])
    screen.title("A", report.extra["a"])
    screen.title("B", report.extra["b"])
    screen.paragraph(f"{counted(len(report.rows), 'tensor')}: {', '.join(counts)}.")
    if isinstance(report, RunsReport):
        _show_partings(screen, report, everything, reserved)
        return
    recipes = Counter((r["recipe"], r["first_block"] is None) for r in report.rows if r["recipe"])
    for (recipe, is_exact), count in recipes.most_common(None if everything else 3):
        how = "have the bytes of" if is_exact else "come closest to"
        screen.line(f"{count:,} {how} {recipe}.")

    names = {row["name"] for row in report.rows if not row["passed"]}
    others = [f.finding for f in report.failures if f.name not in names]
    for text, style in finding_lines(screen, others, everything):
        screen.line(text, style)

    rows = [row for row in report.rows if not row["passed"]]
    reserved += verdict_height(screen, report)
    rows.sort(key=lambda row: (row["sqnr_db"] is not None, row["sqnr_db"]))
    room = (
        len(rows) if everything else max(_LEAST_ROWS, SCREEN_LINES - screen.lines - reserved - 12)
    )
    if rows:
        screen.line()
        headings = ["tensor", "status", "SQNR dB", "codes %", "scales %", "block"]
        cells = list(map(_cells, rows[:room]))
        screen.table([headings], cells, left=2, whole_names=everything, narrow=True)
    if len(rows) > room:
        screen.line(f"... and {len(rows) - room:,} more: --all lists them", "dim")
    if first := next((row for row in rows if row["first_block_bytes"]), None):
        _show_block(screen, first)
    screen.line()
    screen.paragraph(skipped_summary(report.skipped), "dim")
    show_verdict(screen, report)


def _show_partings(screen: Screen, report: RunsReport, everything: bool, reserved: int) -> None:
    steps, first = report.extra["steps"], report.extra["first_step"]
    shared = f"They share {counted(len(steps), 'watched step')}, from {steps[0]:,} to {steps[-1]:,}"
    screen.paragraph(f"{shared}{'' if first is None else f', and first differ in step {first:,}'}.")
    rows = [row for row in (*report.extra["scalars"], *report.rows) if row["status"] == "changed"]
    room = SCREEN_LINES - screen.lines - reserved - verdict_height(screen, report) - 7
    room = len(rows) if everything else max(_LEAST_ROWS, room)
    if rows:
        cells = [
            [
                tensor_name(r),
                r.get("metric", "recorded"),
                f"{r['step']:,}",
                number(r["a"]),
                number(r["b"]),
                case_label(r) if "format" in r else "",
            ]
            for r in rows[:room]
        ]
        screen.line()
        headings = ["furthest apart", "in", "from step", "A", "B", "format"]
        screen.table([headings], cells, left=2, whole_names=everything, narrow=True)
        if len(rows) > room:
            screen.line(f"... and {len(rows) - room:,} more: --all lists them", "dim")
        screen.paragraph(LOG_WORDS, "dim")
    screen.line()
    show_verdict(screen, report)


def _cells(row: Row) -> list[str]:
    return [
        row["name"],
        row["status"],
        "-" if row["sqnr_db"] is None else f"{row['sqnr_db']:.2f}",
        number(row["codes_differ_pct"]),
        number(row["scales_differ_pct"]),
        "-" if row["first_block"] is None else str(row["first_block"]),
    ]


def _show_block(screen: Screen, row: Row) -> None:
    sides = row["first_block_bytes"]
    pairs = list(zip(*(side["codes"] for side in sides.values()), strict=True))
    first = next((n for n, (a, b) in enumerate(pairs) if a != b), 0)
    start = first - first % _SHOWN_CODES
    digits = 1 if any("fp4" in row[key] for key in ("format", "other_format")) else 2
    screen.line()
    screen.title(row["name"], f"block {row['first_block']}, codes in hex from element {start}")
    for name, side in sides.items():
        byte = "" if side["scale_code"] is None else f" (0x{side['scale_code']:02x})"
        codes = side["codes"][start : start + _SHOWN_CODES]
        label = row["recipe"] if name == "recipe" else name.upper()
        whole = f", under {side['tensor_scale']:.9g}" if side["tensor_scale"] else ""
        value = f"; element {first} is {side['values'][first]:.6g}"
        screen.line(f"  {label}: scale {side['scale_inv']:.9g}{byte}{whole}{value}")
        screen.line(f"    {(' ' * (2 - digits)).join(f'{code:0{digits}x}' for code in codes)}")
