"""The parts of the page that only `fpq diff` has."""

from collections import Counter
from dataclasses import replace

from fpqcli.render.html.columns import Column, column
from fpqcli.render.text import counted, printable
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row

STATUSES = {"same": "same", "changed": "changed", "only-a": "only in A", "only-b": "only in B"}
#: A larger block shows this many codes, around the first that differs.
_MAX_CODES = 32


def _share_column(part: str) -> Column:
    meaning = f"The share of {part} that differ from the other side's, or from the recipe's"
    return Column(f"{part}_differ_pct", f"{part} differ %", "Error", "percent", meaning, "lower")


#: The columns that mean something else in a diff, or that only a diff has.
DIFF_COLUMNS = {
    c.key: c
    for c in (
        replace(column("format"), heading="format in A"),
        replace(column("other_format"), heading="format in B"),
        replace(column("sqnr_db"), meaning="How close the sides are. Every 6 dB halves the gap"),
        *map(_share_column, ("codes", "scales")),
    )
}


def diff_cards(report: CommandReport) -> list[Row]:
    """Returns a card that counts the tensors by status, and one that counts them by recipe."""
    counts = {STATUSES[total["status"]]: total["tensor_count"] for total in report.totals}
    differing = {"differ": len(report.rows) - counts["same"]} | counts
    recipes = Counter(
        f"{'have the bytes of' if row['first_block'] is None else 'come closest to'} {recipe}"
        for row in report.rows
        if (recipe := row["recipe"])
    )
    cards = [_card("Values", len(report.rows), differing)]
    return cards + [_card("Recipes", recipes.total(), dict(recipes.most_common()))] * bool(recipes)


def _card(title: str, total: int, counts: dict[str, int]) -> Row:
    figures = [{"heading": what, "text": f"{count:,}"} for what, count in counts.items()]
    return {"title": title, "count": counted(total, "tensor"), "figures": figures}


def first_difference(row: Row) -> Row | None:
    """Returns the scale and the codes on each side of the first block that differs, if any does."""
    if not (sides := row["first_block_bytes"]):
        return None
    pairs = list(zip(*(side["codes"] for side in sides.values()), strict=True))
    first = next((n for n, (a, b) in enumerate(pairs) if a != b), 0)
    shown = range(len(pairs))[first - first % _MAX_CODES :][:_MAX_CODES]
    digits = 1 if any("fp4" in row[key] for key in ("format", "other_format")) else 2
    return {
        "index": row["first_block"],
        "size": len(pairs),
        "offsets": list(map(str, shown)),
        "sides": [
            {
                "label": printable(row["recipe"] if name == "recipe" else name.upper()),
                "scale": _scale_text(side),
                "tensorScale": side["tensor_scale"] and f"{side['tensor_scale']:.9g}",
                "values": [f"{side['values'][n]:.4g}" for n in shown],
                "codes": [f"0x{side['codes'][n]:0{digits}x}" for n in shown],
            }
            for name, side in sorted(sides.items())
        ],
    }


def _scale_text(side: Row) -> str:
    byte = "" if side["scale_code"] is None else f" (0x{side['scale_code']:02x})"
    return f"{side['scale_inv']:.9g}{byte}"
