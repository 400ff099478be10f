"""`fpq diff` on the logs of two training runs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.partings import Comparison, compared_scalars
from fpqcli.measuring.watch_log.files import rank_files
from fpqcli.measuring.watch_log.reader import KEY_FIELDS, LoggedStep, read_steps
from fpqcli.measuring.watch_log.scalars import read_scalars
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, tensor_name
from fpqcli.runtime.progress import Stages
from fpqcli.workflows.request import Request
from fpqcli.workflows.training_log import job_notes, series_chooser


@dataclass(kw_only=True)
class RunsReport(CommandReport):
    """A row for each tensor that two logs share, with those that part most first."""


def compare_runs(request: Request, a: str, b: str, stage: Stages) -> RunsReport:
    """Compares the steps and the series that the two logs share."""
    files, source = {path: rank_files(path) for path in (a, b)}, f"{a} and {b}"
    for path in (path for path in files if not files[path]):
        raise FpqError(
            f"{path} is no log of a training run, and can be compared only with a checkpoint."
        )
    if any(file.suffix.lower() == ".html" for file in request.output):
        raise FpqError("there is no page for two logs. Write one for each with `fpq stats`.")
    request.protect(file for ranks in files.values() for file in ranks.values())
    comparison, takes, counts = Comparison(), series_chooser(request), [0, 0]
    with stage("read", "steps") as progress:

        def steps(side: int, path: str) -> Iterator[LoggedStep]:
            for step in read_steps(files[path], takes, progress if side else lambda *_: None):
                counts[side] += 1
                yield step

        comparison.add_logs(*(logs := (steps(0, a), steps(1, b))))
        has_more = [next(log, None) is not None for log in logs]
    if not comparison.steps:
        problem = "they share no series in any step, so nothing was compared"
        raise FpqError(f"{source}: {problem}. Watch the same layers, formats and steps in both.")
    rows, scalars = comparison.rows(), compared_scalars(*(read_scalars(files[p]) for p in (a, b)))
    for row in rows:
        row["passed"] = row["status"] == "same"
    statuses = Counter(row["status"] for row in rows)
    report = RunsReport(
        command="diff",
        source=source,
        rows=rows,
        totals=[{"status": s, "tensor_count": statuses[s]} for s in ("same", "changed")],
        columns=[*KEY_FIELDS, "status", "step", "metric", "a", "b", "distance"],
        skipped=[],
        findings=[_differs(row) for row in (*rows, *scalars) if row["status"] == "changed"],
        extra={"a": a, "b": b, "recipes": [], "scalars": scalars, "steps": comparison.steps}
        | {"first_step": comparison.first_step},
    )
    gaps = [gap for path in files for gap in job_notes(files[path], {})[1]]
    for side, name in enumerate("AB"):
        if has_more[side] or counts[side] > len(comparison.steps):
            gaps.append(f"the steps that only {name} has")
        if alone := len(comparison.series[side] - comparison.places.keys()):
            gaps.append(f"{alone:,} series that only {name} has")
    report.conclude(not_checked=gaps)
    return report


def _differs(row: Row) -> Finding:
    a, b = ("none" if row[side] is None else f"{row[side]:.4g}" for side in "ab")
    figures = f"{row.get('metric', 'it')} is {a} in A and {b} in B"
    message = f"the runs part from step {row['step']:,}. Where they are furthest apart, {figures}."
    return Finding("differs", "error", tensor_name(row), message)
