"""A gate must not pass on the strength of what it could not look at."""

from collections.abc import Iterable, Sequence

from fpqcli.engines.roles import is_embedding
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.case_finder import UNPAIRED
from fpqcli.measuring.figures import CaseResult
from fpqcli.measuring.report import StatsReport
from fpqcli.results.metrics import NEEDS_DUMP, NEEDS_ORIGINAL, SCALES
from fpqcli.results.rows import Row
from fpqcli.settings.rules import LimitKey, Selection

_NO_ORIGINAL = ("unpaired", "transform-lost")
_NEEDS_BLOCKS = frozenset(
    (*(m.name for m in SCALES), "block_sqnr_db", "max_blockwise_dynamic_range")
)


def require_coverage(report: StatsReport, selection: Selection, has_baseline: bool) -> None:
    """Raises if a limit or the baseline applies to something that was not measured."""

    def needing_original(keys: Iterable[LimitKey]) -> str | None:
        limits = (f"the limit on {key.metric}" for key in keys if key.metric in NEEDS_ORIGINAL)
        return next(limits, "a baseline" if has_baseline else None)

    for item in report.skipped:
        settings = selection.settings(item.name)
        unpaired = item.summary == UNPAIRED and needing_original(settings.limits)
        if not settings.skip and (item.tensor.fault or unpaired):
            advice = "Mend that, or leave it out with --exclude."
            raise FpqError(f"{report.source}: cannot check {item.name}: {item.reason}. {advice}")
    _require_asked_format(report, selection)
    for result in report.results:
        row = result.row
        limits = selection.settings(row["name"]).limits_for(row["format"])
        if not result.case.has_error and (what := needing_original(limits)):
            problem = f"{what} needs the original: {_how_to_supply(report, result)}"
            raise FpqError(f"{report.source}: {row['name']}: {problem}")
        for metric in (key.metric for key in limits if key.metric in NEEDS_DUMP):
            # A null output_sqnr_db may mean lossless. An embedding multiplies no input.
            has_it = metric == "output_sqnr_db" and result.case in (report.output_sums or ())
            if row[metric] is None and not (has_it or is_embedding(row["name"])):
                problem = f"the dump gives no {metric} for it. Leave it out with --exclude."
                raise FpqError(f"{report.source}: {row['name']}: {problem}")
        for _, metric, _ in () if result.case.has_blocks else limits:
            if metric in _NEEDS_BLOCKS:
                problem = f"the limit on {metric} needs blocks, and this is plain {row['format']}."
                raise FpqError(f"{report.source}: {row['name']}: {problem}")


def require_limits_applied(
    source: str, rows: Sequence[Row], left_out: Iterable[str], selection: Selection
) -> list[Finding]:
    """Raises for a limit that applies to no row, and warns of one that others always override.

    `left_out` names the tensors that have no row. A limit may rightly lie idle if it is on those
    that the user left out, or on NaN and Inf.
    """
    # For each limit that fits any row: whether it, or else a flag, ever decides.
    decides: dict[tuple[int, LimitKey], bool] = {}
    for name, fmt in {(row["name"], row["format"]) for row in rows}:
        deciders: dict[tuple[str, str], str] = {}
        for rule in selection.rules_for(name):
            for key in (k for k in rule.limits if k.format in ("", fmt, fmt.partition(":")[0])):
                counts = deciders.setdefault(key[:2], rule.source) in (rule.source, "")
                decides[id(rule), key] = decides.get((id(rule), key), False) or counts
    for name in left_out:
        is_chosen = selection.takes(name) and not selection.settings(name).skip
        for rule in selection.rules_for(name):
            idle = (k for k in rule.limits if k.metric == "nonfinite" or not is_chosen)
            decides |= {(id(rule), k): True for k in idle if rule.source or not k.format}
    narrowed = any(rule.formats and not rule.source for rule in selection.rules)
    findings = []
    for rule, key in [(r, k) for r in selection.rules for k in r.limits]:
        where = f"{rule.source} pattern {rule.match!r}" if rule.source else f"--{key.side}"
        if (id(rule), key) not in decides and not (key.format and rule.source and narrowed):
            problem = f"no limit applies to any tensor for {key} ({where})"
            advice = f"Mend the {'pattern or the ' * bool(rule.source)}format"
            advice = advice if key.format else "Mend the pattern"
            raise FpqError(f"{source}: {problem}, so that was not checked. {advice}.")
        if not decides.get((id(rule), key)):
            message = f"the limit {key} ({where}) decides for no tensor in this run."
            findings.append(Finding("unused-limit", "warning", None, message))
    return findings


def _require_asked_format(report: StatsReport, selection: Selection) -> None:
    asked = ((selection.settings(r.row["name"]).formats, r.row["format"]) for r in report.results)
    if not any(
        formats is None or name in formats or name.partition(":")[0] in formats
        for formats, name in asked
    ):
        measured = {result.case.tensor for result in report.results}
        first = min(report.skipped, key=lambda item: item.tensor not in measured, default=None)
        why = f" {first.name}: {first.reason}." if first else ""
        raise FpqError(f"{report.source}: nothing was checked.{why}")


def _how_to_supply(report: StatsReport, result: CaseResult) -> str:
    name = result.row["name"]
    causes = (f.message for f in report.findings if f.name == name and f.code in _NO_ORIGINAL)
    cause = next(causes, None)
    return f"{cause} Leave it out with --exclude." if cause else "pass --reference ORIGINAL."
