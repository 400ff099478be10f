"""`fpq stats` on the terminal."""

from collections.abc import Sequence

from fpqcli.checkpoints.numbering import folded
from fpqcli.measuring.figures import CaseResult, pooled
from fpqcli.measuring.output_metrics import pooled_outputs
from fpqcli.measuring.report import StatsReport
from fpqcli.render.notes import show_skipped, skipped_summary
from fpqcli.render.screen import SCREEN_LINES, Screen
from fpqcli.render.terminal.blocks import show_blocks
from fpqcli.render.terminal.tensor import show_tensor
from fpqcli.render.terminal.training_log import show_log
from fpqcli.render.terminal.trends import show_trends
from fpqcli.render.text import OVERALL, case_label, counted, heading, large_count, metric_text
from fpqcli.results.metrics import METRICS, NEEDS_DUMP
from fpqcli.results.rows import Row, grouped, sorted_rows
from fpqcli.workflows.training_log import LogReport

_WITH_ERROR = ("sqnr_db", "block_sqnr_db", "underflow_pct")
_SCALES = ("scale_inv_min", "scale_inv_max", "scale_inv_std", "total_bytes", "bits_per_element")


def show_stats(
    screen: Screen, report: StatsReport | LogReport, everything: bool, reserved: int
) -> None:
    """Shows one tensor in detail, or a digest of many, leaving `reserved` lines for warnings."""
    if isinstance(report, LogReport):
        show_log(screen, report, everything, reserved)
        return
    tensors = {result.case.tensor for result in report.results}
    if not tensors:
        screen.title(report.source, "nothing to measure")
        screen.paragraph(skipped_summary(report.skipped))
        show_skipped(screen, report.skipped if everything else report.skipped[:3])
        return
    metrics, trends = _metrics(report), report.extra.get("trends")
    if len(tensors) == 1:
        show_tensor(screen, report, metrics)
    else:
        elements = large_count(sum(tensor.numel for tensor in tensors))
        size = f"{counted(len(tensors), 'tensor')}, {elements} elements"
        screen.title(report.source, f"{size}, {report.backend} kernels")
        screen.line()
        show_totals(screen, report, metrics)
        if everything:
            screen.line()
            _show_rows(screen, report, "tensor", report.rows, metrics, whole_names=True)
        elif not trends or report.wanted.metrics or report.wanted.sort:
            _show_digest(screen, report, metrics, reserved)
        else:
            footer = screen.wrapped(_footer(report, "--tensor '*NAME' shows each step of one."))
            room = max(1, SCREEN_LINES - screen.lines - len(footer) - reserved)
            show_trends(screen, trends, report.extra["changes"], room)
            for line in footer:
                screen.line(line, "dim")
        if everything and trends:
            show_trends(screen, trends, report.extra["changes"], None)
    if report.blocks:
        show_blocks(screen, report.blocks(), report.block_count, len(tensors) == 1, everything)
    if everything:
        show_skipped(screen, report.skipped)


def show_totals(screen: Screen, report: StatsReport, metrics: Sequence[str]) -> None:
    """Shows a line of totals for each format and orientation."""
    overall = [row | {"format": OVERALL} for row in report.extra.get("overall", ())]
    rows = [*report.totals, *overall]
    keys = ["tensor_count"] * (len({row["tensor_count"] for row in rows}) > 1) + list(metrics)
    screen.table(
        [["total", *("tensors" if key == "tensor_count" else heading(key) for key in keys)]],
        [[case_label(row), *(metric_text(key, row) for key in keys)] for row in rows],
        drop=not report.wanted.metrics,
    )


def _output_metrics(report: StatsReport) -> list[str]:
    return [key for key in NEEDS_DUMP if any(row.get(key) is not None for row in report.totals)]


def _metrics(report: StatsReport) -> list[str]:
    """Most telling first, since the last may not fit."""
    if report.wanted.metrics:
        return list(report.wanted.metrics)
    totals = report.totals
    errors = [*_WITH_ERROR, *["overflow_pct"] * any(row["overflow_pct"] for row in totals)]
    if all(row["mse"] is None for row in report.rows):
        usual = [*_SCALES[:3], "scale_log2_std", "amax", *_SCALES[3:]]
    elif all(row["block_count"] is None for row in totals):
        usual = ["sqnr_db", "mse", "max_abs_error", "cosine", "gain", "total_bytes"]
    else:
        usual = [*errors, *_SCALES]
    usual = [*_output_metrics(report), *usual]
    sort = report.wanted.sort or ""
    return list(dict.fromkeys([sort, *usual])) if sort in METRICS else usual


