"""The JSON document of a report, which docs/results.md describes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TextIO

from fpqcli.results.block_rows import block_rows
from fpqcli.results.json_text import write_document
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row


def write_report(stream: TextIO, report: CommandReport) -> None:
    """Writes the whole report, a row at a time."""
    write_document(stream, report.command, document_of(report))


def document_of(report: CommandReport) -> dict[str, Any]:
    """The keys of the document after `schema_version` and `command`. Lists are iterators."""
    document: dict[str, Any] = {
        "backend": report.backend,
        "tensors": [],
        report.rows_key: map(_with_histogram, report.rows),
        "totals": map(_with_histogram, report.totals),
        "skipped": ({"name": item.name, "reason": item.reason} for item in report.skipped),
        "findings": map(asdict, report.findings),
    }
    for key, value in report.extra.items():
        is_list = isinstance(value, Sequence) and not isinstance(value, str)
        document[key] = map(_with_histogram, value) if is_list else value
    if verdict := report.verdict:
        document |= {"passed": verdict.passed, "failures": map(asdict, verdict.failures)}
        document["not_checked"] = iter(verdict.not_checked)
    if report.blocks:
        document["blocks"] = _blocks(report)
    return document


def write_blocks(stream: TextIO, report: CommandReport) -> None:
    """Writes only the chosen blocks, for `--dump-blocks`."""
    write_document(stream, report.command, {"backend": report.backend, "blocks": _blocks(report)})


def _blocks(report: CommandReport) -> Iterator[Row]:
    return (
        row for batch in (report.blocks() if report.blocks else ()) for row in block_rows(batch)
    )


def _with_histogram(row: Any) -> Any:
    if not isinstance(row, dict) or not isinstance(row.get("scale_histogram"), Mapping):
        return row
    bins = [{"scale_inv": scale, "count": n} for scale, n in sorted(row["scale_histogram"].items())]
    return row | {"scale_histogram": bins}
