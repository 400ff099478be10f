"""Runs every rule, and puts the findings together in a report."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.case_finder import CaseList, Subject, find_cases
from fpqcli.measuring.cases import Case
from fpqcli.measuring.figures import CaseResult, Figures, pooled, result_of
from fpqcli.measuring.jobs import TensorJob
from fpqcli.measuring.report import StatsReport, Wanted
from fpqcli.results.metrics import ERRORS, IDENTITY, SIZES
from fpqcli.results.rows import Row, dump_keys, format_and_orientation, grouped, size_totals
from fpqcli.runtime.devices import Compute, host_backend
from fpqcli.runtime.parallel import map_tensors
from fpqcli.runtime.progress import Advance, Progress
from fpqcli.settings.parsing import ORIENTATIONS
from fpqcli.settings.rules import Rule
from fpqcli.workflows.check.baseline import key_of
from fpqcli.workflows.inspect import stored_rows
from fpqcli.workflows.lint.codes import CODES
from fpqcli.workflows.lint.modules import Modules
from fpqcli.workflows.lint.per_tensor import Examined, examine
from fpqcli.workflows.lint.rules.config_mismatch import config_mismatches
from fpqcli.workflows.lint.rules.fused_scale_mismatch import fused_mismatches
from fpqcli.workflows.lint.rules.index_mismatch import index_faults
from fpqcli.workflows.lint.rules.inverted_global_scale import inverted_input_scales
from fpqcli.workflows.lint.rules.missing_scale import scales_that_others_have
from fpqcli.workflows.lint.rules.orphan_scale import orphans
from fpqcli.workflows.lint.rules.scale_shape import broken_tensors
from fpqcli.workflows.lint.rules.tp_split import split_blocks

_SEVERITIES = ("error", "warning", "info")
_NOT_COMPARED = ("unpaired", "transform-lost")
_NO_REFERENCE = (
    "swapped nibbles, a wrong scale layout and a wrong gain show only against the original. "
    "Pass --reference ORIGINAL."
)


@dataclass(frozen=True)
class Lint:
    """The settings of the rules."""

    #: The tensor-parallel degree.
    tp: int = 1
    ignore: Sequence[str] = ()


def lint_report(subject: Subject, lint: Lint, compute: Compute, progress: Progress) -> StatsReport:
    """Runs the rules on each tensor and then across tensors, and lists errors first."""
    checkpoint = subject.checkpoint
    findings = list(checkpoint.findings)
    host = host_backend(compute, findings)
    # A rule says what a tensor should become. It hides no fault.
    selection = replace(subject.selection, rules=[Rule(orientations=ORIENTATIONS["both"])])
    lost = not checkpoint.tensors and any(a.index_faults for _, a in checkpoint.archives)
    tensors = [] if lost else selection.choose(checkpoint, findings)

    plan = CaseList()
    if subject.reference or any(tensor.copies and tensor.values for tensor in tensors):
        plan = find_cases(replace(subject, selection=selection), host)
    cases = _compared(plan)
    findings += _about_comparison(subject, plan, tensors, cases)

    def work(share: Sequence[TensorJob], compute: Compute, advance: Advance) -> Iterator[Examined]:
        backend = host_backend(compute, [])
        for job in share:
            others = plan.arrangements.get(job.tensor, ())
            yield examine(job.tensor, job.cases, others, backend, advance)
            advance(0 if job.cases else job.elements)

    jobs = [TensorJob(tensor, cases.get(tensor, ())) for tensor in tensors]
    done = map_tensors(work, jobs, compute, progress, subject.confirm_unchanged, subject.is_local)
    examined = dict(zip(tensors, done, strict=True))
    findings += [finding for found in examined.values() for finding in found.findings]
    findings += _across_tensors(subject, lint, examined)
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
        totals=_totals(rows, results),
        columns=[*IDENTITY, *extra_keys, *errors, *(metric.name for metric in SIZES), "passed"],
        skipped=[],
        findings=findings,
        extra={"passed": all(f.severity != "error" for f in findings), "ignored": ignored},
        results=results,
        inputs=subject.checkpoints,
        wanted=Wanted(),
        host=host,
        surveyor=lambda _: host,
    )


def _totals(rows: Sequence[Row], results: Sequence[CaseResult]) -> list[Row]:
    """Sizes for each format, with its errors only if every one of its rows was compared."""
    compared, totals = grouped(results, lambda r: format_and_orientation(r.row)), size_totals(rows)
    for total in totals:
        if len(own := compared.get(format_and_orientation(total), [])) == total["tensor_count"]:
            errors = pooled(own)
            total |= {metric.name: errors[metric.name] for metric in ERRORS}
    return totals


def _compared(plan: CaseList) -> dict[TensorInfo, list[Case]]:
    cases = (case for group in plan.cases for case in group if case.origin == "stored")
    return grouped((c for c in cases if c.has_blocks and c.has_error), lambda case: case.tensor)


def _about_comparison(
    subject: Subject,
    plan: CaseList,
    tensors: Sequence[TensorInfo],
    cases: Mapping[TensorInfo, object],
) -> Iterator[Finding]:
    quantized = {tensor.name for tensor in tensors if tensor.copies}
    missed = [f for f in plan.findings if f.code in _NOT_COMPARED and f.name in quantized]
    if subject.reference and missed and not cases:
        problem = f"no tensor could be compared with it. {missed[0].name}: {missed[0].message}"
        raise FpqError(f"{subject.reference.label}: {problem}")
    for finding in missed:
        yield replace(finding, code="unchecked", message=f"it was not compared: {finding.message}")
    yield from (finding for finding in plan.findings if finding.code in CODES)
    if not subject.reference and len(cases) < len(quantized):
        yield Finding("unchecked", "info", None, _NO_REFERENCE)


def _across_tensors(
    subject: Subject, lint: Lint, examined: Mapping[TensorInfo, Examined]
) -> Iterator[Finding]:
    """These look at every tensor, but report only on those that were chosen."""
    checkpoint = subject.checkpoint
    members = grouped(checkpoint.tensors, lambda tensor: tensor.member)
    archives = [
        Modules(prefix, archive, members.get(n, ()))
        for n, (prefix, archive) in enumerate(checkpoint.archives)
    ]
    unscaled = {f.name for f in checkpoint.findings if f.code == "no-scale" and f.name}

    def scale_of(tensor: TensorInfo) -> float:
        if tensor in examined:
            return examined[tensor].scale
        second = tensor.copies[0].tensor_scale
        value = float(second.array.floats().flat[0]) if second else 0.0
        return value if 0 < value < float("inf") else 0.0

    def checks(modules: Modules) -> Iterator[Finding]:
        yield from index_faults(modules)
        yield from broken_tensors(modules, checkpoint.scale_layout is not None)
        yield from scales_that_others_have(modules, unscaled)
        yield from orphans(modules)
        yield from config_mismatches(modules)
        yield from split_blocks(modules, lint.tp) if lint.tp > 1 else ()

    for modules in archives:
        yield from (f for f in checks(modules) if not f.name or subject.selection.takes(f.name))
        yield from fused_mismatches(modules, scale_of, examined.__contains__)
    inputs = {t: found.scale for t, found in examined.items() if found.scale and not t.copies}
    yield from inverted_input_scales(
        inputs, {name: t for own in archives for name, t in own.weights.items()}
    )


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
