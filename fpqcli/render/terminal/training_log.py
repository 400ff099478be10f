"""The log of a training run, on the terminal."""

from fpqcli.measuring.watch_log.pooling import pooled_rows
from fpqcli.render.screen import SCREEN_LINES, Screen
from fpqcli.render.terminal.trends import cause_text, show_changes, show_steps
from fpqcli.render.text import LOG_WORDS, case_label, counted, heading, metric_text, number
from fpqcli.results.metrics import METRICS
from fpqcli.results.rows import Row, tensor_name
from fpqcli.workflows.training_log import LogReport

_USUAL = ("sqnr_db", "underflow_pct", "gain", "scale_log2_std")
_FOOTER = "--all lists all; --tensor LAYER.ROLE shows each step of one."
_MAX_HOT_LINES = 2


def show_log(screen: Screen, report: LogReport, everything: bool, reserved: int) -> None:
    """Shows what changed over the run, and then the figures of its last step."""
    show_log_title(screen, report)
    screen.line()
    changes, run = report.extra["changes"], report.extra["run"]
    hot = [change for change in changes if change["alarm"] and cause_text(change)]
    hot = hot if everything else hot[:_MAX_HOT_LINES]
    is_one_tensor = len(set(map(tensor_name, report.rows))) == 1
    scalars = "; ".join(map(_scalar_text, report.extra["scalars"]))
    words = len(screen.wrapped(LOG_WORDS)) + len(screen.wrapped(scalars, "  "))
    below = 4 + words + len({row["role"] for row in report.totals}) + len(hot) + reserved
    room = None if everything else max(2, SCREEN_LINES - screen.lines - 2 - below)
    show_changes(
        screen, f"From step {run['first_step']:,} to step {run['last_step']:,}", changes, room
    )
    for change in hot:
        screen.paragraph(cause_text(change), indent="  ")
    screen.paragraph(scalars and f"Recorded: {scalars}", indent="  ")
    screen.line()
    if is_one_tensor:
        most = None if everything else max(4, SCREEN_LINES - screen.lines - 4 - reserved)
        show_steps(screen, report.extra["trends"][:], most, report.extra["scalars"])
        screen.paragraph(LOG_WORDS, "dim")
        return
    _show_last_step(screen, report)
    if everything:
        # The column that orders the rows comes first, so that it is never the one to be dropped.
        sorted_by = [key for key in [report.sort_key] if key in METRICS]
        keys = dict.fromkeys([*sorted_by, *(report.metrics or ("amax", *_USUAL))])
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
        screen.table(
            [headings], rows, left=2, drop=not report.metrics, whole_names=True, narrow=True
        )
    screen.paragraph(LOG_WORDS, "dim")
    if not everything:
        screen.line(_FOOTER, "dim")


def _scalar_text(scalar: Row) -> str:
    first, *_, last = ("NaN" if v is None else number(v) for v in scalar["values"] * 2)
    return f"{scalar['name']} {first} > {last}"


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
