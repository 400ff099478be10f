"""What choosing a tensor shows: its scales, a map of its block error, and its worst blocks."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import TextIO

import numpy as np

from fpqcli.measuring.blocks.error_map import BlockMap, map_blocks
from fpqcli.measuring.blocks.reader import BATCH_ITEMS, BlockReader
from fpqcli.measuring.figures import CaseResult
from fpqcli.measuring.outliers.hotspots import value_lines
from fpqcli.measuring.report import StatsReport
from fpqcli.render.html.differences import first_difference
from fpqcli.render.html.document import packed
from fpqcli.render.html.listing import Listing
from fpqcli.render.progress import ProgressBar
from fpqcli.render.text import number
from fpqcli.results.block_rows import block_rows
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row

MAX_DETAILED_ROWS = 4_000
#: The most outlier rows, and the most outlier columns, that the page names for one tensor.
MAX_OUTLIERS = 12
#: Rows that the browser unpacks together.
_PACK_ROWS = 64
#: The room kept for the index of the packs.
_INDEX_BYTES = 8 * MAX_DETAILED_ROWS
#: The cells of all maps together, and the fewest for one map.
_ALL_CELLS, _MIN_CELLS = 2_500_000, 1_000
#: A report of few rows has room for more blocks of each.
_FEW_ROWS, _BLOCKS_OF_FEW, _BLOCKS_OF_MANY = 100, 8, 3
#: A larger block shows only this many elements: those with the most error.
_MAX_ELEMENTS = 32

#: A cell is one character: how many steps it lies below the worst, rounded towards the worst.
_STEP_DB, _STEPS, _FIRST_CHARACTER = 0.5, 80, ord("(")
_EXACT = ord("~")


@dataclass
class Details:
    """The details of many rows, in packs that the browser unpacks on demand."""

    #: Each maps a row's position to its detail.
    packs: list[str] = field(default_factory=list)
    #: The positions in each pack.
    positions: list[list[int]] = field(default_factory=list)
    tensor_count: int = 0

    def text(self) -> str:
        """Returns a line that indexes the packs, and then a line for each pack."""
        index = packed({"positions": self.positions, "tensorCount": self.tensor_count})
        return "\n".join([index, *self.packs])


def rows_with_detail(report: CommandReport) -> dict[int, CaseResult | None]:
    """Returns the numbers of the rows that have more to show, with the result behind each."""
    if not isinstance(report, StatsReport):
        return {n: None for n, row in enumerate(report.rows) if row.get("first_block_bytes")}
    by_row = {id(result.row): result for result in report.results}
    return {n: by_row[id(row)] for n, row in enumerate(report.rows) if id(row) in by_row}


def details_of(
    report: CommandReport, listing: Listing, room: int, stream: TextIO | None
) -> Details:
    """Builds the details of the worst tensors first, until they fill `room` bytes."""
    results = rows_with_detail(report)
    sizes = {n: result.case.tensor.numel if result else 0 for n, result in results.items()}
    batches = list(_batches(listing, results))
    count = sum(len(group) for batch in batches for group in batch)
    cells = max(_MIN_CELLS, _ALL_CELLS // max(count, 1))
    blocks = _BLOCKS_OF_FEW if count <= _FEW_ROWS else _BLOCKS_OF_MANY
    total = sum(sizes[n] for b in batches for group in b for n in group)
    left_out = listing.left_out

    room -= _INDEX_BYTES
    details = Details()
    with ProgressBar(stream, "mapped") as progress:
        for batch in batches:
            pack: dict[int, Row] = {}
            outliers: dict[int, list[Row]] = {}
            for n in (n for group in batch for n in group):
                if (result := results[n]) and isinstance(report, StatsReport):
                    detail = _detail(result, report, cells, blocks)
                    if "map" in detail:  # The formats of one original share its outliers.
                        if (basis := id(result.case.basis)) not in outliers:
                            outliers[basis] = _outliers(result, report)
                        detail["map"]["outliers"] = outliers[basis]
                else:
                    detail = {"difference": first_difference(report.rows[n])}
                detail["figures"] = {c.key: c.text(listing.rows[n]) for c in left_out}
                pack[listing.position(n)] = detail
                progress(sizes[n], max(total, 1))
            text = packed(pack)
            if (room := room - len(text) - 1) < 0:
                break
            details.packs.append(text)
            details.positions.append(list(pack))
            details.tensor_count += len(batch)
    return details


def _batches(listing: Listing, results: Container[int]) -> Iterator[list[list[int]]]:
    """The row numbers of each tensor of each pack."""
    batch: list[list[int]] = []
    count = 0
    for numbers in listing.by_name.values():
        if group := [n for n in numbers if n in results and listing.holds(n)]:
            if (count := count + len(group)) > MAX_DETAILED_ROWS:
                break
            batch.append(group)
        if sum(map(len, batch)) >= _PACK_ROWS:
            yield batch
            batch = []
    if batch:
        yield batch


def _detail(result: CaseResult, report: StatsReport, cells: int, blocks: int) -> Row:
    """Returns one row's detail. If it has no map of blocks, the key `why` gives the reason."""
    case, row = result.case, result.row
    if not case.has_blocks:
        return {"why": "This is a plain tensor, so it has no scales and no blocks."}
    if row["nonfinite"] and not row["amax"]:
        return {"why": "It holds NaN or Inf and no other value but zero, so it has no figures."}
    scales = sorted(item for item in (row["scale_histogram"] or {}).items() if item[0] < math.inf)
    detail: Row = {
        "scales": [number(scale, 4) for scale, _ in scales],
        "counts": [count for _, count in scales],
        "binned": result.figures.sums.scales.binned,
    }
    if not case.has_error:
        return detail | {"why": "Block error needs the original: pass --reference ORIGINAL."}
    if not row["mse"]:
        spoilt = "It holds NaN or Inf, and its other values have no error to map."
        return detail | {"why": spoilt if row["nonfinite"] else "Every block is exact."}
    if row["block_count"] == 1 and case.tensor.numel > BATCH_ITEMS:
        return detail | {"why": "One scale covers the whole tensor, so there is no block to map."}
    reader = BlockReader(result, report.host)
    found = map_blocks(BlockReader(result, report.surveyor(case)), cells, blocks)
    readable = math.prod(reader.geometry.block) <= BATCH_ITEMS
    return detail | {
        "map": _map(found),
        "blocks": [_block(reader, *worst) for worst in found.worst if readable],
    }


