"""Markdown for a job summary or a review comment. Users' text appears only as code."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from fpqcli.measuring.report import StatsReport
from fpqcli.render.notes import finding_groups, group_text, skipped_summary
from fpqcli.render.quality import noise_text, quality_table, recipe_table, served_text
from fpqcli.render.text import case_label, heading, metric_text, printable, wrapped
from fpqcli.render.verdicts import (
    baseline_advice,
    gate_metrics,
    not_checked_text,
    row_noun,
    verdict_text,
)
from fpqcli.results.report import CommandReport
from fpqcli.results.verdict import Failure

#: With these, a page fits in a comment on GitHub, which takes 65,536 characters.
_MAX_FAILURES = 50
_MAX_GROUPS = 20
_WIDTH = 100


def write_report(stream: TextIO, report: CommandReport) -> None:
    """Writes the verdict of `check` or `lint`, short enough for a comment on GitHub."""
    verdict = verdict_text(report).removesuffix(".") if report.verdict else "no limit"
    title = f"## fpq {report.command}: {verdict}"
    gaps = not_checked_text(report)
    sections = [
        [title],
        [_code(report.source)],
        _fenced("text", wrapped(gaps, _WIDTH, "  ") if gaps else []),
        *_sections(report),
    ]
    stream.write("\n\n".join("\n".join(lines) for lines in sections if lines) + "\n")


def _sections(report: CommandReport) -> Iterator[list[str]]:
    figured = [failure for failure in report.failures if failure.metric]
    if shown := figured[:_MAX_FAILURES]:
        headings = [
            row_noun(report).capitalize(),
            "Format",
            "Metric",
            "Baseline",
            "Limit",
            "Now",
        ]
        yield _table(headings, map(_failure_cells, shown), 3)
        yield _more(len(figured) - len(shown))
    tabled = {failure.finding for failure in figured}
    groups = finding_groups(finding for finding in report.findings if finding not in tabled)
    texts = (f"{g[0].severity} {g[0].code}: {group_text(g)}" for g in groups[:_MAX_GROUPS])
    yield _fenced("text", [line for text in texts for line in wrapped(text, _WIDTH, "  ")])
    yield _more(len(groups) - _MAX_GROUPS)
    if shown:
        yield ["To see where:"]
        yield _fenced("sh", list(dict.fromkeys(f.command for f in shown if f.command)))

    if advice := baseline_advice(report):
        yield [advice]
    if isinstance(report, StatsReport) and report.totals:
        usual = gate_metrics(report) if report.command == "check" else ["total_bytes"]
        keys = ["tensor_count", *usual]
        rows = ([_cell(case_label(r)), *(metric_text(k, r) for k in keys)] for r in report.totals)
        yield _table(["Total", "tensors", *map(heading, usual)], rows, 1)
    if report.command == "eval":
        is_training = report.rows_key == "recipes"
        headings, *lines = (recipe_table if is_training else quality_table)(report.rows)
        left = 1 if is_training else 3
        yield _table(headings, ([*map(_cell, line[:left]), *line[left:]] for line in lines), left)
        yield [] if is_training else [f"{noise_text(report)} {served_text(report)}".strip()]
    if report.skipped:
        yield [skipped_summary(report.skipped)]


def _failure_cells(failure: Failure) -> list[str]:
    def cell(value: float | None) -> str:
        return "" if value is None else "lossless" if value == math.inf else f"{value:.8g}"

    way = " columnwise" * (failure.orientation == "columnwise")
    return [
        _cell(failure.name or ""),
        _cell(failure.format + way) if failure.format else "",
        _cell(failure.metric or ""),
        *map(cell, (failure.baseline, failure.limit, failure.value)),
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> list[str]:
    rule = ["---" if n < left else "---:" for n in range(len(headings))]
    return [f"| {' | '.join(cells)} |" for cells in (headings, rule, *rows)]


def _more(count: int) -> list[str]:
    return [f"And {count:,} more, which the JSON report lists."] if count > 0 else []


def _fenced(language: str, lines: list[str]) -> list[str]:
    fence = _backticks("\n".join(lines), 3)
    return [fence + language, *map(printable, lines), fence] if lines else []


def _cell(text: str) -> str:
    return _code(text).replace("|", "\\|")


def _code(text: str) -> str:
    fence, space = _backticks(text, 1), " " * ("`" in text or not text or text != text.strip())
    return f"{fence}{space}{printable(text)}{space}{fence}"


def _backticks(text: str, least: int) -> str:
    """More than any run of them in the text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
