"""`fpq check`: limits on each row of a report."""

import math

from fpqcli.analysis.figures import Result
from fpqcli.analysis.metrics import NEEDS_ORIGINAL, SCALES
from fpqcli.analysis.planning import UNPAIRED
from fpqcli.analysis.rules import Selection
from fpqcli.analysis.stats import StatsReport
from fpqcli.errors import FpqError
from fpqcli.findings import Finding

_NONFINITE = ("max", "nonfinite")
_NO_ORIGINAL = ("unpaired", "transform-lost")
_NEEDS_BLOCKS = frozenset(
    (*(m.name for m in SCALES), "block_sqnr_db", "max_blockwise_dynamic_range")
)


def limited_metrics(selection: Selection) -> list[str]:
    return list(dict.fromkeys(metric for rule in selection.rules for _, metric in rule.limits))


def apply_limits(report: StatsReport, selection: Selection) -> None:
    """Turns a stats report into a check report."""
    _require_checkable(report, selection)
    broken: dict[tuple[str, str], list[tuple[float, Finding]]] = {_NONFINITE: []}
    for name, count in report.skipped_nonfinite.items():
        if count > (allowed := selection.settings(name).limits.get(_NONFINITE, 0.0)):
            broken[_NONFINITE].append((allowed - count, _nonfinite(name, count, allowed)))
    any_limit = False
    for result in report.results:
        row = result.row
        limits = selection.settings(row["name"]).limits
        any_limit = any_limit or bool(limits)
        row["passed"] = True
        for (side, metric), bound in {_NONFINITE: 0.0, **limits}.items():
            value = _value(report, result, metric)
            if (
                value is not None
                and (margin := value - bound if side == "min" else bound - value) < 0
            ):
                row["passed"] = False
                failure = _failure(result, side, metric, value, bound)
                broken.setdefault((side, metric), []).append((margin, failure))

    # For each limit, the furthest from it first.
    ranked = (pair for pairs in broken.values() for pair in sorted(pairs, key=lambda pair: pair[0]))
    failures = list(dict.fromkeys(failure for _, failure in ranked))
    failed_nonfinite = {f.name for f in failures if f.code == "nonfinite"}
    report.findings = failures + [
        f for f in report.findings if not (f.code == "nonfinite" and f.name in failed_nonfinite)
    ]
    if not any_limit:
        message = "no limit applies, so only NaN and Inf were checked. Set one with --min or --max."
        report.findings.append(Finding("no-limits", "warning", None, message))
    report.command = "check"
    report.columns = [*report.columns, "passed"]
    report.extra["passed"] = not failures


def _require_checkable(report: StatsReport, selection: Selection) -> None:
    """A gate must not pass on the strength of what it could not look at."""
    for item in report.skipped:
        settings = selection.settings(item.name)
        needs_original = any(metric in NEEDS_ORIGINAL for _, metric in settings.limits)
        if not settings.skip and (
            item.tensor.fault == "missing-scale" or (item.summary == UNPAIRED and needs_original)
        ):
            advice = "Mend that, or leave it out with --exclude."
            raise FpqError(f"{report.source}: cannot check {item.name}: {item.reason}. {advice}")
    asked = ((selection.settings(r.row["name"]).formats, r.row["format"]) for r in report.results)
    if not any(
        formats is None or name in formats or name.partition(":")[0] in formats
        for formats, name in asked
    ):
        measured = {result.case.tensor for result in report.results}
        first = min(report.skipped, key=lambda item: item.tensor not in measured, default=None)
        why = f" {first.name}: {first.reason}." if first else ""
        raise FpqError(f"{report.source}: nothing was checked.{why}")


def _value(report: StatsReport, result: Result, metric: str) -> float | None:
    """None where the figure does not exist and so breaks no limit, as for a lossless tensor."""
    row = result.row
    if metric in NEEDS_ORIGINAL and not result.case.has_error:
        causes = (f for f in report.findings if f.name == row["name"] and f.code in _NO_ORIGINAL)
        cause = next((f.message for f in causes), None)
        advice = f"{cause} Leave it out with --exclude." if cause else "pass --reference ORIGINAL."
        raise FpqError(
            f"{report.source}: {row['name']}: the limit on {metric} needs the original: {advice}"
        )
    if metric in _NEEDS_BLOCKS and not result.case.has_blocks:
        problem = f"the limit on {metric} needs blocks, and this is plain {row['format']}."
        raise FpqError(f"{report.source}: {row['name']}: {problem}")
    if metric == "sqnr_db" and row[metric] is None and row["mse"]:
        return -math.inf  # the original is all zeros, and this is not
    value: float | None = row[metric]
    return value


def _failure(result: Result, side: str, metric: str, value: float, bound: float) -> Finding:
    name, case = result.row["name"], result.case
    if (side, metric) == _NONFINITE:
        return _nonfinite(name, value, bound)
    # Enough digits to show that the value is on the wrong side.
    shown = next(text for n in range(5, 18) if float(text := f"{value:.{n}g}") != bound)
    where = "below the minimum" if side == "min" else "above the maximum"
    return Finding(
        "limit", "error", name, f"{case.label} {metric} is {shown}, {where} of {bound:.15g}."
    )


def _nonfinite(name: str, count: float, allowed: float) -> Finding:
    limit = f"; the limit is {allowed:g}" if allowed else ""
    return Finding("nonfinite", "error", name, f"{count:,} NaN or Inf{limit}.")