def _outliers(result: CaseResult, report: StatsReport) -> list[Row]:
    """Returns the largest outlier rows and columns, with the number of each."""
    known = (found.lines for found in report.hotspots if found.result is result)
    return [
        {
            "axis": lines.axis,
            "count": len(found),
            "largest": [[n, f"{lines.rms_ratio[n]:,.0f}x"] for n in found[:MAX_OUTLIERS]],
        }
        for lines in next(known, None) or value_lines(result.case, report.host)
        if (found := lines.outliers)
    ]


def _map(found: BlockMap) -> Row:
    peak = float(found.errors.max())
    with np.errstate(all="ignore"):
        steps = np.minimum(np.floor(10 / _STEP_DB * np.log10(peak / found.errors)), _STEPS)
    characters = np.where(found.errors > 0, steps + _FIRST_CHARACTER, _EXACT).astype(np.uint8)
    return {
        "peak": peak,
        "stepDb": _STEP_DB,
        "lastStep": _STEPS,
        "cells": characters.tobytes().decode(),
        "rows": found.row_edges,
        "cols": found.col_edges,
        "pool": found.pool,
    }


def _block(reader: BlockReader, index: int, error: float) -> Row:
    (block,) = block_rows(next(reader.batches(range(index, index + 1))))
    values, decoded = block["values"], block["dequantized"]
    # NaN and Inf are measured as zero.
    x, q = (np.nan_to_num(side, posinf=0, neginf=0) for side in (values, decoded))
    misses = q - x
    ranked = np.argsort(-np.abs(misses), kind="stable")[:_MAX_ELEMENTS].tolist()
    shown = sorted(ranked)
    digits = 1 if reader.case.format.element.bits <= 4 else 2
    code = block["scale_code"]
    return {
        "index": index,
        "rows": block["rows"],
        "cols": block["cols"],
        "error": number(error),
        "share": number(100 * error / reader.result.figures.sums.errors.error),
        "mse": number(block["mse"]),
        "amax": number(block["amax"], 4),
        "scale": number(block["scale_inv"], 4),
        "byte": "-" if code is None else f"0x{code:02x}",
        "offsets": shown,
        "values": [number(values[n], 4) for n in shown],
        "codes": [f"0x{block['codes'][n]:0{digits}x}" for n in shown],
        "decoded": [number(decoded[n], 4) for n in shown],
        "misses": [number(misses[n], 2) for n in shown],
        "largest": shown.index(ranked[0]),
    }
