"""Turns a stats report into a check report."""

from dataclasses import dataclass, field
from pathlib import Path

from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.judging.whole_model import ENGINES_NOT_CHECKED, review_model
from fpqcli.measuring.report import StatsReport
from fpqcli.results.verdict import Failure
from fpqcli.settings.config import DEFAULT_TOLERANCE_DB
from fpqcli.settings.rules import Selection
from fpqcli.workflows.check.baseline import Baseline, baseline_of, update_baseline
from fpqcli.workflows.check.coverage import require_coverage, require_limits_applied
from fpqcli.workflows.check.drift import COLUMNS, drift
from fpqcli.workflows.check.limits import broken_limits, limited_metrics
from fpqcli.workflows.check.row_failures import Rerun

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
    report.findings += _about_limits(report, gate)
    for row in report.rows:
        row["passed"] = True
    failures = broken_limits(report, selection, rerun)
    not_checked = _review(report, selection, failures)
    if not (path or limited_metrics(selection)):
        not_checked.insert(0, "its figures, since no limit was given")
    has_errors = any(finding.severity == "error" for finding in report.findings)

    old = {key: entry for key, entry in gate.baseline.items() if selection.takes(key[0])}
    unselected = {key: entry for key, entry in gate.baseline.items() if key not in old}
    if path and gate.updating:
        new = baseline_of(report.results)
        if not (failures or has_errors):
            update_baseline(path, old.keys() - new.keys(), new)
        report.findings.append(_update_note(path, old, new, bool(failures) or has_errors))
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
    report.findings = [
        f for f in report.findings if f.code != "nonfinite" or f.name not in failed_nonfinite
    ]
    report.command = "check"
    report.conclude(failures, not_checked)


def _about_limits(report: StatsReport, gate: Gate) -> list[Finding]:
    measured = {row["name"] for row in report.rows}
    left_out = (t.name for t in report.inputs[0].tensors if t.name not in measured)
    if limited_metrics(gate.selection):
        return require_limits_applied(report.source, report.rows, left_out, gate.selection)
    message = f"no limit was given, so only NaN and Inf were checked. {HOW_TO_LIMIT}"
    return [] if gate.baseline_path else [Finding("no-limits", "warning", None, message)]


def _review(report: StatsReport, selection: Selection, failures: list[Failure]) -> list[str]:
    """Adds the findings about whatever has no row. Returns what could not be checked."""
    checkpoint, cases = report.inputs[0], (result.case for result in report.results)
    compared = {case.tensor for case in cases if case.origin == "stored" and case.has_error}
    review = review_model(checkpoint, report.reference, selection, report.host, compared)
    nonfinite = {failure.name for failure in failures if failure.code == "nonfinite"}
    found = [finding for finding in review.findings if finding.name not in nonfinite]
    # These take the place of the warnings that `stats` gives.
    failed = {finding.name for finding in found if finding.severity == "error"}
    report.findings = [
        f for f in report.findings if f.name not in failed or "unpaired" not in f.code
    ]
    report.findings += found
    for row in report.rows:
        row["passed"] &= row["name"] not in failed
    is_export = any(tensor.copies and not tensor.values for tensor in checkpoint.tensors)
    return review.not_checked + [ENGINES_NOT_CHECKED] * is_export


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
