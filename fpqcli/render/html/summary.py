"""The top of the page: what was looked at, the verdict, and the totals."""

from collections import Counter

from fpqcli.render.html.columns import column, columns_of, leading
from fpqcli.render.html.context import title_of
from fpqcli.render.html.differences import diff_cards
from fpqcli.render.html.listing import Listing, failed
from fpqcli.render.html.quality import run_facts, variant_cards
from fpqcli.render.html.recipes import recipe_cards
from fpqcli.render.text import OVERALL, case_label, counted, large_count, printable
from fpqcli.render.verdicts import not_checked_text, row_noun, verdict_text
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row

#: With more totals than this, the page shows only their table and no cards.
_MAX_CARDS = 4


def heading_of(report: CommandReport, listing: Listing) -> Row:
    """Returns the page's heading: the source, its size and the verdict."""
    elements = sum(listing.rows[group[0]].get("numel") or 0 for group in listing.by_name.values())
    facts = [counted(len(listing.by_name), _noun(report))]
    facts += [f"{large_count(elements)} elements"] * bool(elements)
    if run := report.extra.get("run"):
        span = f"steps {run['first_step']:,} to {run['last_step']:,}"
        facts[1:] = [span, f"{run['step_count']:,} watched", counted(run["ranks"], "rank")]
    if report.command == "eval":
        facts = run_facts(report)
    passed = report.verdict and report.verdict.passed
    return {
        "command": report.command,
        "source": title_of(report),
        "facts": facts + [f"{report.backend} kernels"] * bool(report.backend),
        "passed": passed,
        "verdict": None if passed is None else "Passed" if passed else "Failed",
        "because": None if passed is None else _because(report, listing),
    }


def _because(report: CommandReport, listing: Listing) -> str:
    if report.command == "diff" and not report.failures:
        return verdict_text(report).removeprefix("PASSED: ").capitalize()
    failing = {row["name"] for row in listing.rows if failed(row)}
    failing |= {f.name for f in report.findings if f.severity == "error" and f.name}
    counts = Counter(finding.severity for finding in report.findings)
    errors = counted(counts["error"], "error") if counts["error"] else "No errors"
    where = f" in {counted(len(failing), _noun(report))}" if failing else ""
    named = all(f.name for f in report.findings if f.severity == "error")
    warnings = f", {counted(counts['warning'], 'warning')}" if counts["warning"] else ""
    return f"{errors}{where * named}{warnings}. {not_checked_text(report)}".strip()


def total_rows(report: CommandReport) -> list[Row]:
    """Returns a total for each format, and an overall one if tensors differ in format."""
    overall = report.extra.get("overall", ())
    return [*report.totals, *(row | {"format": OVERALL} for row in overall)]


def compares_formats(report: CommandReport) -> bool:
    """Whether the page should compare formats with each other.

    A plan's page does not. It gives the finer format to the hardest layers, so that format would
    look worse than it is. A diff compares two checkpoints instead, and an eval its variants.
    """
    return report.command not in ("plan", "diff", "eval")


def totals_of(report: CommandReport, listing: Listing) -> Row:
    """Returns the table of totals."""
    rows = total_rows(report) if compares_formats(report) else []
    columns = columns_of(rows)
    asked = [c.key for c in listing.figures]
    shown = [c for c in leading(columns, asked, 7) if c.key not in ("name", "shape")]
    shown[1:1] = [columns[key] for key in ("tensor_count", "numel") if key in columns]
    return {
        "columns": [c.describe() for c in shown],
        "rows": [[_total_label(row), *(c.text(row) for c in shown[1:])] for row in rows],
    }


def _total_label(total: Row) -> str:
    return ", ".join(filter(None, [printable(total.get("role", "")), column("format").text(total)]))


def cards_of(report: CommandReport, listing: Listing) -> list[Row]:
    """Returns a summary card for each total, or none if there are too many totals."""
    if report.command == "diff":
        return diff_cards(report)
    if report.command == "eval":
        cards = variant_cards if report.rows_key == "models" else recipe_cards
        return cards(report) if len(report.rows) <= _MAX_CARDS else []
    if "run" in report.extra:  # A log's totals are by role, and what changed matters more.
        return []
    rows = total_rows(report)
    return [_card(row, listing, _noun(report)) for row in rows if len(rows) <= _MAX_CARDS]


def _card(total: Row, listing: Listing, noun: str) -> Row:
    figures = [c for c in listing.figures if c.better and c.value(total) is not None][:3]
    sizes = [column(key) for key in ("total_bytes", "bits_per_element") if total.get(key)]
    # Decibels and bytes mean something by themselves, where damage needs another to compare with.
    shown = [*figures, *sizes]
    lead = sorted(shown, key=lambda c: (c.unit != "dB", c.unit != "bytes"))[:1]
    card: Row = {
        "title": column("format").text(total),
        "count": counted(total["tensor_count"], noun),
        "figures": [c.figure(total) for c in dict.fromkeys([*lead, *shown])],
    }
    numbers = listing.by_case.get(case_label(total), [])
    ranking = next((c for c in (*lead, *figures) if c in figures), None)
    if len(numbers) > 1 and ranking and (ranked := listing.ranked(numbers, ranking)):
        figure = ranking.figure(listing.rows[ranked[0]])
        card["worst"] = {"position": listing.position(ranked[0])} | figure
    if spoilt := sum(bool(listing.rows[n].get("nonfinite")) for n in numbers):
        card["caveat"] = f"NaN or Inf in {counted(spoilt, noun)}: these figures count them as zero."
    return card


def _noun(report: CommandReport) -> str:
    return "layer" if report.command == "plan" else row_noun(report)
