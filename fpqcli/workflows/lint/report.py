"""Runs every check, and puts the findings together."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.case_finder import CaseList, Subject, find_cases
from fpqcli.measuring.cases import Case
from fpqcli.measuring.figures import CaseResult, Figures, result_of
from fpqcli.measuring.report import StatsReport, Wanted
from fpqcli.results.metrics import ERRORS, IDENTITY, SIZES
from fpqcli.results.rows import Row, dump_keys, grouped, size_totals
from fpqcli.runtime.devices import Compute, host_backend
from fpqcli.runtime.parallel import Job, map_tensors
from fpqcli.runtime.progress import Advance, Progress
from fpqcli.settings.parsing import ORIENTATIONS
from fpqcli.settings.rules import Rule
from fpqcli.workflows.check.baseline import key_of
from fpqcli.workflows.inspect import stored_rows
from fpqcli.workflows.lint import parts, serving
from fpqcli.workflows.lint.codes import CODES
from fpqcli.workflows.lint.configuration import config_mismatches
from fpqcli.workflows.lint.examination import Examined, examine
from fpqcli.workflows.lint.magnitudes import inverted_input_scales

_SEVERITIES = ("error", "warning", "info")
_NOT_COMPARED = ("unpaired", "transform-lost")
_NO_REFERENCE = (
    "swapped nibbles, a wrong scale layout and a wrong gain show only against the original. "
    "Pass --reference ORIGINAL."
)


@dataclass(frozen=True)
class Lint:
    #: The tensor-parallel degree.
    tp: int = 1
    ignore: Sequence[str] = ()


def lint_report(request: Subject, lint: Lint, compute: Compute, progress: Progress) -> StatsReport:
    checkpoint = request.checkpoint
    findings = list(checkpoint.findings)
    host = host_backend(compute, findings)
    # A rule says what a tensor should become. It hides no fault.
    selection = replace(request.selection, rules=[Rule(orientations=ORIENTATIONS["both"])])
    lost = not checkpoint.tensors and any(a.index_faults for _, a in checkpoint.archives)
    tensors = [] if lost else selection.choose(checkpoint, findings)

    plan = CaseList()
    if request.reference or any(tensor.copies and tensor.values for tensor in tensors):
        plan = find_cases(replace(request, selection=selection), host)
    cases = _compared(plan)
    findings += _about_comparison(request, plan, tensors, cases)

    def work(share: Sequence[TensorInfo], compute: Compute, advance: Advance) -> Iterator[Examined]:
        backend = host_backend(compute, [])
        for tensor in share:
            others = plan.arrangements.get(tensor, ())
            yield examine(tensor, cases.get(tensor, ()), others, backend, advance)
            advance(0 if tensor in cases else tensor.numel)

    jobs = [Job.reading(tensor, cases.get(tensor, ())) for tensor in tensors]
    examined = dict(
        zip(tensors, map_tensors(request, compute, work, tensors, jobs, progress), strict=True)
    )
    findings += [finding for found in examined.values() for finding in found.findings]
    findings += _across_tensors(request, lint, examined)
    findings += _unread(tensors, findings)
    findings, ignored = _tidied(findings, lint.ignore)

    extra_keys = dump_keys(tensors)
    results = [
        result_of(case, Figures.of(case, *sums, None), False, extra_keys)
        for tensor, own in cases.items()
        for case, sums in zip(own, examined[tensor].sums, strict=True)
    ]
    rows = _rows(tensors, results, extra_keys, findings)
    errors = [metric.name for metric in ERRORS] * bool(results)
    return StatsReport(
        command="lint",
        source=checkpoint.label,
        backend=host.name,
        rows=rows,
        totals=size_totals(rows),
        columns=[*IDENTITY, *extra_keys, *errors, *(metric.name for metric in SIZES), "passed"],
        skipped=[],
        findings=findings,
        extra={"passed": all(f.severity != "error" for f in findings), "ignored": ignored},
        results=results,
        wanted=Wanted(),
        host=host,
        surveyor=lambda _: host,
    )


def _compared(plan: CaseList) -> dict[TensorInfo, list[Case]]:
    cases = (case for group in plan.cases for case in group if case.origin == "stored")
    return grouped((c for c in cases if c.has_blocks and c.has_error), lambda case: case.tensor)


def _about_comparison(
    request: Subject,
    plan: CaseList,
    tensors: Sequence[TensorInfo],
    cases: Mapping[TensorInfo, object],
) -> Iterator[Finding]:
    quantized = {tensor.name for tensor in tensors if tensor.copies}
    missed = [f for f in plan.findings if f.code in _NOT_COMPARED and f.name in quantized]
    if request.reference and missed and not cases:
        problem = f"no tensor could be compared with it. {missed[0].name}: {missed[0].message}"
        raise FpqError(f"{request.reference.label}: {problem}")
    for finding in missed:
        yield replace(finding, code="unchecked", message=f"it was not compared: {finding.message}")
    yield from (finding for finding in plan.findings if finding.code in CODES)
    if not request.reference and len(cases) < len(quantized):
        yield Finding("unchecked", "info", None, _NO_REFERENCE)


def _across_tensors(
    request: Subject, lint: Lint, examined: Mapping[TensorInfo, Examined]
) -> Iterator[Finding]:
    """These look at every tensor, but report only on those that were chosen."""
    checkpoint = request.checkpoint
    members = grouped(checkpoint.tensors, lambda tensor: tensor.member)
    archives = [
        parts.Modules(prefix, archive, members.get(n, ()))
        for n, (prefix, archive) in enumerate(checkpoint.archives)
    ]
    unscaled = {f.name for f in checkpoint.findings if f.code == "no-scale" and f.name}

    def scale_of(tensor: TensorInfo) -> float:
        if tensor in examined:
            return examined[tensor].scale
        second = tensor.copies[0].tensor_scale
        value = float(second.array.floats().flat[0]) if second else 0.0
        return value if 0 < value < float("inf") else 0.0

    def checks(layers: parts.Modules) -> Iterator[Finding]:
        yield from parts.index_faults(layers)
        yield from parts.broken_tensors(layers, checkpoint.scale_layout is not None)
        yield from parts.scales_that_others_have(layers, unscaled)
        yield from parts.orphans(layers)
        yield from config_mismatches(layers)
        yield from serving.split_blocks(layers, lint.tp) if lint.tp > 1 else ()

    for layers in archives:
        yield from (f for f in checks(layers) if not f.name or request.selection.takes(f.name))
        yield from serving.fused_mismatches(layers, scale_of, examined.__contains__)
    inputs = {t: found.scale for t, found in examined.items() if found.scale and not t.copies}
    yield from inverted_input_scales(inputs, parts.weights_by_module(archives))


def _unread(tensors: Sequence[TensorInfo], findings: Sequence[Finding]) -> list[Finding]:
    named = {finding.name for finding in findings if finding.severity == "error"}
    unread = [
        Finding("unchecked", "warning", t.name, f"fpq cannot read it: {t.reason or t.dtype}.")
        for t in tensors
        if t.name not in named and (t.kind == "unsupported" or t.dtype.startswith("complex"))
    ]
    if not any(tensor.copies or tensor.fault for tensor in tensors):
        message = "no tensor is in a format that fpq reads as quantized, so no scale was checked."
        unread.append(Finding("unchecked", "warning", None, message))
    return unread


def _tidied(
    findings: Sequence[Finding], ignore: Sequence[str]
) -> tuple[list[Finding], dict[str, int]]:
    """Errors first, with a scale that is missing reported once. And how many were ignored."""
    missing = {f.name: f for f in reversed(findings) if f.code == "missing-scale"}
    kept = [
        f
        for f in dict.fromkeys(findings)
        if f.code not in ("missing-scale", "no-scale", "config-mismatch")
        or missing.get(f.name, f) == f
    ]
    ignored = Counter(finding.code for finding in kept if finding.code in ignore)
    kept = [finding for finding in kept if finding.code not in ignore]
    kept.sort(key=lambda f: (_SEVERITIES.index(f.severity), CODES.index(f.code)))
    return kept, dict(sorted(ignored.items()))


def _rows(
    tensors: Sequence[TensorInfo],
    results: Sequence[CaseResult],
    extra_keys: Sequence[str],
    findings: Sequence[Finding],
) -> list[Row]:
    failed = {finding.name for finding in findings if finding.severity == "error"}
    measured = {key_of(result.row): result.row for result in results}
    unmeasured = dict.fromkeys(metric.name for metric in ERRORS if results)
    rows = stored_rows(tensors, extra_keys)
    for n, row in enumerate(rows):
        if measured and (full := measured.get(key_of(row))):
            full |= row
            rows[n] = row = full
        else:
            row |= unmeasured
        row["passed"] = row["name"] not in failed
    return rows
