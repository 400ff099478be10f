"""`fpq stats`: scale statistics, errors and blocks."""

import math
from functools import partial
from typing import Any

from fpq_kernels.internal import Backend, default_threads
from fpqcli.findings import Finding
from fpqcli.measuring.blocks.choice import choose_blocks
from fpqcli.measuring.case_finder import Subject, find_cases
from fpqcli.measuring.cases import Case
from fpqcli.measuring.figures import CaseResult, pooled, result_of
from fpqcli.measuring.gpu.choice import Gpu, any_gpu, first_gpu, may_choose_gpu, surveyor
from fpqcli.measuring.gpu.late_start import LateGpu
from fpqcli.measuring.outliers.channels import MAX_LINES, Channels
from fpqcli.measuring.outliers.hotspots import find_hotspots, sum_channels
from fpqcli.measuring.report import StatsReport, Wanted
from fpqcli.measuring.tensors import is_plain_simulation, measure_tensors
from fpqcli.results.metrics import IDENTITY, METRICS
from fpqcli.results.rows import Row, dump_keys, format_and_orientation, grouped, sorted_rows
from fpqcli.runtime.devices import Compute, host_backend
from fpqcli.runtime.progress import Progress

#: No stored format is this bad on its own original.
_IMPLAUSIBLE_DB = 6.0
_FLATTERY_DB = 1.0


def stats_report(
    request: Subject, compute: Compute, wanted: Wanted, progress: Progress = lambda *_: None
) -> StatsReport:
    findings: list[Finding] = []
    host = host_backend(compute, findings)
    plan = find_cases(request, host)
    findings += plan.findings
    cases = [case for group in plan.cases for case in group]
    if wanted.blocks:
        wanted.blocks.check(cases, findings)
    movable = [group for group in plan.cases if is_plain_simulation(group)]
    moved = [case for group in movable for case in group]
    asked = {*wanted.metrics, *wanted.also, wanted.sort}
    ranged = "max_blockwise_dynamic_range" in asked

    unmeasured = plan.unmeasured if wanted.skipped_nonfinite else []
    items = [*((group[0].tensor, group) for group in plan.cases), *((t, []) for t in unmeasured)]
    gpu = first_gpu(compute, host, moved, findings)
    late = None
    if gpu is None and host.name == "reference":
        gpu = Gpu(host, "cpu")
    elif gpu is None and compute.ranks.size == 1 and may_choose_gpu(compute, moved):
        start = partial(any_gpu, compute, host, moved, findings)
        late = LateGpu(movable, compute.threads or default_threads(), start)
    channels: dict[Case, Channels] | None = {} if wanted.hotspots and len(items) == 1 else None
    found, used = measure_tensors(request, compute, items, ranged, channels, gpu, late, progress)
    extra_keys = dump_keys(case.tensor for case in cases)
    results = [
        result_of(case, figures, ranged, extra_keys)
        for group, (measured, _) in zip(plan.cases, found, strict=False)
        for case, figures in zip(group, measured, strict=True)
    ]
    shown = wanted.metrics or [
        m.name for m in METRICS.values() if m.name in asked or not m.on_request
    ]
    report = StatsReport(
        command="stats",
        source=request.checkpoint.label,
        backend=_backend_name(used.backend, movable) if used else host.name,
        rows=sorted_rows((result.row for result in results), wanted.sort),
        totals=[
            pooled(group)
            for group in grouped(results, lambda r: format_and_orientation(r.row)).values()
        ],
        columns=[*IDENTITY, *extra_keys, *shown],
        skipped=plan.skipped,
        findings=[*findings, *dict.fromkeys(f for result in results for f in _findings(result))],
        results=results,
        wanted=wanted,
        host=host,
        surveyor=surveyor(gpu if compute.required_gpu else None, host, moved),
        channels=channels or {},
    )
    if overall := _overall(results):
        report.extra["overall"] = overall
    counts = (count for _, count in found[len(plan.cases) :])
    report.skipped_nonfinite = {t.name: n for t, n in zip(unmeasured, counts, strict=True)}
    if wanted.blocks:
        report.block_count, report.blocks = choose_blocks(
            wanted.blocks, results, host, report.surveyor
        )
    return report


def add_hotspots(report: StatsReport, progress: Progress) -> None:
    """If it is about a single tensor."""
    if len({result.case.tensor for result in report.results}) != 1:
        return
    tensor = report.results[0].case.tensor
    parts, (rows, cols) = tensor.view
    for axis, count in (("rows", parts * rows), ("columns", cols)):
        if count > MAX_LINES:
            message = f"it has over {MAX_LINES:,} {axis}, too many to rank."
            report.findings.append(Finding("no-hotspots", "info", tensor.name, message))
    channels = report.channels or sum_channels(report.results, report.host, progress)
    report.hotspots = find_hotspots(report.results, channels)
    report.extra["hotspots"] = [row for found in report.hotspots for row in found.rows()]


def _backend_name(backend: Backend[Any], tensors: list[list[Case]]) -> str:
    formats = {case.format for cases in tensors for case in cases}
    return backend.name if any(map(backend.has_kernels, formats)) else "reference"


def _overall(results: list[CaseResult]) -> list[Row]:
    """The whole model, where tensors differ in format but each has only one."""
    return [
        pooled(group)
        for group in grouped(results, lambda result: result.case.columnwise).values()
        if len({result.case.tensor for result in group}) == len(group)
        and len({result.case.format.name for result in group}) > 1
    ]


def flattered_totals(results: list[CaseResult]) -> list[Finding]:
    """A mask or a table of constants adds signal but no error."""

    def signal(result: CaseResult) -> float:
        return result.figures.sums.errors.xx

    for group in grouped(results, lambda result: format_and_orientation(result.row)).values():
        exact = [result for result in group if result.row["mse"] == 0]
        lossy = sum(signal(result) for result in group if result.row["mse"])
        if lossy and (lift := 10 * math.log10(1 + sum(map(signal, exact)) / lossy)) > _FLATTERY_DB:
            largest = max(exact, key=signal)
            message = (
                f"lossless tensors such as this raise the total {largest.case.label} SQNR by "
                f"{lift:.1f} dB. --exclude leaves them out."
            )
            return [Finding("lossless-in-total", "info", largest.row["name"], message)]
    return []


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
