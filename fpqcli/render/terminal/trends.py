"""Trends over the steps of a dump, on the terminal."""

from collections.abc import Sequence

from fpq_kernels.internal import ceil_div
from fpqcli.measuring.changes import OF_NO_FORMAT
from fpqcli.measuring.outliers.lines import OUTLIER_RATIO
from fpqcli.measuring.trends import TRENDED
from fpqcli.render.screen import Screen
from fpqcli.render.text import case_label, counted, heading, metric_text, number
from fpqcli.results.rows import Row, grouped, tensor_name

_SAMPLED = "Here an input's amax is of all tokens. Other figures are of those kept."


def show_trends(
    screen: Screen, trends: Sequence[Row], changes: Sequence[Row], room: int | None
) -> None:
    """Shows how tensors changed over the steps, within `room` lines if that is given."""
    tensors = list(grouped(trends, lambda trend: (trend["name"], trend["rank"])).values())
    sampled = any(trend["sampled"] for trend in trends)
    room = room and max(1, room - sampled)
    hot = [group[0] for group in tensors if group[0]["hot_channels"]]
    hot.sort(key=lambda trend: -max(channel["rms_ratio"] for channel in trend["hot_channels"]))
    hot_count = len(hot) if room is None else min(len(hot), max(1, (room - 5) // 3))
    ranks = len({trend["rank"] for trend in trends}) > 1
    screen.line()
    if len(tensors) == 1:
        show_steps(screen, trends)
    else:
        steps = sorted({step for trend in trends for step in trend["steps"]})
        title = f"From step {steps[0]:,} to step {steps[-1]:,}"
        show_changes(screen, title, changes, room and max(2, room - hot_count - 5), ranks)
    if sampled:
        screen.line(_SAMPLED, "dim")
    screen.line()
    if not hot:
        screen.line(f"No channel has {OUTLIER_RATIO:g}x the median RMS in most steps.", "dim")
        return
    limit = 3 if room and len(tensors) > 1 else 12
    screen.line(f"Channels that stay hot in {counted(len(hot), 'tensor')}, by median RMS", "bold")
    if len(tensors) == 1:
        screen.paragraph(channels_text(hot[0], limit), indent="  ")
    else:
        rows = [[_label(trend, ranks), channels_text(trend, limit)] for trend in hot[:hot_count]]
        screen.table([], rows, left=2, whole_names=room is None)


def show_changes(
    screen: Screen, title: str, changes: Sequence[Row], room: int | None, ranks: bool = False
) -> None:
    """Lists what got worse, in `room` lines below the headings if that is given."""
    if not changes:
        screen.line(f"{title}, nothing got worse.", "bold")
        return
    screen.line(f"{title}, what changed most. ! marks an alarm", "bold")
    shown = changes[:room]
    rows = [
        [
            f"{'!' if change['alarm'] else ' '} {_label(change, ranks)}",
            change["signal"],
            f"{change['step']:,}",
            f"{number(change['before'])} > {number(change['after'])}",
            "any" if change["metric"] in OF_NO_FORMAT else case_label(change),
        ]
        for change in shown
    ]
    headings = ["  tensor", "change", "from step", "was > worst", "format"]
    screen.table([headings], rows, left=2, whole_names=room is None)


def _label(row: Row, ranks: bool) -> str:
    return tensor_name(row) + f" (rank {row['rank']})" * ranks


def show_steps(
    screen: Screen, trends: Sequence[Row], most: int | None = None, scalars: Sequence[Row] = ()
) -> None:
    """Shows one tensor's figures at each step, or at `most` steps that are spread over the run."""
    columns = [("amax", trends[0]), *((key, trend) for key in TRENDED[1:] for trend in trends)]
    columns = [(key, trend) for key, trend in columns if key == "amax" or any(trend[key])]

    def cell(key: str, trend: Row, step: int) -> str:
        return metric_text(key, {key: dict(zip(trend["steps"], trend[key], strict=True)).get(step)})

    steps = sorted({step for trend in trends for step in trend["steps"]})
    steps = steps[:: -ceil_div(len(steps), most or len(steps))][::-1]
    recorded = [dict(zip(s["steps"], s["values"], strict=True)) for s in scalars[:2]]
    screen.table(
        [
            [
                "",
                *(scalar["name"] for scalar in scalars[:2]),
                *(heading(key) for key, _ in columns),
            ],
            ["step", *[""] * (1 + len(recorded)), *(case_label(trend) for _, trend in columns[1:])],
        ],
        [
            [f"{n:,}", *(number(r.get(n)) for r in recorded), *(cell(k, t, n) for k, t in columns)]
            for n in steps
        ],
    )


def cause_text(change: Row) -> str:
    """Names the loud token or the hot channels behind a change, or else is empty."""
    if ratio := change["loud_token"]:
        return f"One token of {tensor_name(change)} has {ratio:,.0f}x the RMS of the usual token."
    hot = change["hot_channels"]
    return f"Hot channels of {tensor_name(change)}: {channels_text(change, 3)}" if hot else ""


def channels_text(trend: Row, limit: int) -> str:
    """Lists the first few hot channels of a row, each with its RMS over the median."""
    channels = trend["hot_channels"]
    listed = ", ".join(f"{c['index']} ({c['rms_ratio']:,.0f}x)" for c in channels[:limit])
    return listed + ", ..." * (len(channels) > limit)
