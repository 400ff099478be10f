"""`fpq eval` on the terminal."""

from collections.abc import Sequence

from fpqcli.render.quality import (
    comparison_texts,
    drift_text,
    noise_text,
    quality_table,
    rule_lines,
    sequences_text,
    served_text,
    shares_text,
    sparing_text,
)
from fpqcli.render.screen import Screen
from fpqcli.render.text import elided, number, printable
from fpqcli.render.verdicts import show_failures
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import ON_BLACKWELL, SERVED, Row, grouped

_MAIN_COLUMNS, _SHOWN_TOKENS = 6, 3


def show_eval(screen: Screen, report: CommandReport, everything: bool, reserved: int) -> None:
    """Shows each variant's quality, and then where the damage arises in the worst one."""
    screen.title(report.source, sequences_text(report))
    screen.line()
    grid = quality_table(report.rows)
    screen.table(
        [grid[0][:_MAIN_COLUMNS]], [line[:_MAIN_COLUMNS] for line in grid[1:]], left=3, drop=False
    )
    screen.line()
    headings, *lines = ([line[0], *line[_MAIN_COLUMNS:]] for line in grid)
    screen.table([headings], lines)
    screen.paragraph(" ".join([served_text(report), *comparison_texts(report)]).strip())
    screen.paragraph(noise_text(report), "dim")
    own = [row for row in report.rows if row["variant"] != SERVED]
    is_explained = "shares" in report.extra
    if everything or any(row["kv_cache"] for row in own):
        _show_positions(screen, report.extra["positions"])
    if everything:
        _show_drift(screen, report)
    ranked = sorted(
        own, key=lambda row: (row["variant"].endswith(ON_BLACKWELL), -(row["kl_mean"] or 0))
    )
    for name in (row["variant"] for row in ranked[: None if everything else 1]):
        screen.line()
        layers, tokens, shares, rules = (
            [r for r in report.extra.get(key, ()) if r["variant"] == name]
            for key in ("layers", "worst_tokens", "shares", "rules")
        )
        if everything or not is_explained:
            screen.paragraph(drift_text(name, layers), indent="  ")
            _show_inputs(
                screen, name, [row for row in layers if row["kind"] == "linear"], everything
            )
            _show_tokens(screen, name, tokens[: None if everything else _SHOWN_TOKENS])
        _show_shares(
            screen, name, shares[: None if everything else _SHOWN_TOKENS], shares_text(name, shares)
        )
        if rules:
            screen.paragraph(sparing_text(name, rules))
            for line in rule_lines(rules):
                screen.line(line)
    show_failures(screen, report)


def _show_positions(screen: Screen, positions: Sequence[Row]) -> None:
    by_variant = grouped(positions, lambda row: row["variant"])
    for spans in list(by_variant.values())[:1]:
        lines = [
            [name, *(number(row["kl_mean"], 2) for row in own)] for name, own in by_variant.items()
        ]
        screen.line()
        screen.table(
            [["KL up to token", *(f"{row['last'] + 1:,}" for row in spans)]], lines, drop=False
        )


def _show_drift(screen: Screen, report: CommandReport) -> None:
    blocks = (row for row in report.extra["layers"] if row["kind"] == "block")
    by_variant = grouped(blocks, lambda row: row["variant"])
    lines = [
        [name, *("-" if row["sqnr_db"] is None else f"{row['sqnr_db']:.1f}" for row in own)]
        for name, own in by_variant.items()
    ]
    numbers = (str(row["block"]) for row in next(iter(by_variant.values())))
    screen.line()
    screen.table([["SQNR dB after block", *numbers]], lines, drop=False)


def _show_shares(screen: Screen, name: str, shares: Sequence[Row], summary: str) -> None:
    screen.paragraph(summary)
    if lines := [[row["name"], row["part"], number(row["kl"])] for row in shares]:
        screen.table([[f"largest shares of {name}", "part", "KL"]], lines, left=2, whole_names=True)


def _show_inputs(screen: Screen, name: str, layers: Sequence[Row], everything: bool) -> None:
    if everything and layers:
        lines = [
            [r["name"], number(r["input_overflow_pct"]), number(r["input_underflow_pct"])]
            for r in layers
        ]
        screen.table([[f"inputs of {name}", "over %", "under %"]], lines, whole_names=True)
        return
    for verb, key in (("clips", "input_overflow_pct"), ("flushes", "input_underflow_pct")):
        worst = max(layers, key=lambda row: row[key], default=None)
        if worst and worst[key]:
            screen.paragraph(
                f"{name} {verb} most in {worst['name']}: {number(worst[key])}% of inputs.",
                indent="  ",
            )


def _show_tokens(screen: Screen, name: str, tokens: Sequence[Row]) -> None:
    lines = [
        [
            _ending(printable(row["context"]), screen.width - 44),
            *(elided(repr(row[key]), 16) for key in ("reference_token", "variant_token")),
            number(row["kl"]),
        ]
        for row in tokens
    ]
    if lines:
        screen.table(
            [[f"worst tokens of {name}, after", "original", "variant", "KL"]], lines, left=3
        )


def _ending(text: str, width: int) -> str:
    return text if len(text) <= width else f"...{text[3 - max(width, 8) :]}"
