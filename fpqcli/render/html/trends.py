"""What changed over the steps of a dump or a training run, and each tensor's lines over them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from fpqcli.measuring.changes import OF_NO_FORMAT, SIGNALS
from fpqcli.measuring.trends import TRENDED
from fpqcli.measuring.watch_log.files import PRODUCT_ROLES
from fpqcli.render.html.columns import column, compact
from fpqcli.render.text import LOG_WORDS, case_label, number, printable
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, grouped, tensor_name

#: The most points that all of the lines together may have.
MAX_TREND_POINTS = 100_000
MAX_CHANGES = 200
_MAX_HOT_CHANNELS, _MAX_SCALARS, _MAX_SCALAR_POINTS = 24, 12, 2000
_OF_PRODUCTS = ("sqnr_db", "gain")
_COLUMNS = {key: column(key) for key in SIGNALS}

_SAMPLED_DUMP = "Here an input's amax is of all tokens. Other figures are of those kept."
_SAMPLED_LOG = "A large product is measured on some of its rows and columns."


def changes_of(report: CommandReport) -> Row | None:
    """Returns the ranking of what got worse, or None if the report has no steps to compare."""
    if (changes := report.extra.get("changes")) is None:
        return None
    return {
        "count": len(changes),
        "alarms": sum(change["alarm"] for change in changes),
        "isOneStep": report.extra.get("run", {}).get("step_count") == 1,
        "words": LOG_WORDS if "run" in report.extra else None,
        "rows": list(map(_change, changes[:MAX_CHANGES])),
    }


def _change(change: Row) -> Row:
    figure = _COLUMNS[change["metric"]]
    before, after = (figure.text({figure.key: change[key]}) for key in ("before", "after"))
    others = (f"{o['signal']}{_role_of(o, change)}" for o in change["others"])
    return {key: change[key] for key in ("signal", "step", "alarm", "rank")} | {
        "name": printable(tensor_name(change)),
        "case": "" if change["metric"] in OF_NO_FORMAT else printable(case_label(change)),
        "figures": f"{figure.heading} {before} \u2192 {after}",
        "hot": [f"{c['index']} ({c['rms_ratio']:,.0f}x)" for c in change["hot_channels"]],
        "token": change["loud_token"] and f"one loud token ({change['loud_token']:,.0f}x)",
        "others": list(map(printable, others)),
    }


def _role_of(other: Row, change: Row) -> str:
    return "" if other["role"] == change["role"] else f" in {other['role']}"


def trends_of(report: CommandReport) -> Row | None:
    """Returns each tensor's lines over the steps, in the order of the ranking of changes."""
    if not (trends := report.extra.get("trends")):
        return None
    changes = grouped(report.extra["changes"], tensor_name)
    if run := report.extra.get("run"):  # A log's are in order already, and are built on demand.
        counts = Counter(map(tensor_name, report.rows))
    else:
        places = {name: n for n, name in enumerate(changes)}
        trends = sorted(trends, key=lambda t: (places.get(t["name"], len(places)), -_growth(t)))
        counts = Counter(map(tensor_name, trends))
    held = list(_within_room(trends, counts))
    is_sampled = any(line["sampled"] for lines in held for line in lines)
    notes = [_SAMPLED_LOG if run else _SAMPLED_DUMP] * is_sampled
    if run and run["steps_per_point"] > 1:
        notes.append(f"Each point is the worst of {run['steps_per_point']:,} watched steps.")
    return {
        "count": len(counts),
        "columns": {key: c.describe() for key, c in _COLUMNS.items()},
        "tensors": [_tensor(lines, changes.get(tensor_name(lines[0]), [])) for lines in held],
        "notes": notes,
        "scalars": list(map(_scalar, report.extra.get("scalars", [])[:_MAX_SCALARS])),
    }


def _scalar(scalar: Row) -> Row:
    """A number that the job recorded, as the one line of a chart."""
    stride = -(-len(scalar["steps"]) // _MAX_SCALAR_POINTS)
    steps, values = scalar["steps"][::stride], scalar["values"][::stride]
    line = {"rank": None, "steps": steps, "values": {"recorded": list(map(compact, values))}}
    line["text"] = {"recorded": ["NaN" if value is None else number(value) for value in values]}
    return {"heading": printable(scalar["name"]), "line": line}


def _within_room(trends: Sequence[Row], counts: Mapping[str, int]) -> Iterator[list[Row]]:
    """Yields all the lines of one tensor at a time, until the page has no room for more."""
    partial: dict[str, list[Row]] = {}
    points, has_any = 0, False
    for trend in trends:
        if (points := points + len(trend["steps"])) > MAX_TREND_POINTS and has_any:
            return
        partial.setdefault(name := tensor_name(trend), []).append(trend)
        if len(partial[name]) == counts[name]:
            has_any = True
            yield partial.pop(name)


def _tensor(lines: Sequence[Row], changes: Sequence[Row]) -> Row:
    """The figures that changed come first, each with the step at which it began to."""
    role = lines[0].get("role")
    began: dict[str, int] = {}
    for change in (own for lead in changes for own in (lead, *lead["others"])):
        if change["role"] == role:
            began.setdefault(change["metric"], change["step"])
    keys = list(dict.fromkeys([*began, *(_OF_PRODUCTS if role in PRODUCT_ROLES else TRENDED)]))
    return {
        "name": printable(tensor_name(lines[0])),
        "signal": changes[0]["signal"] if changes else "",
        "growth": f"amax {number(growth)}x" if (growth := max(map(_growth, lines))) >= 0 else "",
        "alarm": any(change["alarm"] for change in changes),
        "keys": keys,
        "began": began,
        "lines": [_line(trend, keys) for trend in lines],
        "hot": [
            _hot(group[0])
            for group in grouped(lines, lambda trend: trend["rank"]).values()
            if role not in PRODUCT_ROLES
        ],
    }


def _growth(trend: Row) -> float:
    """The last amax over the first, or -1 if there is no such ratio."""
    first, last = trend["amax"][0], trend["amax"][-1]
    return float(last / first) if first and last is not None else -1.0


def _line(trend: Row, keys: Sequence[str]) -> Row:
    return {
        "case": printable(case_label(trend)),
        "rank": trend["rank"],
        "steps": trend["steps"],
        "values": {key: list(map(compact, trend[key])) for key in keys},
        "text": {key: [_COLUMNS[key].text({key: value}) for value in trend[key]] for key in keys},
    }


def _hot(trend: Row) -> Row:
    channels = trend["hot_channels"]
    return {
        "rank": trend["rank"],
        "count": len(channels),
        "channels": [
            [c["index"], c["steps"], number(c["rms_ratio"])] for c in channels[:_MAX_HOT_CHANNELS]
        ],
    }
