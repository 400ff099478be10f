"""`--block`: works out which blocks are meant, and reads them a batch at a time."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from fpq_kernels.internal import Backend, Geometry, Ranking
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.blocks.reader import BlockReader
from fpqcli.measuring.cases import Case
from fpqcli.measuring.figures import CaseResult
from fpqcli.results.blocks import BlockBatch
from fpqcli.results.rows import format_and_orientation, grouped

_NUMBER = "([0-9]{1,18})"


@dataclass(frozen=True)
class BlockChoice:
    """The blocks that `--block` names. Stacked experts' blocks are numbered as one grid."""

    text: str
    #: Indices from `start` up to `stop`, or to the end.
    start: int = 0
    stop: int | None = None
    #: Or a grid row and column.
    cell: tuple[int, int] | None = None
    #: Or this many, by squared error.
    worst: int = 0

    def indices(self, case: Case) -> range:
        """The indices of the chosen blocks that exist in this case."""
        return self.within(case.geometry, case.tensor.view.parts * case.has_blocks)

    def within(self, geometry: Geometry, parts: int = 1) -> range:
        """The indices of the chosen blocks that exist in `parts` matrices of this geometry."""
        count = geometry.block_count * parts if parts else 0
        if self.cell is None:
            return range(count)[self.start : self.stop]
        (row, col), width = self.cell, geometry.grid[1]
        return range(count)[row * width + col : row * width + col + (col < width)]

    def check(self, cases: Sequence[Case], findings: list[Finding]) -> None:
        """Raises if the choice fits no case, and warns of each case that it misses."""
        cases = [case for case in cases if case.has_blocks]
        if self.worst and cases and not any(case.has_error for case in cases):
            raise FpqError("--block worst ranks by error, which needs --reference ORIGINAL.")
        missed = [case for case in cases if not self.indices(case)]
        if len(missed) == len(cases):
            largest = max(cases, key=lambda case: case.geometry.block_count, default=None)
            why = f"{largest.tensor.name} {_extent(largest)}" if largest else "nothing is quantized"
            raise FpqError(f"--block {self.text} matches no block: {why}.")
        for case in missed:
            message = f"there is no block {self.text}: it {_extent(case)}."
            findings.append(Finding("block-out-of-range", "warning", case.tensor.name, message))


def parse_blocks(text: str) -> BlockChoice:
    """Parses the value of `--block`, such as `0`, `3,7`, `0:4`, `worst:10` or `all`."""
    spec = text.lower().replace(" ", "")
    if spec == "all":
        return BlockChoice(spec)
    if re.fullmatch(_NUMBER, spec):
        return BlockChoice(spec, int(spec), int(spec) + 1)
    if found := re.fullmatch(f"{_NUMBER},{_NUMBER}", spec):
        return BlockChoice(spec, cell=(int(found[1]), int(found[2])))
    if found := re.fullmatch(f"{_NUMBER}?:{_NUMBER}?", spec):
        start, stop = int(found[1] or 0), int(found[2]) if found[2] else None
        if stop is None or start < stop:
            return BlockChoice(spec, start, stop)
    if (found := re.fullmatch(f"worst(?::{_NUMBER})?", spec)) and int(found[1] or 1):
        return BlockChoice(spec, worst=int(found[1] or 1))
    raise FpqError(
        f"--block {text!r}: write an index (0), a grid row and column (3,7), a range (0:4), "
        "worst:10 or all."
    )


def choose_blocks(
    choice: BlockChoice,
    results: Sequence[CaseResult],
    backend: Backend[Any],
    surveyor: Callable[[Case], Backend[Any]],
) -> tuple[int, Callable[[], Iterator[BlockBatch]]]:
    """Returns how many blocks are chosen, and a function that reads them in batches."""
    if choice.worst:
        ranked = [r for r in results if r.case.has_error and r.case.has_blocks]
        groups = grouped(ranked, lambda r: format_and_orientation(r.row)).values()
        picks = [pick for group in groups for pick in _worst(group, choice.worst, surveyor)]
    else:
        picks = [(r, indices) for r in results if (indices := choice.indices(r.case))]

    def read() -> Iterator[BlockBatch]:
        readers: dict[Case, BlockReader] = {}
        for result, indices in picks:
            if result.case not in readers:
                readers[result.case] = BlockReader(result, backend)
            yield from readers[result.case].batches(indices)

    return sum(len(indices) for _, indices in picks), read


def _worst(
    results: Sequence[CaseResult], count: int, surveyor: Callable[[Case], Backend[Any]]
) -> list[tuple[CaseResult, range]]:
    """Worst first; of equals, the earlier. Only `count` are held between bands."""
    # Blocks are numbered on from one result to the next.
    sizes = (result.case.geometry.block_count * result.case.tensor.view.parts for result in results)
    starts, ranking = [0, *accumulate(sizes)], Ranking(count)
    for result, start in zip(results, starts, strict=False):
        for first, _, found in BlockReader(result, surveyor(result.case)).survey(count):
            ranking.add(found, start + first)
    picks = []
    for index in ranking.indices.tolist():
        number = bisect_right(starts, index) - 1
        offset = index - starts[number]
        picks.append((results[number], range(offset, offset + 1)))
    return picks


def _extent(case: Case) -> str:
    rows, cols = case.geometry.grid
    rows *= case.tensor.view.parts
    return f"has {rows * cols:,} {case.format} blocks, on a grid of {rows}x{cols}"
