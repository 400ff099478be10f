"""A gate must not pass on the strength of what it could not look at."""

from fpqcli.engines.roles import is_embedding
from fpqcli.errors import FpqError
from fpqcli.measuring.case_finder import UNPAIRED
from fpqcli.measuring.figures import CaseResult
from fpqcli.measuring.report import StatsReport
from fpqcli.results.metrics import NEEDS_DUMP, NEEDS_ORIGINAL, SCALES
from fpqcli.settings.rules import Rule, Selection

_NO_ORIGINAL = ("unpaired", "transform-lost")
_NEEDS_BLOCKS = frozenset(
    (*(m.name for m in SCALES), "block_sqnr_db", "max_blockwise_dynamic_range")
)


def require_coverage(report: StatsReport, selection: Selection, has_baseline: bool) -> None:
    """Raises if a limit or the baseline applies to something that was not measured."""

    def needing_original(settings: Rule) -> str | None:
        limits = (f"the limit on {m}" for _, m in settings.limits if m in NEEDS_ORIGINAL)
        return next(limits, "a baseline" if has_baseline else None)

    for item in report.skipped:
        settings = selection.settings(item.name)
        unpaired = item.summary == UNPAIRED and needing_original(settings)
        if not settings.skip and (item.tensor.fault or unpaired):
            advice = "Mend that, or leave it out with --exclude."
            raise FpqError(f"{report.source}: cannot check {item.name}: {item.reason}. {advice}")
    _require_asked_format(report, selection)
    for result in report.results:
        row, settings = result.row, selection.settings(result.row["name"])
        if not result.case.has_error and (what := needing_original(settings)):
            problem = f"{what} needs the original: {_how_to_supply(report, result)}"
            raise FpqError(f"{report.source}: {row['name']}: {problem}")
        for metric in (metric for _, metric in settings.limits if metric in NEEDS_DUMP):
            # A null output_sqnr_db may mean lossless. An embedding multiplies no input.
            has_it = metric == "output_sqnr_db" and result.case in (report.output_sums or ())
            if row[metric] is None and not (has_it or is_embedding(row["name"])):
                problem = f"the dump gives no {metric} for it. Leave it out with --exclude."
                raise FpqError(f"{report.source}: {row['name']}: {problem}")
        for _, metric in () if result.case.has_blocks else settings.limits:
            if metric in _NEEDS_BLOCKS:
                problem = f"the limit on {metric} needs blocks, and this is plain {row['format']}."
                raise FpqError(f"{report.source}: {row['name']}: {problem}")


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
