"""What the views of `fpq eval` share."""

import shlex
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from fpqcli.render.text import byte_size, counted, number, printable
from fpqcli.results.metrics import TRAINING
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import SERVED, Row

_PARTS = {"weight": "weights", "input": "inputs", "kv_cache": "the KV cache"}
_WORST_LAYERS = 10


def quality_table(rows: Sequence[Row]) -> list[list[str]]:
    """The headings, and then a line of text for each variant. The first three are words."""

    def fixed(value: float | None, digits: int) -> str:
        return number(value) if value is None or value >= 1e4 else f"{value:.{digits}f}"

    lines = [
        [
            *(row["variant"], quantized_text(row), row["method"] or "-"),
            "-" if row["model_bytes"] is None else byte_size(row["model_bytes"]),
            *(number(row["kl_mean"]), number(row["kl_stderr"], 2)),
            fixed(row["top1_agreement_pct"], 1),
            *(fixed(row["perplexity"], 2), fixed(row["perplexity_ratio"], 3)),
            *(number(row["kl_p99"]), fixed(row["bits_per_element"], 2)),
        ]
        for row in rows
    ]
    headings = [
        "variant",
        "quantized",
        "method",
        "size",
        "KL",
        "+-",
        "top-1 %",
        "perplexity",
        "ratio",
        "KL p99",
        "bits",
    ]
    return [headings, *lines]


def quantized_text(row: Row) -> str:
    """What a variant quantizes, such as "weights, inputs, fp8 KV"."""
    if row["variant"] == SERVED:
        return "as served"
    parts = ["weights"] * (row["bits_per_element"] not in (16, 32)) + ["inputs"] * (
        not row["weight_only"]
    )
    parts += [f"{row['kv_cache']} KV"] * bool(row["kv_cache"])
    return "weights only" if parts == ["weights"] else ", ".join(parts) or "nothing"


def comparison_texts(report: CommandReport) -> list[str]:
    """Holds each variant against the next better one, token by token."""
    pairs = {frozenset((p["a"], p["b"])): p for p in report.extra["comparisons"]}
    ranked = sorted(
        (r for r in report.rows if r["kl_mean"] is not None and r["variant"] != SERVED),
        key=lambda r: r["kl_mean"],
    )
    return [
        f"{worse} is {number(abs(pair['kl_difference']))} +- {number(pair['stderr'], 2)} "
        f"worse than {better}."
        for better, worse in pairwise(row["variant"] for row in ranked)
        if (pair := pairs[frozenset((better, worse))])["distinguishable"]
    ]


def served_text(report: CommandReport) -> str:
    """What the served row is to be read beside, and what that shows. It is empty with no server."""
    if (server := report.extra.get("server")) is None or server["stored_kl_mean"] is None:
        return ""
    text = (
        f"served is on {report.rows[-1]['tokens']:,} tokens of its own, where the checkpoint "
        "has a KL of "
        f"{number(server['stored_kl_mean'])}. Plain rounding to its formats has "
        f"{number(server['simulated_kl_mean'])} on the text."
    )
    is_sound = not any(
        f.code in ("engine-differs", "checkpoint-differs", "served-closer", "changed-tokenizer")
        for f in report.findings
    )
    return text + " So the damage is the format's own." * is_sound


def drift_text(name: str, layers: Sequence[Row]) -> str:
    """Names the block after which a variant's hidden state falls furthest from the original's."""
    levels = [
        (r["block"], r["sqnr_db"])
        for r in layers
        if r["kind"] == "block" and r["sqnr_db"] is not None
    ]
    falls = [(before - now, block, before, now) for (_, before), (block, now) in pairwise(levels)]
    if not falls or max(falls)[0] <= 0:
        return ""
    _, block, before, now = max(falls)
    return (
        f"{name} drifts most in block {block}, where its SQNR falls from {before:.1f} to "
        f"{now:.1f} dB."
    )


def shares_text(name: str, shares: Sequence[Row]) -> str:
    """Says how much of a variant's KL comes from each part, and from its worst layers."""
    by_part, by_layer = Counter[str](), Counter[str]()
    for share in shares:
        by_part[_PARTS[share["part"]]] += share["kl"]
        by_layer[share["name"]] += share["kl"]
    if not (total := by_part.total()) > 0:
        return ""
    parts = ", ".join(f"{part} {kl / total:.0%}" for part, kl in by_part.most_common())
    worst = sum(kl for _, kl in by_layer.most_common(_WORST_LAYERS)) / total
    layers = f" Its {_WORST_LAYERS} worst layers, of {len(by_layer):,}, cause {worst:.0%}."
    return f"The KL of {name} comes from: {parts}." + layers * (len(by_layer) > _WORST_LAYERS)


def sparing_text(name: str, rules: Sequence[Row]) -> str:
    """Introduces the rules that keep a variant's worst layers in high precision."""
    layers, share = (sum(rule[key] for rule in rules) for key in ("layers", "share"))
    return (
        f"To spare {counted(layers, 'layer')} with {share:.0%} of the KL of {name}, quantize with:"
    )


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


def pasted(rules: Sequence[Row]) -> str:
    """The same as one text, for a page."""
    return "\n".join(printable(line.strip()) for line in rule_lines(rules))
