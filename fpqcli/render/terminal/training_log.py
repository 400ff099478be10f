"""The log of a training run, on the terminal."""

from fpqcli.measuring.watch_log.pooling import pooled_rows
from fpqcli.render.screen import SCREEN_LINES, Screen
from fpqcli.render.terminal.trends import channels_text, show_changes, show_steps
from fpqcli.render.text import case_label, counted, heading, metric_text
from fpqcli.results.rows import tensor_name
from fpqcli.workflows.training_log import LogReport

_USUAL = ("sqnr_db", "underflow_pct", "gain", "scale_log2_std")
_FOOTER = "--all lists all; --tensor LAYER.ROLE shows each step of one."
_MAX_HOT_LINES = 2


def show_log(screen: Screen, report: LogReport, everything: bool, reserved: int) -> None:
    """Shows what changed over the run, and then the figures of its last step."""
    show_log_title(screen, report)
    screen.line()
    changes, run = report.extra["changes"], report.extra["run"]
    hot = [change for change in changes if change["alarm"] and change["hot_channels"]]
    hot = hot if everything else hot[:_MAX_HOT_LINES]
    is_one_tensor = len(set(map(tensor_name, report.rows))) == 1
    below = 4 + len({row["role"] for row in report.totals}) + len(hot) + reserved
    room = None if everything else max(2, SCREEN_LINES - screen.lines - 2 - below)
    show_changes(
        screen, f"From step {run['first_step']:,} to step {run['last_step']:,}", changes, room
    )
    for change in hot:
        screen.paragraph(
            f"Hot channels of {tensor_name(change)}: {channels_text(change, 3)}", indent="  "
        )
    screen.line()
    if is_one_tensor:
        most = None if everything else max(4, SCREEN_LINES - screen.lines - 2 - reserved)
        show_steps(screen, report.extra["trends"][:], most)
        return
    _show_last_step(screen, report)
    if everything:
        keys = report.metrics or ("amax", *_USUAL)
        rows = [
            [
                tensor_name(row),
                case_label(row),
                f"{row['step']:,}",
                *(metric_text(k, row) for k in keys),
            ]
            for row in report.rows
        ]
        screen.line()
        headings = ["tensor", "format", "step", *map(heading, keys)]
        screen.table([headings], rows, left=2, drop=not report.metrics, whole_names=True)
    else:
        screen.line(_FOOTER, "dim")


def show_log_title(screen: Screen, report: LogReport) -> None:
    """Shows one line that says how much of a run the log holds."""
    run, layers = report.extra["run"], len({row["name"] for row in report.rows})
    counts = ("layer", layers), ("watched step", run["step_count"]), ("rank", run["ranks"])
    screen.title(report.source, ", ".join(counted(count, noun) for noun, count in counts))


def _show_last_step(screen: Screen, report: LogReport) -> None:
    """All layers and both orientations together, with a line for each role."""
    totals = pooled_rows(report.totals, [(row["role"], row["format"]) for row in report.totals])
    roles, formats = (list(dict.fromkeys(words)) for words in zip(*totals, strict=True))
    columns = [(key, fmt) for key in report.metrics or _USUAL for fmt in formats]
    headings = [
        ["", *(heading(key) for key, _ in columns)],
        [f"step {report.extra['run']['last_step']:,}", *(fmt for _, fmt in columns)],
    ]
    rows = [
        [role, *(metric_text(key, totals.get((role, fmt), {})) for key, fmt in columns)]
        for role in roles
    ]
    screen.table(headings, rows, drop=not report.metrics)
