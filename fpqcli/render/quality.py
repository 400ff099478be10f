"""What the views of `fpq eval` share."""

import shlex
from collections.abc import Sequence

from fpqcli.render.text import counted, number
from fpqcli.results.metrics import TRAINING
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row


def quality_table(rows: Sequence[Row]) -> list[list[str]]:
    """The headings, and then a line of text for each variant."""

    def fixed(value: float | None, digits: int) -> str:
        return number(value) if value is None or value >= 1e4 else f"{value:.{digits}f}"

    lines = [
        [
            row["variant"] + " weights" * row["weight_only"],
            fixed(row["bits_per_element"], 2),
            *(number(row["kl_mean"]), number(row["kl_stderr"], 2), number(row["kl_p99"])),
            fixed(row["top1_agreement_pct"], 1),
            *(fixed(row["perplexity"], 2), fixed(row["perplexity_ratio"], 3)),
        ]
        for row in rows
    ]
    return [["variant", "bits", "KL", "+-", "KL p99", "top-1 %", "perplexity", "ratio"], *lines]


def noise_text(report: CommandReport) -> str:
    """The original's perplexity and the noise floor, as a sentence."""
    perplexity, floor = report.rows[0]["reference_perplexity"], report.extra["noise_floor_kl"]
    return (
        f"The original's perplexity is {perplexity:,.2f}. In bf16 its own KL is {number(floor, 2)}."
    )


def sequences_text(report: CommandReport) -> str:
    """What was run, such as "16 sequences of 512 tokens, sampled"."""
    text = report.extra["text"]
    sampled = ", sampled" * (text["source"] == "sampled")
    return f"{counted(text['sequences'], 'sequence')} of {text['length']:,} tokens{sampled}"


def recipe_table(rows: Sequence[Row]) -> list[list[str]]:
    """The headings, and then a line of text for each recipe."""
    lines = [[row["recipe"], *(recipe_figure(m.name, row) for m in TRAINING)] for row in rows]
    return [["recipe", *(metric.heading for metric in TRAINING)], *lines]


def recipe_figure(key: str, row: Row) -> str:
    """One figure of a recipe, or of a layer under it."""
    if (value := row[key]) is not None and key.endswith(("cosine", "gain")):
        return f"{value:.3f}"
    return number(value, 2 if key == "loss_gap_stderr" else 3)


def rule_lines(rules: Sequence[Row]) -> list[str]:
    """Rules as flags that can be pasted into a shell."""
    flags = [f"  --rule {shlex.quote('{match}={format}'.format(**rule))}" for rule in rules]
    return [f"{flag} \\" for flag in flags[:-1]] + flags[-1:]
