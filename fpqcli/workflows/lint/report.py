"""Runs every rule, and puts the findings together in a report."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.judging.changed_tensor import PlainTensors
from fpqcli.judging.whole_model import review_model
from fpqcli.measuring.case_finder import CaseList, Subject, find_cases
from fpqcli.measuring.cases import Case
from fpqcli.measuring.figures import CaseResult, Figures, pooled, result_of
from fpqcli.measuring.jobs import TensorJob
from fpqcli.measuring.report import StatsReport, Wanted
from fpqcli.measuring.stored_rows import stored_rows
from fpqcli.results.metrics import ERRORS, IDENTITY, SIZES
from fpqcli.results.rows import Row, dump_keys, format_and_orientation, grouped, key_of, size_totals
from fpqcli.runtime.devices import Compute, host_backend
from fpqcli.runtime.parallel import map_tensors
from fpqcli.runtime.progress import Advance, Progress
from fpqcli.settings.parsing import ORIENTATIONS
from fpqcli.settings.rules import SETTING, Rule
from fpqcli.workflows.lint.across_tensors import Lint, across_tensors
from fpqcli.workflows.lint.codes import CODES
from fpqcli.workflows.lint.per_tensor import Examined, examine

_SEVERITIES = ("error", "warning", "info")
_NOT_COMPARED = ("unpaired", "transform-lost")
_NO_REFERENCE = (
    "swapped nibbles, a wrong scale layout and a wrong gain show only against the original. "
    "Pass --reference ORIGINAL."
)


def lint_report(subject: Subject, lint: Lint, compute: Compute, progress: Progress) -> StatsReport:
    """Runs the rules on each tensor and then across tensors, and lists errors first."""
    checkpoint = subject.checkpoint
    findings = list(checkpoint.findings)
    host = host_backend(compute, findings)
    # A rule says what a tensor should become. It hides no fault, but may accept a setting.
    accepted = [rule for rule in subject.selection.rules if rule.match.startswith(SETTING)]
    selection = replace(
        subject.selection, rules=[*accepted, Rule(orientations=ORIENTATIONS["both"])]
    )
    lost = not checkpoint.tensors and any(a.index_faults for _, a in checkpoint.archives)
    tensors = [] if lost else selection.choose(checkpoint, findings)

    plan = CaseList()
    if subject.reference or any(tensor.copies and tensor.values for tensor in tensors):
        plan = find_cases(replace(subject, selection=selection), host)
    cases = _compared(plan)
    findings += _about_comparison(replace(subject, selection=selection), plan, tensors, cases)
    plain = plan.reference and PlainTensors(plan.reference)
    # These are compared as they are read, on every core.
    comparable = {tensor for tensor in tensors if plain and plain.is_comparable(tensor)}

    def work(share: Sequence[TensorJob], compute: Compute, advance: Advance) -> Iterator[Examined]:
        backend = host_backend(compute, [])
        for job in share:
            others = plan.arrangements.get(job.tensor, ())
            found = examine(job.tensor, job.cases, others, backend, advance)
            if plain and job.tensor in comparable and not found.findings:
                found.findings += plain.changes(job.tensor)
            yield found
            advance(0 if job.cases else job.elements)

    jobs = [TensorJob(tensor, cases.get(tensor, ())) for tensor in tensors]
    done = map_tensors(work, jobs, compute, progress, subject.confirm_unchanged, subject.is_local)
    examined = dict(zip(tensors, done, strict=True))
    findings += [finding for found in examined.values() for finding in found.findings]
    findings += across_tensors(subject, lint, examined, host)
    # Names that no engine knows are a fault of the file, and explain why nothing pairs.
    if subject.reference and not cases and all(f.code != "stray-tensor" for f in findings):
        for missed in _missed(plan, tensors):
            problem = f"no tensor could be compared with it. {missed.name}: {missed.message}"
            raise FpqError(f"{subject.reference.label}: {problem}")
    review = review_model(
        checkpoint, plan.reference, selection, host, {*cases, *comparable}, has_dump=bool(lint.dump)
    )
    findings += review.findings
    findings += _unread(tensors, findings)
    findings, ignored = _tidied(findings, lint.ignore)

    extra_keys = dump_keys(tensors)
    results = [
        result_of(case, Figures.of(case, *sums, None), False, extra_keys)
        for tensor, tensor_cases in cases.items()
        for case, sums in zip(tensor_cases, examined[tensor].sums, strict=True)
    ]
    rows = _rows(tensors, results, extra_keys, findings)
    errors = [metric.name for metric in ERRORS] * bool(results)
    report = StatsReport(
        command="lint",
        source=checkpoint.label,
        backend=host.name,
        rows=rows,
        totals=_totals(rows, results),
        columns=[*IDENTITY, *extra_keys, *errors, *(metric.name for metric in SIZES)],
        skipped=[],
        findings=findings,
        extra={"ignored": ignored},
        results=results,
        inputs=subject.checkpoints,
        wanted=Wanted(),
        host=host,
        surveyor=lambda _: host,
    )
    report.conclude(not_checked=review.not_checked)
    return report


def _totals(rows: Sequence[Row], results: Sequence[CaseResult]) -> list[Row]:
    """Sizes for each format, with its errors only if every one of its rows was compared."""
    compared, totals = grouped(results, lambda r: format_and_orientation(r.row)), size_totals(rows)
    for total in totals:
        if len(members := compared.get(format_and_orientation(total), [])) == total["tensor_count"]:
            errors = pooled(members)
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
    for finding in _missed(plan, tensors):
        yield replace(finding, code="unchecked", message=f"it was not compared: {finding.message}")
    yield from (f for f in plan.findings if f.code in CODES and f.code != "unpaired-reference")
    if not subject.reference and len(cases) < len(quantized):
        yield Finding("unchecked", "info", None, _NO_REFERENCE)


def _missed(plan: CaseList, tensors: Sequence[TensorInfo]) -> list[Finding]:
    quantized = {tensor.name for tensor in tensors if tensor.copies}
    return [f for f in plan.findings if f.code in _NOT_COMPARED and f.name in quantized]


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
    """Returns the findings, errors first and each fault once, and the counts of those ignored."""
    missing = {f.name: f for f in reversed(findings) if f.code == "missing-scale" and f.name}
    misdeclared = {f.name for f in findings if (f.code, f.severity) == ("config-mismatch", "error")}
    misdeclared -= missing.keys()

    def repeats_another(f: Finding) -> bool:
        if f.code in ("missing-scale", "no-scale", "config-mismatch"):
            return missing.get(f.name or "", f) != f
        return f.code == "scale-name" and f.name in misdeclared

    kept = [finding for finding in dict.fromkeys(findings) if not repeats_another(finding)]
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
