"""Lines: a plan's trade-off, and the trends of a dump's tensors over its steps."""

import math

from fpqcli.measuring.trends import TRENDED
from fpqcli.render.html.columns import column, compact
from fpqcli.render.text import case_label, number, printable
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, grouped

#: The most points that all of the lines together may have.
MAX_TREND_POINTS = 100_000
_MAX_HOT_CHANNELS = 24
_TRENDING = [column(key) for key in TRENDED]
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


def trends_of(report: CommandReport) -> Row | None:
    """Returns each tensor's lines over the steps, starting with the one whose amax grew most."""
    by_name = grouped(report.extra.get("trends", ()), lambda trend: trend["name"])
    growth = {name: max(map(_growth, lines)) for name, lines in by_name.items()}
    tensors: list[Row] = []
    points = 0
    for name in sorted(by_name, key=lambda name: -growth[name]):
        lines = by_name[name]
        if (points := points + sum(len(t["steps"]) for t in lines)) > MAX_TREND_POINTS and tensors:
            break
        tensors.append(
            {
                "name": printable(name),
                "growth": f"{number(growth[name])}x" if 0 <= growth[name] < math.inf else "-",
                "lines": list(map(_line, lines)),
                "hot": [_hot(group[0]) for group in grouped(lines, lambda t: t["rank"]).values()],
            }
        )
    if not tensors:
        return None
    return {
        "count": len(by_name),
        "columns": [c.describe() for c in _TRENDING],
        "tensors": tensors,
        "sampled": any(trend["sampled"] for trend in report.extra["trends"]),
    }


def _growth(trend: Row) -> float:
    """The last amax over the first, or -1 if there is no such ratio."""
    first, last = trend["amax"][0], trend["amax"][-1]
    return float(last / first) if first and last is not None else -1.0


def _line(trend: Row) -> Row:
    return {
        "case": printable(case_label(trend)),
        "rank": trend["rank"],
        "steps": trend["steps"],
        "values": {c.key: list(map(compact, trend[c.key])) for c in _TRENDING},
        "text": {c.key: [c.text({c.key: value}) for value in trend[c.key]] for c in _TRENDING},
    }


def _hot(trend: Row) -> Row:
    channels = trend["hot_channels"]
    return {
        "rank": trend["rank"],
        "steps": len(trend["steps"]),
        "count": len(channels),
        "channels": [
            [c["index"], c["steps"], number(c["rms_ratio"])] for c in channels[:_MAX_HOT_CHANNELS]
        ],
    }
