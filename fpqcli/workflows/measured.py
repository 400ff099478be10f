"""Measures a checkpoint into the report that `stats` prints and `check` judges."""

from typing import Any

from fpq_kernels.internal import Backend
from fpqcli.findings import Finding
from fpqcli.measuring.blocks.choice import choose_blocks
from fpqcli.measuring.case_finder import Subject, find_cases
from fpqcli.measuring.cases import Case
from fpqcli.measuring.figures import CaseResult, pooled, result_of
from fpqcli.measuring.gpu.choice import surveyor
from fpqcli.measuring.jobs import TensorJob
from fpqcli.measuring.output_metrics import add_output_metrics, dump_for
from fpqcli.measuring.report import StatsReport, Wanted
from fpqcli.measuring.tensors import Measurer, is_plain_simulation
from fpqcli.results.metrics import IDENTITY, METRICS
from fpqcli.results.rows import Row, dump_keys, format_and_orientation, grouped, sorted_rows
from fpqcli.runtime.devices import Compute, host_backend
from fpqcli.runtime.progress import Progress, Stages
from fpqcli.workflows.request import MeasureRequest

#: No stored format is this bad on its own original.
_IMPLAUSIBLE_DB = 6.0


def measured_report(
    request: MeasureRequest, subject: Subject, wanted: Wanted, stage: Stages
) -> StatsReport:
    """The report that `stats` prints and `check` judges, with output errors if there is a dump."""
    keys, compute = [*wanted.metrics, *wanted.also, wanted.sort], request.compute
    if dump := dump_for(request.dump, keys, request.weight_only):
        request.protect(dump.paths)
    with stage("measured", "elements") as progress:
        report = stats_report(subject, compute, wanted, progress)
    if dump:
        with stage("multiplied", "pairs") as progress:
            add_output_metrics(report, dump, request.weight_only, compute.threads, progress)
    return report


def stats_report(
    subject: Subject, compute: Compute, wanted: Wanted, progress: Progress = lambda *_: None
) -> StatsReport:
    """Finds each tensor's cases, measures them, and makes a row of each."""
    findings: list[Finding] = []
    host = host_backend(compute, findings)
    listed = find_cases(subject, host)
    listed.require_readable(subject.checkpoint.label)
    findings += listed.findings
    cases = [case for group in listed.cases for case in group]
    if wanted.blocks:
        wanted.blocks.check(cases, findings)

    asked = {*wanted.metrics, *wanted.also, wanted.sort}
    ranged = "max_blockwise_dynamic_range" in asked
    unmeasured = listed.unmeasured if wanted.skipped_nonfinite else []
    jobs = [TensorJob(group[0].tensor, group) for group in listed.cases]
    jobs += [TensorJob(tensor, ()) for tensor in unmeasured]
    measurer = Measurer(host, ranged, {} if wanted.hotspots and len(jobs) == 1 else None)
    found = measurer.measure(subject, jobs, compute, findings, progress)

    movable = [case for group in listed.cases if is_plain_simulation(group) for case in group]
    extra_keys = dump_keys(case.tensor for case in cases)
    results = [
        result_of(case, figures, ranged, extra_keys)
        for group, (measured, _) in zip(listed.cases, found, strict=False)
        for case, figures in zip(group, measured, strict=True)
    ]
    shown = wanted.metrics or [
        m.name for m in METRICS.values() if m.name in asked or not m.on_request
    ]
    report = StatsReport(
        command="stats",
        source=subject.checkpoint.label,
        backend=_backend_name(measurer.gpu.backend, movable) if measurer.gpu else host.name,
        rows=sorted_rows((result.row for result in results), wanted.sort),
        totals=[
            pooled(group)
            for group in grouped(results, lambda r: format_and_orientation(r.row)).values()
        ],
        columns=[*IDENTITY, *extra_keys, *shown],
        skipped=listed.skipped,
        findings=[*findings, *dict.fromkeys(f for result in results for f in _findings(result))],
        results=results,
        wanted=wanted,
        host=host,
        surveyor=surveyor(measurer.gpu if compute.required_gpu else None, host, movable),
        channels=measurer.channels or {},
        inputs=subject.checkpoints,
        reference=listed.reference,
    )
    if overall := _overall(results):
        report.extra["overall"] = overall
    counts = (count for _, count in found[len(listed.cases) :])
    report.skipped_nonfinite = {t.name: n for t, n in zip(unmeasured, counts, strict=True)}
    if wanted.blocks:
        report.block_count, report.blocks = choose_blocks(
            wanted.blocks, results, host, report.surveyor
        )
    return report


def _backend_name(backend: Backend[Any], cases: list[Case]) -> str:
    formats = {case.format for case in cases}
    return backend.name if any(map(backend.has_kernels, formats)) else "reference"


def _overall(results: list[CaseResult]) -> list[Row]:
    """The whole model, where tensors differ in format but each has only one."""
    return [
        pooled(group)
        for group in grouped(results, lambda result: result.case.columnwise).values()
        if len({result.case.tensor for result in group}) == len(group)
        and len({result.case.format.name for result in group}) > 1
    ]


def _findings(result: CaseResult) -> list[Finding]:
    row, case = result.row, result.case
    messages = {}
    if row["nonfinite"]:
        count = row["nonfinite"]
        messages["nonfinite"] = f"{count:,} NaN or Inf value{'s' * (count > 1)}, measured as zero."
    if row["flushed_blocks"]:
        count = f"{row['flushed_blocks']:,} of {row['block_count']:,}"
        messages["flushed-blocks"] = f"{case.label} flushes {count} blocks to zero."
    paired = case.origin == "stored" and not (case.has_blocks and case.tensor.values)
    if paired and row["sqnr_db"] is not None and row["sqnr_db"] < _IMPLAUSIBLE_DB:
        messages["reference-mismatch"] = (
            f"{row['sqnr_db']:.1f} dB is too low for {case.label}. The reference may not be its "
            f"original{', or the scales may be in another layout' * case.has_blocks}."
        )
    return [Finding(code, "warning", row["name"], message) for code, message in messages.items()]
