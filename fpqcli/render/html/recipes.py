"""The parts of the page that only a comparison of recipes has."""

from fpqcli.render.html.columns import Column
from fpqcli.render.quality import pasted, recipe_figure, recipe_table
from fpqcli.render.text import counted, printable
from fpqcli.results.metrics import TRAINING
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, grouped

_SHARE = "The part of the recipe's loss gap that this layer causes"
RECIPE_COLUMNS = {
    metric.name: Column(
        metric.name, metric.heading, "Error", metric.unit, metric.meaning, metric.better
    )
    for metric in TRAINING
} | {"share_pct": Column("share_pct", "share %", "Error", "percent", _SHARE, "lower")}
_ON_CARDS = ("loss_gap", "loss_gap_stderr", "grad_cosine", "summed_cosine", "noise_ratio")


def recipe_cards(report: CommandReport) -> list[Row]:
    """Returns a summary card for each recipe."""
    return [
        {
            "title": printable(row["recipe"]),
            "figures": [
                RECIPE_COLUMNS[key].figure(row) | {"text": recipe_figure(key, row)}
                for key in _ON_CARDS
            ],
        }
        for row in report.rows
    ]


def recipe_layers(report: CommandReport) -> list[Row]:
    """Returns a row for each layer under each recipe, in the form of a tensor's row."""
    return [
        {"name": row["name"], "format": row["recipe"], "orientation": "rowwise"}
        | {"share_pct": None if row["share"] is None else 100 * row["share"]}
        | {metric.name: row[metric.name] for metric in TRAINING}
        for row in report.extra["layers"]
    ]


def recipes_of(report: CommandReport) -> Row | None:
    """Returns the table of recipes, and the rules that keep each one's worst layers wide."""
    if report.rows_key != "recipes":
        return None
    heads = [
        {"heading": "recipe"},
        *(RECIPE_COLUMNS[metric.name].describe() for metric in TRAINING),
    ]
    rules = grouped(report.extra["rules"], lambda rule: rule["recipe"])
    return {
        "heads": heads,
        "rows": [list(map(printable, line)) for line in recipe_table(report.rows)[1:]],
        "rules": [
            {
                "title": (
                    f"{counted(len(own), 'layer')} with {sum(rule['share'] for rule in own):.0%} "
                    f"of {printable(name)}'s loss gap"
                ),
                "text": pasted(own),
            }
            for name, own in rules.items()
        ],
    }
