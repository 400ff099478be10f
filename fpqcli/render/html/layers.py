"""Rows by layer and projection: the map, and each format's spread. Both cover every row."""

from collections.abc import Iterable, Sequence

from fpqcli.analysis.layer_grid import layer_grid
from fpqcli.analysis.report import Row, grouped
from fpqcli.render.html.listing import Listing, failed
from fpqcli.render.text import printable

MAX_LAYERS, MAX_PROJECTIONS = 128, 32
_EVERY_FORMAT = {"rowwise": "every format", "columnwise": "every format, columnwise"}


class Layers:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        names = [_timeless(row) for row in listing.rows]
        self._grid = layer_grid(names, MAX_LAYERS, MAX_PROJECTIONS)
        self._cells = [self._grid.cells[name] for name in names]
        self.projections = list(map(printable, self._grid.projections))

    def by_projection(self, numbers: Iterable[int]) -> dict[int, list[int]]:
        return grouped(numbers, lambda n: self._cells[n][1])

    def map(self) -> Row | None:
        """A cell points to the worst of its rows, for each figure."""
        listing = self.listing
        if not self._grid.has_layers or len(set(self._cells)) < 2:
            return None
        panels = self._panels()
        keys = [c.key for c in listing.figures]
        if len(panels) < len(listing.by_case):
            keys.insert(0 if "damage" in keys else len(keys), "format")
        if "passed" in listing.columns:
            keys.insert(len(keys) if listing.figures else 0, "passed")
        if not keys:
            return None
        return {
            "layers": list(map(printable, self._grid.layers)),
            "keys": keys,
            "panels": [self._panel(label, numbers, keys) for label, numbers in panels.items()],
        }

    def spread(self) -> Row | None:
        """For each figure, format and projection: the worst row, the median one and the best."""
        listing = self.listing
        if len(listing.by_name) < 2 or not listing.figures:
            return None
        groups = [self.by_projection(numbers) for numbers in listing.by_case.values()]
        spread = {}
        for column in listing.figures:
            ranges = []
            for case, projections in enumerate(groups):
                for projection, numbers in projections.items():
                    if ranked := listing.ranked(numbers, column):
                        ends = ranked[0], ranked[(len(ranked) - 1) // 2], ranked[-1]
                        ranges.append([case, projection, len(ranked), *map(listing.position, ends)])
            spread[column.key] = ranges
        return spread

    def _panels(self) -> dict[str, list[int]]:
        """One for each format, unless no tensor has two, when they fit in one."""
        rows = self.listing.rows
        by_orientation = grouped(range(len(rows)), lambda n: rows[n]["orientation"])
        if len(by_orientation) < len(self.listing.by_case) and all(
            len({rows[n]["name"] for n in numbers}) == len(numbers)
            for numbers in by_orientation.values()
        ):
            return {_EVERY_FORMAT[way]: numbers for way, numbers in by_orientation.items()}
        return self.listing.by_case

    def _panel(self, label: str, numbers: Sequence[int], keys: Sequence[str]) -> Row:
        listing = self.listing
        cells = grouped(numbers, self._cells.__getitem__)
        groups = cells.values()
        return {
            "label": label,
            "cells": list(cells),
            "counts": list(map(len, groups)),
            "failures": [sum(failed(listing.rows[n]) for n in group) for group in groups],
            "worst": {
                key: [listing.position(listing.worst(g, listing.columns[key])) for g in groups]
                for key in keys
            },
        }


def _timeless(row: Row) -> str:
    """The steps and ranks of a dump's tensor share a cell."""
    name: str = row["name"]
    in_dump = row.get("step") is not None or row.get("rank") is not None
    return name.rpartition("/")[2] if in_dump else name
