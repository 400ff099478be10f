"""`fpq stats` and `fpq check` on the log of `fpqcli.watch`, whose rows are already measured."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.changes import OF_NO_FORMAT, find_changes
from fpqcli.measuring.log_trends import Follower, Trends
from fpqcli.measuring.watch_log.files import rank_files, read_notes
from fpqcli.measuring.watch_log.limits import names_of
from fpqcli.measuring.watch_log.pooling import NUMERIC_KEYS, pooled_rows
from fpqcli.measuring.watch_log.reader import KEY_FIELDS, LoggedStep, SeriesKey, read_steps
from fpqcli.measuring.watch_log.scalars import read_scalars
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, orientation_name, sorted_rows, tensor_name
from fpqcli.runtime.progress import Stages
from fpqcli.settings.globs import matches
from fpqcli.workflows.request import MeasureRequest, Request

#: The options that need the tensors themselves.
_NOT_FOR_LOGS: tuple[str, ...] = ("reference", "dump", "requantize", "amax", "block", "dump_blocks")
_NOT_FOR_LOGS += ("baseline", "update_baseline", "tolerance_db")


@dataclass(kw_only=True)
class LogReport(CommandReport):
    """The latest row of each series of a log, with its `trends` and `changes` in `extra`."""

    #: The columns that `--metrics` asked for.
    metrics: Sequence[str]
    sort_key: str | None
    #: What the job could not watch, as in a `Verdict`.
    gaps: list[str]


def log_files(request: MeasureRequest) -> dict[int, Path]:
    """The files of the log that a request is about. It is empty if that is a checkpoint."""
    return rank_files(request.path or request.configuration.checkpoint)


def log_report(
    request: MeasureRequest, stage: Stages, on_step: Callable[[LoggedStep], None] = lambda _: None
) -> LogReport:
    """Reads the whole log once, handing each step to `on_step` too."""
    files, source = log_files(request), request.path or str(request.configuration.checkpoint)
    for option in (name for name in _NOT_FOR_LOGS if getattr(request, name, None)):
        problem = f"--{option.replace('_', '-')} does not apply to the log of a training run"
        raise FpqError(f"{source}: {problem}, which holds figures and no tensors.")
    request.protect(files.values())
    list(request.compute.ranks.gather({}, ()))  # Under torchrun, only rank 0 goes on.
    follower, partial_steps, first = Follower(), [], None
    last_steps: dict[int, int] = {}
    with stage("read", "steps") as progress:
        for step in read_steps(files, series_chooser(request), progress):
            follower.add(step)
            on_step(step)
            last_steps |= dict.fromkeys(step.ranks, step.number)
            first = step.number if first is None else first
            partial_steps += [step.number] * step.lacks_ranks
    if not follower.places:
        if request.tensors or request.exclude or request.formats or request.rules:
            advice = "A pattern must match a whole LAYER or LAYER.ROLE."
            raise FpqError(f"{source}: no row of the log matches the options. {advice}")
        errors = (f.message for f in job_notes(files, {})[0] if f.severity == "error")
        why = next(errors, "wait for a watched step to end.")
        raise FpqError(f"{source}: the log has no row yet: {why}")
    history = follower.history()
    changes, rows, last = find_changes(history), list(follower.latest.values()), history.steps[-1]
    notes, gaps = job_notes(files, last_steps)
    findings = [
        *request.selection.findings,
        *notes,
        *map(alarm_finding, _alarms(changes)),
    ]
    if partial_steps:
        message = (
            f"{len(partial_steps):,} of its steps, from step {partial_steps[0]:,}, lack the rows "
            "of some ranks, so their figures are of the others."
        )
        findings.append(Finding("missing-ranks", "warning", None, message))
        gaps.append(f"the rows that some ranks lack in {len(partial_steps):,} of its steps")
    for series in follower.alarms.pending[:1]:
        gaps.append(f"whether the harm to {tensor_name(series)} in its last watched step lasts")
    if all(row["channel_ratio"] is None for row in rows if row["role"] == "input"):
        gaps += ["outlier channels, which it has no figures for"] * any(
            r["role"] == "input" for r in rows
        )
    about = {"first_step": first, "last_step": last, "step_count": follower.step_count}
    about |= {"ranks": len(files), "steps_per_point": follower.steps_per_point}

    def every_row() -> Iterator[Row]:
        """Each has the verdict of its series, if there is one."""
        for step in read_steps(files, series_chooser(request), lambda *_: None):
            if step.number <= last:  # The job may have gone on since.
                pairs = zip(step.keys, step.rows(range(len(step.keys))), strict=True)
                yield from (follower.latest.get(key, {}) | row for key, row in pairs)

    return LogReport(
        command="stats",
        source=source,
        rows=sorted_rows(rows, request.sort_key),
        totals=_totals([row for row in rows if row["step"] == last]),
        columns=["step", *KEY_FIELDS, "dtype", "origin", *(request.columns or NUMERIC_KEYS)],
        skipped=[],
        findings=findings,
        extra={"run": about, "changes": changes, "trends": Trends(follower, history, changes)}
        | {"scalars": read_scalars(files)},
        all_rows=every_row,
        metrics=request.columns,
        sort_key=request.sort_key,
        gaps=gaps,
    )


def alarm_finding(change: Row) -> Finding:
    """The warning for a change that is an alarm."""
    before, after, figure = change["before"], change["after"], change["metric"]
    if figure not in OF_NO_FORMAT:
        figure = f"{change['format']} {change['orientation']} {figure}"
    course = f"is {after:.4g}" if before == after else f"went from {before:.4g} to {after:.4g}"
    message = f"{change['signal']} began at step {change['step']:,}: {figure} {course}."
    if ratio := change["loud_token"]:
        message += f" One token has {ratio:,.0f} times the RMS of the usual token."
    return Finding("trend", "warning", tensor_name(change), message)


def _alarms(changes: Sequence[Row]) -> list[Row]:
    return [change for change in changes if change["alarm"]]


def series_chooser(request: Request) -> Callable[[SeriesKey], bool]:
    """`--format` and `--orientation` choose among the rows, since nothing can be measured anew."""
    selection = request.selection
    flags = next(rule for rule in selection.rules if not rule.source)
    ways = [orientation_name(way) for way in flags.orientations or (False, True)]

    def takes(series: SeriesKey) -> bool:
        names, (_, _, fmt, orientation) = names_of(series), series

        def named(patterns: Sequence[str]) -> bool:
            return any(matches(pattern, name) for pattern in patterns for name in names)

        is_asked = not flags.formats or not {fmt, fmt.partition(":")[0]}.isdisjoint(flags.formats)
        is_taken = (not selection.include or named(selection.include)) and not named(
            selection.exclude
        )
        return (
            is_asked
            and is_taken
            and orientation in ways
            and not selection.settings_of_any(*names).skip
        )

    return takes


def job_notes(
    files: Mapping[int, Path], last_steps: Mapping[int, int]
) -> tuple[list[Finding], list[str]]:
    """The job's own findings, and what they say that it could not watch.

    Limits are left out, since the reader has its own. So is a stop that its rank has gone past.
    """
    notes = [
        note
        for rank, file in files.items()
        for note in read_notes(file.parent, rank)
        if note.code not in ("limit", "nonfinite", "logger-failed", "unmatched-pattern")
        and (note.code not in ("watch-stopped", "stalled") or note.step >= last_steps.get(rank, 0))
    ]
    gaps = [n.gap or "what its `unwatched` findings name" for n in notes if n.code == "unwatched"]
    return list(dict.fromkeys(note.finding for note in notes)), gaps


def _totals(rows: Sequence[Row]) -> list[Row]:
    keys = [(row["role"], row["format"], row["orientation"]) for row in rows]
    return [
        {
            "step": rows[0]["step"],
            "name": "total",
            **dict(zip(KEY_FIELDS[1:], key, strict=True)),
            **total,
        }
        for key, total in pooled_rows(rows, keys).items()
    ]
