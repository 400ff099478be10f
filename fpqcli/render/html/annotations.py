"""What the page adds to a report's rows, so that its table and maps can show it."""

from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.render.html.columns import CHANGE, NOT_COMPARED
from fpqcli.render.html.differences import STATUSES
from fpqcli.render.html.quality import layer_rows
from fpqcli.render.html.recipes import recipe_layers
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, tensor_name


def annotated_rows(report: CommandReport) -> list[Row]:
    """Returns the report's rows. One that gains or changes a key is a copy."""
    if report.command == "eval":  # Its own rows are variants, which have sections of their own.
        return (layer_rows if report.rows_key == "models" else recipe_layers)(report)
    rows = list(map(_with_change, report.rows))
    if report.command == "lint":
        unchecked = {finding.name for finding in report.findings if finding.code == "unchecked"}
        return [
            row | {"passed": NOT_COMPARED} if _only_seems_to_pass(row, unchecked) else row
            for row in rows
        ]
    if report.command == "diff":
        return [row | _sides(row) for row in rows]
    if "run" in report.extra:
        return [row | {"name": tensor_name(row)} for row in rows]
    return rows


def _sides(row: Row) -> Row:
    """A tensor that only B has gives its format under `format`, which the page shows as A's."""
    ours, other = row["format"] or "input scale", row["other_format"]
    formats = ("-", ours) if row["status"] == "only-b" else (ours, other)
    return {"format": formats[0], "other_format": formats[1], "status": STATUSES[row["status"]]}


def _with_change(row: Row) -> Row:
    now, before = row.get("sqnr_db"), row.get("baseline_sqnr_db")
    return row if now is None or before is None else row | {CHANGE: now - before}


def _only_seems_to_pass(row: Row, unchecked: set[str | None]) -> bool:
    """Whether lint found no fault in a tensor that it could not read or compare."""
    lacks_original = row["format"] not in BITS and row.get("mse") is None
    return row["passed"] and (lacks_original or row["name"] in unchecked)
