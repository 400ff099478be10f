"""Turns the shares of each variant's KL divergence into rows, and into rules that spare layers."""

import glob
from collections import Counter
from collections.abc import Iterator, Sequence
from os.path import commonprefix

from fpqcli.engines.fusion import Fusions
from fpqcli.engines.roles import expert_block
from fpqcli.findings import Finding
from fpqcli.models.streaming.comparing import TokenFigures
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.results.rows import Row, grouped
from fpqcli.settings.globs import matches

#: The shares may miss the KL by this part of it. A KL under the least is only rounding.
_TOLERANCE, _LEAST_KL = 0.1, 1e-5
_MOST_RULES = 5


def explanation(
    original: StreamedModel,
    rows: Sequence[Row],
    outcomes: Sequence[TokenFigures],
    findings: list[Finding],
) -> dict[str, list[Row]]:
    """The report's `shares` and `rules`. It warns where the shares do not add up."""
    shares, rules = list[Row](), list[Row]()
    for row, outcome in zip(rows, outcomes, strict=True):
        if (kl := row["kl_mean"]) is None:
            continue
        own = [
            {"variant": row["variant"], "name": name, "part": part, "kl": total / row["tokens"]}
            for (name, part), total in outcome.shares.most_common()
        ]
        if (
            not abs((total := sum(share["kl"] for share in own)) - kl)
            <= _TOLERANCE * kl + _LEAST_KL
        ):
            message = (
                f"its shares add up to {total:.3g}, and its KL is {kl:.3g}. The text is short, the "
                "errors are too large to add up, or something other than its quantized layers was "
                "changed. Take the shares as a ranking only."
            )
            findings.append(Finding("shares-inexact", "warning", row["variant"], message))
        shares += own
        rules += _rules(original, own)
    return {"shares": shares, "rules": rules}


def _rules(original: StreamedModel, shares: Sequence[Row]) -> Iterator[Row]:
    """Layers that engines fuse share a rule, and so do a block's experts."""
    weights = {layer.name: layer.source.name for layer in original.linears}
    modules = {name: weight.removesuffix(".weight") for name, weight in weights.items()}
    fusions = Fusions(modules.values(), original.variant.checkpoint.family)
    by_layer = Counter[str]()
    for share in shares:
        by_layer[share["name"]] += share["kl"]

    def unit_of(name: str) -> str:
        return expert_block(weights[name]) or next(
            iter(fusions.fused_names(modules[name])), modules[name]
        )

    total, units = by_layer.total(), grouped(weights, unit_of).values()
    ranked = sorted(((sum(by_layer[name] for name in unit), unit) for unit in units), reverse=True)
    for kl, unit in (pair for pair in ranked[:_MOST_RULES] if min(pair[0], total) > 0):
        patterns = _patterns([weights[name] for name in unit], list(weights.values()))
        for match in patterns:
            figures = {"layers": len(unit) // len(patterns), "share": kl / total / len(patterns)}
            yield {"variant": shares[0]["variant"], "match": match, "format": "bfloat16", **figures}


def _patterns(names: Sequence[str], everything: Sequence[str]) -> list[str]:
    """One pattern for just these names, or else one for each."""
    if block := expert_block(names[0]):
        return [f"{glob.escape(block)}.*"]
    start = commonprefix(list(names))  # noqa: RUF071
    initials = "".join(sorted({name[len(start) :][:1] for name in names}))
    pattern = f"{glob.escape(start)}[{initials}]*.weight"
    is_exact = len(names) > 1 and sum(matches(pattern, name) for name in everything) == len(names)
    return [pattern] if is_exact else list(map(glob.escape, names))
