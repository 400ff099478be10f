"""A plan's trade-off between size and damage."""

from fpqcli.render.html.columns import column, compact
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row

_TRADED = [column(key) for key in ("bits_per_element", "total_bytes", "model_bytes", "damage")]


def tradeoff_of(report: CommandReport) -> list[Row] | None:
    """Returns the points of a plan's curve of damage against size, or None."""
    points = sorted(report.extra.get("tradeoff", ()), key=lambda point: point["bits_per_element"])
    return [
        {
            "bits": compact(point["bits_per_element"]),
            "damage": compact(point["damage"]),
            "chosen": point["chosen"],
            "figures": [*(c.figure(point) for c in _TRADED), *_relative(point, points[0])],
        }
        for point in points
    ] or None


def _relative(point: Row, smallest: Row) -> list[Row]:
    """Damage has no unit that a reader knows, so it means most beside another plan's."""
    if not smallest["damage"]:
        return []
    share = f"{point['damage'] / smallest['damage']:.1%}"
    return [{"heading": "damage against the smallest plan", "text": share}]
