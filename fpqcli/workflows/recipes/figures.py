"""Turns the sums of a comparison into the rows of a report, and into rules."""

import glob
import math
from collections.abc import Iterator, Sequence

import numpy as np

from fpq_kernels.internal import Floats
from fpqcli.models.emulating.comparing import RecipeSums
from fpqcli.results.metrics import TRAINING
from fpqcli.results.rows import Row

#: Rules are offered for this many layers at most, and for none with less than this share.
_MOST_RULES, _LEAST_SHARE = 5, 0.01
#: Layers have shares only if their parts add up to this many times what chance would give.
_TIMES_CHANCE = 2


def recipe_row(recipe: str, sums: RecipeSums) -> Row:
    """The figures of the whole model. It has none if anything in it was NaN."""
    gaps = sums.losses[:, 1] - sums.losses[:, 0]
    row = {"recipe": recipe} | _figures(gaps, sums.products.sum(1), sums.summed.sum(0))
    return row | {"loss": float(sums.losses[:, 0].mean()), "batches": len(gaps)}


def layer_rows(recipe: str, names: Sequence[str], sums: RecipeSums) -> list[Row]:
    """The figures of each layer, with the largest share first.

    A layer's `loss_gap` is the part that it causes, and `share` is that over the sum of the parts.
    Parts below zero show how large chance is. If it could explain their sum, there are no shares,
    and the layer whose gradient is furthest off comes first.
    """
    parts = sums.shares.mean(0)
    total, chance = float(parts.sum()), math.sqrt(2 * np.square(parts[parts < 0]).sum())
    has_shares = total > _TIMES_CHANCE * chance
    rows: list[Row] = [
        {"recipe": recipe, "name": name}
        | _figures(sums.shares[:, n], sums.products[:, n], sums.summed[n])
        for n, name in enumerate(names)
    ]
    for row in rows:
        row["share"] = (
            row["loss_gap"] / total if has_shares and row["loss_gap"] is not None else None
        )
    return sorted(rows, key=lambda row: (-(row["share"] or 0), row["grad_cosine"] or 1))


def rule_rows(recipe: Row, layers: Sequence[Row]) -> Iterator[Row]:
    """Rules that keep wide the layers which cause most of a recipe's loss gap, if it has one."""
    for layer in layers[:_MOST_RULES] if (recipe["loss_gap"] or 0) > 0 else ():
        if layer["loss_gap"] and min(layer["loss_gap"], (layer["share"] or 0) - _LEAST_SHARE) > 0:
            match = "*".join(map(glob.escape, layer["name"].split("*")))
            yield {
                "recipe": recipe["recipe"],
                "match": match,
                "format": "bfloat16",
                "share": layer["share"],
            }


def _figures(gaps: Floats, products: Floats, summed: Floats) -> Row:
    """`products` has a row for each batch. It and `summed` hold g g, g e and e e."""
    row: Row = dict.fromkeys(metric.name for metric in TRAINING)
    if not all(np.isfinite(values).all() for values in (gaps, products, summed)):
        return row
    row["loss_gap"] = float(gaps.mean())
    if reached := [_alignment(sums) for sums in products if sums[0]]:
        row["grad_cosine"], row["grad_gain"] = np.mean(reached, 0).tolist()
    if summed[0]:
        row["summed_cosine"], row["summed_gain"] = _alignment(summed)
    if (count := len(gaps)) > 1:
        row["loss_gap_stderr"] = float(gaps.std(ddof=1)) / math.sqrt(count)
        between, _, added = (products.sum(0) - summed / count).tolist()
        # Batches that are all alike leave only the rounding of the sums.
        row["noise_ratio"] = (
            max(0.0, added) / between if between > 1e-6 * summed[0] / count else None
        )
    return row


def _alignment(sums: Floats) -> tuple[float, float]:
    """The cosine between g + e and g, and the length of g + e along g over that of g."""
    gg, ge, ee = sums.tolist()
    lengths = math.sqrt(gg * max(0.0, gg + 2 * ge + ee))
    return min(1.0, (gg + ge) / lengths) if lengths else 0.0, (gg + ge) / gg
