"""The rows that the page holds. Every other part of the page points into them."""

import math
from collections.abc import Sequence
from typing import Any

from fpqcli.checkpoints.opening import natural_order
from fpqcli.measuring.report import StatsReport
from fpqcli.render.html.annotations import annotated_rows
from fpqcli.render.html.columns import Column, columns_of, compact, leading, telling
from fpqcli.render.html.differences import DIFF_COLUMNS
from fpqcli.render.html.recipes import RECIPE_COLUMNS
from fpqcli.render.text import case_label
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, grouped

MAX_ROWS = 50_000
#: Above this many rows the table has only its leading columns.
MAX_FULL_ROWS = 5_000
_LEADING_FIGURES = 4
_CASE_KEYS = ("format", "orientation")


class Listing:
    """Chooses which rows and columns of a report the page holds, and ranks its tensors.

    A row's `number` is its index in the report. Its `position` is its index on the page.
    """

    def __init__(self, report: CommandReport) -> None:
        self.rows = annotated_rows(report)
        special = {"diff": DIFF_COLUMNS, "eval": RECIPE_COLUMNS}.get(report.command)
        self.columns = columns_of(self.rows, special)
        wanted = report.wanted if isinstance(report, StatsReport) else None
        asked = [*wanted.metrics, *wanted.also, wanted.sort or ""] if wanted else []
        asked += getattr(report, "metrics", ())
        asked = [key for key in asked if key in self.columns and self.columns[key].unit]
        self.figures = telling(self.columns, asked)
        self.is_full = len(self.rows) <= MAX_FULL_ROWS
        most = max(_LEADING_FIGURES, len(set(asked))) if self.is_full else _LEADING_FIGURES
        self.leading = leading(self.columns, asked, most)
        self.figures = [c for c in self.figures if self.is_full or c in self.leading]

        numbers = range(len(self.rows))
        self.by_case: dict[str, list[int]] = grouped(numbers, lambda n: case_label(self.rows[n]))
        by_name: dict[str, list[int]] = grouped(numbers, lambda n: self.rows[n]["name"])
        #: The numbers of each tensor's rows, with the worst tensor first.
        self.by_name = {name: by_name[name] for name in self._worst_names()}
        self._positions: dict[int, int] = {}
        if len(self.rows) <= MAX_ROWS:
            self._positions = {n: n for n in numbers}
        for group in self.by_name.values():
            if len(self._positions) + len(group) > MAX_ROWS:
                break
            self.position(group[0])

    def position(self, number: int) -> int:
        """Returns a row's position, first adding its tensor's rows to the page if necessary."""
        if number not in self._positions:
            for sibling in self.by_name[self.rows[number]["name"]]:
                self._positions[sibling] = len(self._positions)
        return self._positions[number]

    def holds(self, number: int) -> bool:
        """Whether the row is on the page."""
        return number in self._positions

    def held(self, name: str | None, like: Row) -> int | None:
        """Returns the position of one of a tensor's rows, or None if it is not on the page.

        It prefers the row with the format and orientation of `like`, and then a row that failed.
        """

        def unlike(number: int) -> tuple[int, bool]:
            row = self.rows[number]
            return sum(row[key] != like.get(key) for key in _CASE_KEYS), not failed(row)

        numbers = None if name is None else self.by_name.get(name)
        return self._positions.get(min(numbers, key=unlike)) if numbers else None

    def worst(self, numbers: Sequence[int], column: Column) -> int:
        """Returns the number of the worst row in this column. NaN and Inf are worst of all."""

        def badness(n: int) -> tuple[bool, float]:
            row = self.rows[n]
            return bool(column.unit and row.get("nonfinite")), column.badness(row)

        return max(numbers, key=badness)

    def ranked(self, numbers: Sequence[int], column: Column) -> list[int]:
        """Returns the numbers of the rows that have a value in this column, worst first."""
        known = (n for n in numbers if column.value(self.rows[n]) is not None)
        return sorted(known, key=lambda n: column.badness(self.rows[n]), reverse=True)

    @property
    def left_out(self) -> list[Column]:
        """Columns that the table has no room for."""
        return [] if self.is_full else [c for c in self.columns.values() if c not in self.leading]

    def table(self) -> Row:
        """Returns the table's data. Call it last, since other parts of the page may add rows."""
        rows = [self.rows[n] for n in self._positions]
        tensors = {name: n for n, name in enumerate(self.by_name)}
        cases = {label: n for n, label in enumerate(self.by_case)}
        left_out = self.left_out
        return {
            "rowCount": len(self.rows),
            "tensorCount": len(self.by_name),
            "figures": [column.key for column in self.figures],
            "tensor": [tensors[row["name"]] for row in rows],
            "case": [cases[case_label(row)] for row in rows],
            "nonfinite": [n for n, row in enumerate(rows) if row.get("nonfinite")],
            "leading": [column.key for column in self.leading],
            "columns": [
                column.describe() | ({} if column in left_out else _cells(column, rows))
                for column in self.columns.values()
            ],
        }

    def _worst_names(self) -> list[str]:
        """Failures and NaN first. Then formats take turns, as their errors are not alike."""
        standing = [math.inf] * len(self.rows)
        # One outlier can raise sqnr_db while it wipes out the rest, so each figure has a say.
        for column in [c for c in self.figures if c.better][:3] or self.figures[:1]:
            badness = [column.badness(row) for row in self.rows]
            for numbers in self.by_case.values():
                for rank, n in enumerate(sorted(numbers, key=badness.__getitem__, reverse=True)):
                    standing[n] = min(standing[n], rank + 0.5 * (column is not self.figures[0]))
        order = sorted(
            range(len(self.rows)),
            key=lambda n: (
                not failed(self.rows[n]),
                not self.rows[n].get("nonfinite"),
                standing[n],
            ),
        )
        return list(dict.fromkeys(self.rows[n]["name"] for n in order))


def failed(row: Row) -> bool:
    """Whether the row broke a limit or has an error."""
    return row.get("passed") is False


def _cells(column: Column, rows: Sequence[Row]) -> Row:
    """What to show, and what to sort by: a figure, or else a rank."""
    texts = [column.text(row) for row in rows]
    values: list[Any] = [column.value(row) for row in rows]
    numeric = column.key != "passed" and all(
        value is None or type(value) in (int, float) for value in values
    )
    if numeric:
        values = list(map(compact, values))
    else:
        ranks = {text: n for n, text in enumerate(sorted(dict.fromkeys(texts), key=natural_order))}
        values = [ranks[text] for text in texts]
    return {"numeric": numeric, "text": texts, "values": values}
