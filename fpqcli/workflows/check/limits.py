"""Holds each row to its minimums and maximums, and to having no NaN or Inf."""

from fpqcli.findings import Finding
from fpqcli.measuring.figures import CaseResult
from fpqcli.measuring.report import StatsReport
from fpqcli.results.metrics import NEEDS_ORIGINAL
from fpqcli.results.verdict import Failure, is_within, past_limit_text
from fpqcli.settings.rules import LimitKey, Selection
from fpqcli.workflows.check.row_failures import Rerun, figure, row_failure

_NONFINITE = LimitKey("max", "nonfinite")


def limited_metrics(selection: Selection) -> list[str]:
    """The metrics that any rule sets a limit on."""
    return list(dict.fromkeys(key.metric for rule in selection.rules for key in rule.limits))


def broken_limits(report: StatsReport, selection: Selection, rerun: Rerun) -> list[Failure]:
    """Fails the rows that break a limit: NaN and Inf first, and then the furthest first."""
    broken: dict[LimitKey, list[tuple[float, Failure]]] = {_NONFINITE: []}
    for name, count in report.skipped_nonfinite.items():
        if count > (allowed := selection.settings(name).limits.get(_NONFINITE, 0.0)):
            broken[_NONFINITE].append((allowed - count, _nonfinite(name, count, allowed, rerun)))
    for result in report.results:
        row = result.row
        bounds = selection.settings(row["name"]).limits_for(row["format"])
        limits = {key._replace(format=""): bound for key, bound in bounds.items()}
        is_zeros = row["amax"] == 0 == row["mse"] and not row["nonfinite"]
        if is_zeros and any(key.metric in NEEDS_ORIGINAL for key in limits):
            report.findings.append(all_zeros(row["name"]))
        for key, bound in {_NONFINITE: 0.0, **limits}.items():
            side, metric, _ = key
            value = figure(result, metric)
            if value is None or is_within(side, value, bound):
                continue
            row["passed"] = False
            failure = (
                _nonfinite(row["name"], value, bound, rerun)
                if key == _NONFINITE
                else _past_limit(result, key, value, bound, rerun)
            )
            broken.setdefault(key, []).append((-abs(value - bound), failure))
    ranked = (pair for pairs in broken.values() for pair in sorted(pairs, key=lambda pair: pair[0]))
    return list(dict.fromkeys(failure for _, failure in ranked))


def all_zeros(name: str) -> Finding:
    """The warning for a tensor that passes only because it is all zeros."""
    return Finding("all-zeros", "warning", name, "it is all zeros, which any format holds exactly.")


def _past_limit(
    result: CaseResult, key: LimitKey, value: float, bound: float, rerun: Rerun
) -> Failure:
    side, metric, _ = key
    how = past_limit_text(side, value, bound)
    return row_failure(result, rerun, "limit", metric, value, how, limit=bound)


def _nonfinite(name: str, count: float, allowed: float, rerun: Rerun) -> Failure:
    limit = f"; the limit is {allowed:g}" if allowed else ""
    return Failure(
        code="nonfinite",
        name=name,
        metric="nonfinite",
        limit=allowed,
        value=count,
        message=f"{count:,} NaN or Inf{limit}.",
        command=rerun.nonfinite_values(name),
    )
