"""Strict JSON, written a row at a time."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, TextIO

from fpqcli.render.block_rows import block_rows
from fpqcli.results.report import SCHEMA_VERSION, CommandReport
from fpqcli.results.rows import Row

_ENCODE = json.JSONEncoder(allow_nan=False).encode


def write_report(stream: TextIO, report: CommandReport) -> None:
    document: dict[str, Any] = {
        "backend": report.backend,
        "tensors": map(_with_histogram, report.rows),
        "totals": map(_with_histogram, report.totals),
        "skipped": ({"name": item.name, "reason": item.reason} for item in report.skipped),
        "findings": map(asdict, report.findings),
    }
    for key, value in report.extra.items():
        document[key] = map(_with_histogram, value) if isinstance(value, list) else value
    if report.blocks:
        document["blocks"] = _blocks(report)
    write_document(stream, report.command, document)


def write_blocks(stream: TextIO, report: CommandReport) -> None:
    write_document(stream, report.command, {"backend": report.backend, "blocks": _blocks(report)})


def write_document(
    stream: TextIO, command: str, document: Mapping[str, Any], version: int = SCHEMA_VERSION
) -> None:
    """An iterator among the values becomes a list with a line for each item."""
    stream.write(f'{{\n  "schema_version": {version},\n  "command": {_encoded(command)}')
    for key, value in document.items():
        stream.write(f",\n  {_encoded(key)}: ")
        if isinstance(value, Iterator):
            _write_list(stream, value)
        else:
            stream.write(_encoded(value))
    stream.write("\n}\n")


def _write_list(stream: TextIO, items: Iterable[Any]) -> None:
    before = "["
    for item in items:
        stream.write(f"{before}\n    {_encoded(item)}")
        before = ","
    stream.write("[]" if before == "[" else "\n  ]")


def _blocks(report: CommandReport) -> Iterator[Row]:
    return (
        row for batch in (report.blocks() if report.blocks else ()) for row in block_rows(batch)
    )


def _with_histogram(row: Row) -> Row:
    if row.get("scale_histogram") is None:
        return row
    bins = [{"scale_inv": scale, "count": n} for scale, n in sorted(row["scale_histogram"].items())]
    return row | {"scale_histogram": bins}


def _encoded(value: Any) -> str:
    try:
        text = _ENCODE(value)
    except ValueError:
        text = _ENCODE(_finite(value))
    # The same string to a parser, but no command to a CI runner that reads it in a log.
    return text.replace("##[", "#\\u0023[")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
