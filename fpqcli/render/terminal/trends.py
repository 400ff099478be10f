"""Trends over the steps of a dump, on the terminal."""

from collections.abc import Sequence

from fpqcli.measuring.outliers.lines import OUTLIER_RATIO
from fpqcli.measuring.trends import TRENDED
from fpqcli.render.screen import Screen
from fpqcli.render.text import case_label, counted, heading, metric_text, number
from fpqcli.results.rows import Row, grouped

_LEVELS, _BARS = "_.-=*#", "▁▂▃▅▆█"
_SPARK_CELLS = 8
#: A spark line's height stands for at least this, so that noise does not look like a trend.
_LEAST_SPAN_DB = 1.0
_SAMPLED = "Here an input's amax is of all tokens. Other figures are of those kept."


def show_trends(screen: Screen, trends: Sequence[Row], room: int | None) -> None:
    """Shows how tensors changed over the steps, within `room` lines if that is given."""
    tensors = list(grouped(trends, lambda trend: (trend["name"], trend["rank"])).values())
    ranks = len({trend["rank"] for trend in trends}) > 1

    sampled = any(trend["sampled"] for trend in trends)
    room = room and max(1, room - sampled)

    def label(trend: Row) -> str:
        return f"{trend['name']} (rank {trend['rank']})" if ranks else str(trend["name"])

    hot = [group[0] for group in tensors if group[0]["hot_channels"]]
    hot.sort(key=lambda trend: -max(channel["rms_ratio"] for channel in trend["hot_channels"]))
    hot_count = len(hot) if room is None else min(len(hot), max(1, (room - 5) // 3))
    screen.line()
    if len(tensors) == 1:
        _show_steps(screen, trends)
    else:
        shown = sorted(trends, key=_change_db)[: room and max(2, room - hot_count - 5)]
        steps = sorted({step for trend in trends for step in trend["steps"]})
        screen.line(f"From step {steps[0]:,} to step {steps[-1]:,}, largest fall first", "bold")
        screen.table(
            [["tensor", "format", "trend", heading("sqnr_db"), "amax"]],
            [[label(t), case_label(t), _spark(screen, t["sqnr_db"]), *_ends(t)] for t in shown],
            left=3,
            whole_names=room is None,
            narrow=True,
        )
    if sampled:
        screen.line(_SAMPLED, "dim")
    screen.line()
    if not hot:
        screen.line(f"No channel has {OUTLIER_RATIO:g}x the median RMS in most steps.", "dim")
        return
    limit = 3 if room and len(tensors) > 1 else 12
    screen.line(f"Channels that stay hot in {counted(len(hot), 'tensor')}, by median RMS", "bold")
    if len(tensors) == 1:
        screen.paragraph(_channels(hot[0], limit), indent="  ")
    else:
        rows = [[label(trend), _channels(trend, limit)] for trend in hot[:hot_count]]
        screen.table([], rows, left=2, whole_names=room is None)


def _show_steps(screen: Screen, trends: Sequence[Row]) -> None:
    columns = [("amax", trends[0]), *((key, trend) for key in TRENDED[1:] for trend in trends)]

    def cell(key: str, trend: Row, step: int) -> str:
        return metric_text(key, {key: dict(zip(trend["steps"], trend[key], strict=True)).get(step)})

    steps = sorted({step for trend in trends for step in trend["steps"]})
    screen.table(
        [
            ["", *(heading(key) for key, _ in columns)],
            ["step", "", *(case_label(trend) for _, trend in columns[1:])],
        ],
        [[f"{step:,}", *(cell(key, trend, step) for key, trend in columns)] for step in steps],
    )


def _change_db(trend: Row) -> float:
    known: list[float] = [value for value in trend["sqnr_db"] if value is not None]
    return known[-1] - known[0] if known else 0.0


def _ends(trend: Row) -> tuple[str, str]:
    first, last = ("-" if v is None else f"{v:.1f}" for v in (trend["sqnr_db"][n] for n in (0, -1)))
    return f"{first} > {last}", f"{number(trend['amax'][0])} > {number(trend['amax'][-1])}"


def _spark(screen: Screen, values: Sequence[float | None]) -> str:
    """Where several steps share a cell, it shows the lowest."""
    known = [value for value in values if value is not None]
    count, marks = min(len(known), _SPARK_CELLS), _BARS if screen.draws else _LEVELS
    lows = [
        min(known[n * len(known) // count : (n + 1) * len(known) // count]) for n in range(count)
    ]
    if not lows:
        return ""
    span = max(max(lows) - min(lows), _LEAST_SPAN_DB)
    return "".join(marks[-1 - round((max(lows) - low) / span * (len(marks) - 1))] for low in lows)


def _channels(trend: Row, limit: int) -> str:
    channels = trend["hot_channels"]
    listed = ", ".join(f"{c['index']} ({c['rms_ratio']:,.0f}x)" for c in channels[:limit])
    return listed + ", ..." * (len(channels) > limit)