def _footer(report: StatsReport, advice: str) -> str:
    return f"{skipped_summary(report.skipped)} --all lists all; {advice}".strip()


def _show_digest(screen: Screen, report: StatsReport, metrics: list[str], reserved: int) -> None:
    """Repeated layers folded together, and then the worst tensors."""
    key = report.wanted.sort or ["sqnr_db", *_output_metrics(report)][-1]
    layers = grouped(report.results, lambda result: folded(result.row["name"]))
    by_case = grouped(report.rows, case_label)
    cases, tensor_count = list(by_case), len({row["name"] for row in report.rows})
    worst = [
        row
        for rows in by_case.values()
        for row in sorted_rows(rows, key)[: max(1, 3 // len(report.totals))]
        if row.get(key) is not None
    ][:4]
    footer = _footer(report, "--tensor NAME shows one.")
    every_case = len(report.rows) == len(cases) * tensor_count
    side_by_side = every_case and 1 < len(cases) <= 4
    below = len(screen.wrapped(footer)) + reserved + (2 + len(worst) if worst else 0)
    room = max(3, SCREEN_LINES - screen.lines - below - 2 - side_by_side)

    lines = [
        line
        for name, group in layers.items()
        for line in _layer_lines(report, name, group, side_by_side)
    ]
    hidden = len(lines) - room + 1 if len(lines) > room else 0
    if hidden or report.wanted.sort:
        ranked = sorted_rows([sorted_rows(line, key)[0] | {"line": line} for line in lines], key)
        lines = [row["line"] for row in ranked[: len(lines) - hidden]]
    screen.line()
    if side_by_side:
        _show_side_by_side(screen, report, lines, cases, metrics)
    else:
        _show_rows(screen, report, "layer", [line[0] for line in lines], ["tensor_count", *metrics])
    if hidden:
        screen.line(f"... and {hidden:,} more", "dim")
    if worst and (hidden or len(layers) < tensor_count):
        screen.line()
        _show_rows(
            screen, report, "worst" if key == "sqnr_db" else f"by {key}", worst, metrics, fit=True
        )
    screen.paragraph(footer, "dim")


def _layer_lines(
    report: StatsReport, pattern: str, results: list[CaseResult], side_by_side: bool
) -> list[list[Row]]:
    names = {result.row["name"] for result in results}
    name = pattern if len(names) > 1 else names.pop()
    by_case = grouped(results, lambda result: case_label(result.row)).values()
    rows = [
        pooled(group) | pooled_outputs(report, (r.case for r in group)) | {"name": name}
        for group in by_case
    ]
    return [rows] if side_by_side else [[row] for row in rows]


def _show_side_by_side(
    screen: Screen,
    report: StatsReport,
    lines: list[list[Row]],
    cases: list[str],
    metrics: list[str],
) -> None:
    shown = (
        metrics
        if report.wanted.metrics
        else [m for m in metrics if m != "block_sqnr_db"][: 1 + (len(cases) <= 2)]
    )
    columns = [(metric, case) for metric in shown for case in cases]
    body = []
    for line in lines:
        by_case = {case_label(row): row for row in line}
        count = max(row["tensor_count"] for row in line)
        figures = [metric_text(metric, by_case.get(case, {})) for metric, case in columns]
        body.append([line[0]["name"], f"{count:,}", *figures])
    headings = [
        ["", "", *(heading(metric) for metric, _ in columns)],
        ["layer", "n", *(case for _, case in columns)],
    ]
    screen.table(headings, body, drop=not report.wanted.metrics, narrow=True)


def _show_rows(
    screen: Screen,
    report: StatsReport,
    title: str,
    rows: Sequence[Row],
    keys: Sequence[str],
    whole_names: bool = False,
    fit: bool = False,
) -> None:
    several = len(report.totals) > 1
    screen.table(
        [
            [
                title,
                *["format"] * several,
                *("n" if k == "tensor_count" else heading(k) for k in keys),
            ]
        ],
        [[r["name"], *[case_label(r)] * several, *(metric_text(k, r) for k in keys)] for r in rows],
        left=1 + several,
        drop=fit or not report.wanted.metrics,
        whole_names=whole_names,
    )
