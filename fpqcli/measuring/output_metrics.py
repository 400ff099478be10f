"""`--dump`: adds the error of each layer's output to a finished report."""

from collections.abc import Iterable
from pathlib import Path

from fpqcli.checkpoints.dumps import HOW_TO_CAPTURE, Dump, open_dump
from fpqcli.checkpoints.input_scales import input_scales
from fpqcli.errors import FileError, FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.cases import Case
from fpqcli.measuring.output_error.products import Trial, measure_outputs
from fpqcli.measuring.output_error.sums import OutputSums
from fpqcli.measuring.report import StatsReport
from fpqcli.results.metrics import NEEDS_DUMP
from fpqcli.results.rows import format_and_orientation, grouped, sorted_rows
from fpqcli.runtime.progress import Progress


def dump_for(location: Path | None, keys: Iterable[str | None], weight_only: bool) -> Dump | None:
    """Opens the dump, having made sure that it can give the metrics that were asked for."""
    asked = [key for key in keys if key in NEEDS_DUMP]
    if location is None:
        for needs_it in (*asked, *["--weight-only"] * weight_only):
            raise FpqError(f"{needs_it} needs --dump DIR. {HOW_TO_CAPTURE}")
        return None
    dump = open_dump(location)
    if "sensitivity" in asked and not dump.backward_passes:
        problem = "sensitivity needs gradients, and it has none"
        raise FileError(location, f"{problem}. Run a backward pass inside `fpqcli.capture`.")
    return dump


def add_output_metrics(
    report: StatsReport, dump: Dump, weight_only: bool, threads: int | None, progress: Progress
) -> None:
    """Adds `output_sqnr_db` and `sensitivity`, as null for a row with no layer or original."""
    cases = [result.case for result in report.results]
    recordings = dump.recordings(report.inputs[0])
    if not any(case.tensor in recordings for case in cases):
        problem = f"it has no layer for any of the tensors chosen from {report.source}"
        raise FileError(dump.label, f"{problem}. Choose one such as {next(iter(recordings)).name}.")
    usable = (c for c in cases if c.tensor in recordings and _is_comparable(c, weight_only))
    trials, stored = [], input_scales(report.inputs[0])
    for group in grouped(usable, lambda case: (case.tensor, id(case.basis))).values():
        recording = recordings[group[0].tensor]
        amax = None if weight_only else recording.amax
        trials.append(Trial(group, recording, amax, stored.get(group[0].tensor)))
    sums = report.output_sums = measure_outputs(
        trials, dump.backward_passes, report.host, threads, report.findings, progress
    )
    dump.confirm_unchanged()

    for result in report.results:
        result.row.update(pooled_outputs(report, [result.case]))
    by_total = grouped(report.results, lambda result: format_and_orientation(result.row))
    for total in report.totals:
        total |= pooled_outputs(report, (r.case for r in by_total[format_and_orientation(total)]))
    for total in report.extra.get("overall", ()):
        columnwise = total["orientation"] == "columnwise"
        total |= pooled_outputs(report, (c for c in cases if c.columnwise == columnwise))
    if not report.wanted.metrics:
        report.columns = list(dict.fromkeys([*report.columns, *NEEDS_DUMP]))
    if report.wanted.sort in NEEDS_DUMP:
        report.rows = sorted_rows(report.rows, report.wanted.sort)
    if not dump.backward_passes:
        message = "the dump has no gradients, so there is no sensitivity."
        report.findings.append(Finding("no-gradients", "info", None, message))
    for case in (c for c in cases if c.tensor in recordings and c not in sums and c.has_error):
        message = "its inputs are rescaled, so only --weight-only gives its output error."
        report.findings.append(Finding("inputs-rescaled", "warning", case.tensor.name, message))


def pooled_outputs(report: StatsReport, cases: Iterable[Case]) -> dict[str, float | None]:
    """The output metrics of these cases together. It is empty for a report without a dump."""
    if (sums := report.output_sums) is None:
        return {}
    return sum((sums[case] for case in cases if case in sums), OutputSums()).keys()


def _is_comparable(case: Case, weight_only: bool) -> bool:
    return case.has_error and (weight_only or case.column_factors is None)
