"""Compares a report with its baseline."""

import math
from collections.abc import Iterator

from fpqcli.findings import Finding
from fpqcli.measuring.figures import CaseResult
from fpqcli.measuring.report import StatsReport
from fpqcli.results.rows import RowKey, grouped, key_of
from fpqcli.results.verdict import Failure
from fpqcli.workflows.check.baseline import BASELINE_METRICS, DECIMALS, Baseline, BaselineRow
from fpqcli.workflows.check.row_failures import Rerun, row_failure

COLUMNS = tuple(f"baseline_{metric}" for metric in BASELINE_METRICS)


def drift(
    report: StatsReport, old: Baseline, new: Baseline, tolerance_db: float, rerun: Rerun
) -> list[Failure]:
    """Fails the rows that are gone or have changed, and then those that fell, furthest first."""
    changes = list(_missing(report, old, new))
    reported = {failure.name for failure in changes}
    falls = []
    for result in report.results:
        row, key = result.row, key_of(result.row)
        was, now = old.get(key), new[key]
        for n, column in enumerate(COLUMNS):
            row[column] = was.decibels[n] if was and math.isfinite(was.decibels[n]) else None
        if was is None:
            if row["name"] not in reported:
                message = f"{result.case.label} is not in the baseline. --update-baseline adds it."
                report.findings.append(Finding("baseline-new", "warning", row["name"], message))
        elif change := _change(was, now):
            row["passed"] = False
            changes.append(_about(key, "baseline-changed", f"{change}."))
        elif fell := list(_falls(result, was, now, tolerance_db, rerun)):
            row["passed"] = False
            falls += fell
        elif row["amax"] == 0 == row["nonfinite"] and math.isfinite(was.decibels[0]):
            row["passed"] = False
            changes.append(_about(key, "baseline-changed", "it held values, and is all zeros now."))
    return changes + [failure for _, failure in sorted(falls, key=lambda pair: -pair[0])]


def _missing(report: StatsReport, old: Baseline, new: Baseline) -> Iterator[Failure]:
    measured = grouped(new, lambda key: key[0])
    reasons = {item.name: item.reason for item in report.skipped}
    for key in (key for key in old if key not in new):
        name, had = key[0], f"the baseline has it as {_label(key)}"
        if name in measured:
            now = " and ".join(map(_label, measured[name]))
            yield _about(key, "baseline-changed", f"{had}, but it is {now} now.")
        else:
            why = f"it was skipped ({reasons[name]})" if name in reasons else "it is gone"
            yield _about(key, "baseline-missing", f"{had}, but {why}.")


def _change(was: BaselineRow, now: BaselineRow) -> str | None:
    if was.shape != now.shape:
        return f"its shape was {list(was.shape)}, and is {list(now.shape)}"
    # The other way round is an export being held to its simulation.
    if was.origin == "stored" != now.origin:
        return f"it was stored in this format, and is only {now.origin} now"
    return None


def _falls(
    result: CaseResult, was: BaselineRow, now: BaselineRow, tolerance_db: float, rerun: Rerun
) -> Iterator[tuple[float, Failure]]:
    for metric, before, after in zip(BASELINE_METRICS, was.decibels, now.decibels, strict=True):
        if after >= before or (fall := round(before - after, DECIMALS)) <= tolerance_db:
            continue
        start = "lossless" if before == math.inf else f"{before:.{DECIMALS}f}"
        by = f", by more than {tolerance_db:g} dB" * math.isfinite(fall)
        how = f"fell from {start} to {after:.{DECIMALS}f}{by}"
        yield fall, row_failure(result, rerun, "baseline-fell", metric, after, how, baseline=before)


def _about(key: RowKey, code: str, message: str) -> Failure:
    return Failure(code=code, name=key[0], format=key[1], orientation=key[2], message=message)


def _label(key: RowKey) -> str:
    return f"{'columnwise ' * (key[2] == 'columnwise')}{key[1]}"
