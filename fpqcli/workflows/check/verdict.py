"""Turns a stats report into a check report."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from fpqcli.errors import FileError, FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.report import StatsReport
from fpqcli.settings.rules import Selection
from fpqcli.workflows.check.baseline import Baseline, baseline_of, write_baseline
from fpqcli.workflows.check.coverage import require_coverage
from fpqcli.workflows.check.drift import COLUMNS, drift
from fpqcli.workflows.check.limits import broken_limits, limited_metrics
from fpqcli.workflows.check.row_failures import Rerun

DEFAULT_TOLERANCE_DB = 0.05
HOW_TO_LIMIT = "Set --min, --max or --baseline; --max nonfinite=0 asks for NaN and Inf alone."


@dataclass(frozen=True)
class Gate:
    """What a report is judged by: the rules with their limits, and any baseline."""

    selection: Selection
    baseline_path: Path | None = None
    baseline: Baseline = field(default_factory=dict)
    tolerance_db: float = DEFAULT_TOLERANCE_DB
    updating: bool = False


def apply_gate(report: StatsReport, gate: Gate, rerun: Rerun) -> None:
    """Marks each row as passed or not, adds the failures, and updates the baseline if asked."""
    selection, path = gate.selection, gate.baseline_path
    require_coverage(report, selection, path is not None)
    if path is None:
        _require_a_limit(report, selection)
    for row in report.rows:
        row["passed"] = True
    failures = broken_limits(report, selection, rerun)

    old = {key: entry for key, entry in gate.baseline.items() if selection.takes(key[0])}
    unselected = {key: entry for key, entry in gate.baseline.items() if key not in old}
    if path and gate.updating:
        new = baseline_of(report.results)
        if not failures:
            write_baseline(path, unselected | new)
        report.findings.append(_update_note(path, old, new, bool(failures)))
    elif path:
        if not old:
            raise FileError(path, "--tensor and --exclude leave none of its rows to compare.")
        failures += drift(report, old, baseline_of(report.results), gate.tolerance_db, rerun)
        report.columns = [*report.columns, *COLUMNS]
        if unselected:
            share = f"{len(unselected):,} of the baseline's {len(gate.baseline):,} rows"
            message = f"--tensor and --exclude leave out {share}, which were not checked."
            report.findings.append(Finding("baseline-unchecked", "warning", None, message))

    failed_nonfinite = {failure.name for failure in failures if failure.code == "nonfinite"}
    others = (f for f in report.findings if f.code != "nonfinite" or f.name not in failed_nonfinite)
    report.findings = list(dict.fromkeys([*(failure.finding for failure in failures), *others]))
    report.command = "check"
    report.columns = [*report.columns, "passed"]
    report.extra |= {"passed": not failures, "failures": list(map(asdict, failures))}


def _require_a_limit(report: StatsReport, selection: Selection) -> None:
    if any(selection.settings(row["name"]).limits for row in report.rows):
        return
    if limited_metrics(selection):
        rule = next(rule for rule in selection.rules if rule.limits)
        problem = f"no limit applies to any tensor ({rule.source} pattern {rule.match!r})"
        raise FpqError(f"{report.source}: nothing was checked: {problem}. Mend the pattern.")
    message = f"no limit was given, so only NaN and Inf were checked. {HOW_TO_LIMIT}"
    report.findings.append(Finding("no-limits", "warning", None, message))


def _update_note(path: Path, old: Baseline, new: Baseline, failed: bool) -> Finding:
    if failed:
        message = f"{path} was not written, since the gate failed."
        return Finding("baseline-update", "warning", None, message)
    counts = {
        "added": len(new.keys() - old.keys()),
        "changed": sum(old[key] != new[key] for key in new.keys() & old.keys()),
        "removed": len(old.keys() - new.keys()),
    }
    changes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    message = f"wrote {path}. Rows: {changes or 'none changed'}."
    return Finding("baseline-update", "info", None, message)
