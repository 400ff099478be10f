"""CSV that a spreadsheet opens without running or reinterpreting anything."""

import csv
from itertools import product, repeat
from typing import Any, TextIO

from fpqcli.render.text import printable, shape_text
from fpqcli.results.block_rows import block_rows
from fpqcli.results.report import CommandReport

_PER_BLOCK = ("name", "format", "orientation", "index", "scale_inv", "scale_code", "amax", "mse")


def write_report(stream: TextIO, report: CommandReport) -> None:
    """Writes a line for each row of the report."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(report.columns)
    for row in report.all_rows() if report.all_rows else report.rows:
        writer.writerow(_cell(key, row.get(key)) for key in report.columns)


def write_blocks(stream: TextIO, report: CommandReport) -> None:
    """Writes a line for each element of the chosen blocks."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow([*_PER_BLOCK, "row", "col", "value", "code", "dequantized"])
    for batch in report.blocks() if report.blocks else ():
        for row in block_rows(batch):
            shared = [str(_cell(key, row[key])) for key in _PER_BLOCK]
            places = product(range(*row["rows"]), range(*row["cols"]))
            elements = zip(
                row["values"] or repeat(""), row["codes"], row["dequantized"], strict=False
            )
            writer.writerows(
                (*shared, *at, *element) for at, element in zip(places, elements, strict=True)
            )


def _cell(key: str, value: Any) -> Any:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return " ".join(map(str, value)) if key == "tp_degrees" else shape_text(value)
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return value
