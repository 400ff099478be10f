"""The charts that group a report's rows by layer and projection."""

from collections.abc import Iterable, Sequence

from fpqcli.checkpoints.opening import name_without_place
from fpqcli.measuring.figures import CaseResult
from fpqcli.render.html.layer_grid import layer_grid
from fpqcli.render.html.listing import Listing, failed
from fpqcli.render.text import printable
from fpqcli.results.rows import Row, grouped

MAX_LAYERS, MAX_PROJECTIONS = 128, 32


class LayerCharts:
    """Builds the data of the layer map and of the chart that compares formats."""

    def __init__(self, listing: Listing, results: Iterable[CaseResult]) -> None:
        self.listing = listing
        # The steps and ranks of a dump's tensor share a cell.
        dumped = {r.case.tensor for r in results if "step" in r.row}
        timeless = {tensor.name: name_without_place(tensor) for tensor in dumped}
        names: list[str] = [timeless.get(row["name"]) or row["name"] for row in listing.rows]
        roles = 1
        if "role" in listing.columns:
            # A log has several rows for a projection. The grid drops one ".weight" from a name.
            roles, names = 2, [f"{name}.weight" for name in names]
        self._grid = layer_grid(names, MAX_LAYERS, MAX_PROJECTIONS * roles)
        self._cells = [self._grid.cells[name] for name in names]
        self.projections = list(map(printable, self._grid.projections))

    def by_projection(self, numbers: Iterable[int]) -> dict[int, list[int]]:
        """Groups row numbers by the index of their projection."""
        return grouped(numbers, lambda n: self._cells[n][1])

    def map(self) -> Row | None:
        """Returns the layer map, in which each cell points to its worst row for each figure."""
        listing = self.listing
        if not self._grid.has_layers or len(set(self._cells)) < 2:
            return None
        panels = self._panels()
        keys = [c.key for c in listing.figures]
        if len(panels) < len(listing.by_case):
            keys.insert(0 if "damage" in keys else len(keys), "format")
        if "passed" in listing.columns:
            # A diff has no figure for a tensor that is on one side only, so its result leads.
            has_every_figure = listing.figures and "status" not in listing.columns
            keys.insert(len(keys) if has_every_figure else 0, "passed")
        if not keys:
            return None
        return {
            "layers": list(map(printable, self._grid.layers)),
            "keys": keys,
            "panels": [self._panel(label, numbers, keys) for label, numbers in panels.items()],
        }

    def spread(self) -> Row | None:
        """Returns the worst, median and best row for each figure, format and projection."""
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
                        mark = {"index": case, "projection": projection, "count": len(ranked)}
                        ranges.append(mark | {"rows": list(map(listing.position, ends))})
            spread[column.key] = ranges
        return spread

    def _panels(self) -> dict[str, list[int]]:
        """One for each format, unless no tensor has two, when they fit in one."""
        rows, by_case = self.listing.rows, self.listing.by_case
        numbers = range(len(rows))
        if "status" in self.listing.columns:
            return {"A against B": list(numbers)}
        for panels in (
            {"every format": list(numbers)},
            grouped(numbers, lambda n: f"every format, {rows[n]['orientation']}"),
        ):
            if len(panels) < len(by_case) and all(
                len({rows[n]["name"] for n in members}) == len(members)
                for members in panels.values()
            ):
                return panels
        return by_case

    def _panel(self, label: str, numbers: Sequence[int], keys: Sequence[str]) -> Row:
        listing = self.listing
        cells = grouped(numbers, self._cells.__getitem__)
        groups = cells.values()
        return {
            "label": label,
            "cells": list(cells),
            "counts": list(map(len, groups)),
            "failures": [sum(failed(listing.rows[n]) for n in group) for group in groups],
            "nonfinite": [
                sum(bool(listing.rows[n].get("nonfinite")) for n in group) for group in groups
            ],
            "worst": {
                key: [listing.position(listing.worst(g, listing.columns[key])) for g in groups]
                for key in keys
            },
        }
