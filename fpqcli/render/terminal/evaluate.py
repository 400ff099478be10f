"""`fpq eval` on the terminal."""

from collections.abc import Sequence

from fpqcli.render.quality import noise_text, quality_table, sequences_text
from fpqcli.render.screen import Screen
from fpqcli.render.text import elided, number, printable
from fpqcli.render.verdicts import show_failures
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row

_SHOWN_BLOCKS, _SHOWN_TOKENS = 7, 3


def show_eval(screen: Screen, report: CommandReport, everything: bool, reserved: int) -> None:
    """Shows each variant's quality, and then where the damage arises in the worst one."""
    screen.title(report.source, sequences_text(report))
    screen.line()
    headings, *lines = quality_table(report.rows)
    screen.table([headings], lines)
    screen.paragraph(noise_text(report), "dim")
    _show_drift(screen, report, everything)
    ranked = sorted(report.rows, key=lambda row: -(row["kl_mean"] or 0))
    for name in (row["variant"] for row in ranked[: None if everything else 1]):
        screen.line()
        layers, tokens = (
            [r for r in report.extra[k] if r["variant"] == name] for k in ("layers", "worst_tokens")
        )
        _show_inputs(screen, name, [row for row in layers if row["kind"] == "linear"], everything)
        _show_tokens(screen, name, tokens[: None if everything else _SHOWN_TOKENS])
    show_failures(screen, report)


def _show_drift(screen: Screen, report: CommandReport, everything: bool) -> None:
    drift = {
        (r["variant"], r["block"]): r["sqnr_db"]
        for r in report.extra["layers"]
        if r["kind"] == "block"
    }
    blocks = sorted({block for _, block in drift})
    if not everything and len(blocks) > _SHOWN_BLOCKS:
        blocks = [
            blocks[n * (len(blocks) - 1) // (_SHOWN_BLOCKS - 1)] for n in range(_SHOWN_BLOCKS)
        ]
    lines = [
        [name, *("-" if (db := drift.get((name, n))) is None else f"{db:.1f}" for n in blocks)]
        for name in (row["variant"] for row in report.rows)
    ]
    screen.line()
    screen.table([["SQNR dB after block", *map(str, blocks)]], lines, drop=False)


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
