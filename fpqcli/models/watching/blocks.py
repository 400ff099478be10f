"""Keeps the blocks that `blocks=` asks for, and saves them as `--dump-blocks` does."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Cells, Geometry, Ranking, Scan, Window, swap_if
from fpq_kernels.live import DeviceWork
from fpqcli.measuring.blocks.choice import BlockChoice
from fpqcli.measuring.blocks.reader import read_blocks, rectangles
from fpqcli.models.watching.operands import Operand
from fpqcli.results.block_rows import block_rows
from fpqcli.results.json_text import write_document
from fpqcli.results.rows import Row, grouped
from fpqcli.runtime.drafts import drafted, new_text_file


def chosen_blocks(choice: BlockChoice, operand: Operand, work: DeviceWork, about: Row) -> list[Row]:
    """Reads an operand's blocks in each format and orientation, which waits for its device."""
    found = []
    for place, reading in enumerate(operand.readings):
        scan = operand.scan(place, work)
        recipe = scan.with_amax(reading.recipe)
        geometry = Geometry(recipe.format, scan.shape, recipe.columnwise)
        ranges = [choice.within(geometry)]
        if choice.worst:
            ranking = Ranking(choice.worst)
            cells = Cells(swap_if(geometry.transposed, geometry.grid))
            for _, survey in () if recipe.alone else scan.survey(recipe, cells, choice.worst):
                ranking.add(survey)
            ranges = [range(index, index + 1) for index in ranking.indices.tolist()]
        values = None if recipe.alone else partial(_values, scan)
        for _, first, count in (piece for own in ranges for piece in rectangles(geometry, own)):
            batch = read_blocks("", scan, recipe, first, count, values)
            found += [row | about | {"format": reading.format} for row in block_rows(batch)]
    return found


def save_blocks(path: Path, choice: BlockChoice, blocks: list[Row]) -> None:
    """Writes a step's blocks. The worst are chosen across layers, for each role and format."""
    if choice.worst:
        ranked = sorted(blocks, key=lambda row: -row["mse"] * len(row["codes"]))
        groups = grouped(ranked, lambda row: (row["role"], row["format"], row["orientation"]))
        blocks = [row for group in groups.values() for row in group[: choice.worst]]
    path.parent.mkdir(exist_ok=True)
    with drafted(path) as draft, new_text_file(draft, path) as stream:
        write_document(stream, "watch", {"blocks": iter(blocks)})


def _values(scan: Scan[Any], window: Window) -> NDArray[np.float32]:
    return np.asarray(scan.backend.to_host(scan.window(window)).array)
