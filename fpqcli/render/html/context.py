"""What a report was made from, and what it was judged by."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fpqcli.render.html.columns import column
from fpqcli.render.notes import group_text, skipped_summary
from fpqcli.render.text import counted, printable
from fpqcli.results.metrics import METRICS
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, grouped
from fpqcli.settings.rules import Rule
from fpqcli.workflows.check.workflow import CheckRequest
from fpqcli.workflows.evaluate.request import EvalRequest
from fpqcli.workflows.lint.workflow import LintRequest
from fpqcli.workflows.request import Request

_HUB_CACHE = re.compile(r"(?:models|datasets)--([^/]+)/snapshots/[0-9a-f]+(.*)", re.DOTALL)
_LONGEST_TITLE = 48
_MAX_LIMITS = 12
#: The findings which say that part of a training run was not watched.
_GAPS = ("unwatched", "watch-stopped", "missing-ranks")

Fact = tuple[str, object]


def title_of(report: CommandReport) -> str:
    """Returns a short name for what the report is about."""
    paths = [report.extra[side] for side in "ab"] if report.command == "diff" else [report.source]
    names = list(map(_short_name, paths))
    return printable(" and ".join(names if len(set(names)) == len(set(paths)) else paths))


def _short_name(path: str) -> str:
    """A model in the Hub's cache has its name on the Hub, and a long path its last two parts."""
    if found := _HUB_CACHE.search(path):
        return found[1].replace("--", "/", 1) + found[2].rstrip("/")
    is_short = len(path) <= _LONGEST_TITLE or path.startswith("hf://")
    return path if is_short else str(Path(*Path(path).parts[-2:]))


def context_of(report: CommandReport, request: Request) -> list[Row]:
    """Returns the inputs, settings and limits that a reader needs to weigh the report."""
    facts = [*_inputs(report, request), *_settings(report, request), *_gaps(report)]
    return [{"heading": label, "text": printable(str(text))} for label, text in facts if text]


def _inputs(report: CommandReport, request: Request) -> Iterator[Fact]:
    if report.command == "diff":
        yield from ((side.upper(), report.extra[side]) for side in "ab")
        yield "Must have the bytes of", " or ".join(report.extra["recipes"])
        return
    yield "Path", title_of(report) != printable(report.source) and report.source
    labels = [checkpoint.label for checkpoint in report.inputs]
    yield "Reference", labels[1:] and report.extra.get("reference", labels[1])
    if isinstance(request, EvalRequest):
        files = ", ".join(map(str, filter(None, [*request.texts, request.tokens])))
        yield "Text", files or f"sampled from the original model, with seed {request.seed}"
    yield "Method", report.command != "eval" and report.extra.get("method")
    yield "Calibrated on", getattr(request, "calibrate", None)
    yield "KV cache", getattr(request, "kv_cache", None)
    yield "Server", isinstance(request, EvalRequest) and request.engine and request.engine.url
    dump = getattr(request, "dump", None)
    if isinstance(request, LintRequest):
        dump = request.lint.dump and request.lint.dump.label
    yield "Dump", dump and f"{dump}{', weights only' * getattr(request, 'weight_only', False)}"
    yield "Configuration", request.configuration.path


def _settings(report: CommandReport, request: Request) -> Iterator[Fact]:
    yield "Only tensors that match", "  ".join(request.tensors[:_MAX_LIMITS])
    yield "Left out", "  ".join(request.exclude[:_MAX_LIMITS])
    if (
        more := sum(len(patterns[_MAX_LIMITS:]) for patterns in (request.tensors, request.exclude))
    ) > 0:
        yield "Not listed", counted(more, "more pattern")
    yield "Fixed amax", getattr(request, "amax", None)
    if isinstance(request, LintRequest):
        yield "Engines", ", ".join(request.lint.engines)
        yield "Tensor-parallel shards", request.lint.tp > 1 and request.lint.tp
        yield "Ignored", ", ".join(f"{n:,} {code}" for code, n in report.extra["ignored"].items())
    if "run" in report.extra:
        yield "Tables and maps", "the last step at which each tensor was watched"
        yield "Limit", report.command == "check" and "no alarm, on any figure that has no limit"
    if isinstance(request, CheckRequest):
        limits = list(_limits(request.selection.rules))
        yield from (("Limit", limit) for limit in limits[:_MAX_LIMITS])
        if len(limits) > _MAX_LIMITS:
            yield "Not listed", counted(len(limits) - _MAX_LIMITS, "more limit")
        gate = request.gate
        how = f"a tensor may fall by {gate.tolerance_db:g} dB"
        yield _baseline(gate.baseline_path, how, gate.updating)
    if isinstance(request, EvalRequest):
        quality = request.gate
        yield from (("Limit", limit) for limit in _limits([Rule(limits=quality.limits)]))
        yield _baseline(
            quality.path, f"KL may rise by {quality.tolerance_pct:g}%", quality.updating
        )


def _baseline(path: Path | None, tolerance: str, is_updating: bool) -> Fact:
    how = "this run was to update it, and was not compared with it" if is_updating else tolerance
    return "Baseline", path and f"{path}: {how}"


def _gaps(report: CommandReport) -> Iterator[Fact]:
    """What the report does not cover, which must be said before anyone scrolls."""
    yield "Not measured", skipped_summary(report.skipped)
    for group in grouped(
        (f for f in report.findings if f.code in _GAPS), lambda f: f.code
    ).values():
        yield "Not measured", group_text(group)


def _limits(rules: Sequence[Rule]) -> Iterator[str]:
    for rule in rules:
        for (side, metric, only), bound in rule.limits.items():
            way = "at least" if side == "min" else "at most"
            scope = f" in {only}" * bool(only) + f", for {rule.match}" * (rule.match != "*")
            heading = column(metric).heading if metric in METRICS else metric
            yield f"{heading} {way} {bound:.15g}{scope}"
