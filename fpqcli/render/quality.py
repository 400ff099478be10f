"""What the terminal and Markdown views of `fpq eval` share."""

from collections.abc import Sequence

from fpqcli.render.text import number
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
