"""`fpq check` on the log of a training run: limits at every step, and the alarms of its trends."""

import glob
import shlex
from collections import Counter
from collections.abc import Iterator

from fpqcli.errors import FpqError
from fpqcli.measuring.changes import LIMITED_BY
from fpqcli.measuring.watch_log.limits import Breach, Limits, names_of
from fpqcli.measuring.watch_log.reader import LoggedStep, SeriesKey
from fpqcli.results.metrics import NEEDS_ORIGINAL
from fpqcli.results.rows import Row, tensor_name
from fpqcli.results.verdict import Failure
from fpqcli.runtime.progress import Stages
from fpqcli.settings.rules import LimitKey, Selection
from fpqcli.workflows.request import MeasureRequest
from fpqcli.workflows.training_log import LogReport, alarm_finding, log_report


def check_log(request: MeasureRequest, stage: Stages) -> LogReport:
    """Fails each series at its first step past a limit, and each alarm that no limit covers."""
    limits = Limits(request.selection)
    first: dict[tuple[SeriesKey, LimitKey], Breach] = {}
    counts: Counter[tuple[SeriesKey, LimitKey]] = Counter()

    def judge(step: LoggedStep) -> None:
        for breach in limits.breaches(step.number, step.keys, step.column):
            first.setdefault(breach[:2], breach)
            counts[breach[:2]] += 1

    report = log_report(request, stage, judge)
    _require_coverage(report, request.selection, limits)
    path = f"./{report.source}" if report.source.startswith("-") else report.source

    def command(name: str) -> str:
        return shlex.join(["fpq", "stats", path, "--tensor", glob.escape(name)])

    failures = [
        Failure(
            code="trend",
            **{key: alarm[key] for key in ("format", "orientation", "metric")},
            name=tensor_name(alarm),
            baseline=alarm["before"],
            value=alarm["after"],
            message=alarm_finding(alarm).message,
            command=command(tensor_name(alarm)),
        )
        for alarm in _unlimited_alarms(report, limits)
    ]
    for key, breach in first.items():
        more = f" It broke that in {counts[key]:,} steps in all." * (counts[key] > 1)
        failures.append(
            Failure(
                code="nonfinite" if breach.limit.metric == "nonfinite" else "limit",
                name=breach.name,
                format=breach.series[2],
                orientation=breach.series[3],
                metric=breach.limit.metric,
                limit=breach.bound,
                value=breach.value,
                message=f"{breach.message}.{more}",
                command=command(breach.name),
            )
        )
    failed = {(failure.name, failure.format, failure.orientation) for failure in failures}
    for row in report.rows:
        row["passed"] = (tensor_name(row), row["format"], row["orientation"]) not in failed
    alarmed = {failure.name for failure in failures if failure.code in ("trend", "nonfinite")}
    report.findings = [f for f in report.findings if f.code != "trend" or f.name not in alarmed]
    report.command = "check"
    # The ranking leads with the likely origin of the harm.
    ranks = {tensor_name(change): n for n, change in enumerate(report.extra["changes"])}
    failures.sort(key=lambda failure: ranks.get(failure.name or "", len(ranks)))
    report.conclude(failures, report.gaps)
    return report


def _series(row: Row) -> SeriesKey:
    return row["name"], row["role"], row["format"], row["orientation"]


def _unlimited_alarms(report: LogReport, limits: Limits) -> Iterator[Row]:
    """Each tensor's first alarm on a metric for which the user has set no limit."""
    for change in (change for change in report.extra["changes"] if change["alarm"]):
        for alarm in (change, *(change | other for other in change["others"])):
            metric = LIMITED_BY.get(alarm["metric"], alarm["metric"])
            if all(key.metric != metric for key in limits.of(_series(alarm))):
                yield alarm
                break


def _require_coverage(report: LogReport, selection: Selection, limits: Limits) -> None:
    """Raises if a limit applies to no row, or needs an original that a row lacks."""
    applied = set()
    for row in report.rows:
        for key in limits.of(_series(row)):
            if key.metric in NEEDS_ORIGINAL and row["origin"] == "stored" and row["mse"] is None:
                problem = (
                    f"the limit on {key.metric} needs its original, which the job did not keep"
                )
                advice = "Leave it out with --exclude, or set the limit in a rule for other roles."
                raise FpqError(f"{report.source}: {tensor_name(row)}: {problem}. {advice}")
        formats = ("", row["format"], row["format"].partition(":")[0])
        for rule in (r for name in names_of(_series(row)) for r in selection.rules_for(name)):
            own = (k for k in rule.limits if k.format in formats)
            applied |= {(id(rule), k) for k in own if row[k.metric] is not None or row["mse"] == 0}
    is_narrowed = bool(selection.include or selection.exclude)
    for rule, key in [(r, k) for r in selection.rules for k in r.limits]:
        if (id(rule), key) not in applied and not (is_narrowed and rule.source):
            where = f"{rule.source} pattern {rule.match!r}" if rule.source else f"--{key.side}"
            problem = f"no row has a figure for the limit {key} ({where}), so that was not checked"
            raise FpqError(f"{report.source}: {problem}. Mend the pattern or the format.")
