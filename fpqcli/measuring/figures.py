"""Turns the kernels' sums into the metrics of a row, and pools rows into totals."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

from fpq_kernels.internal import ErrorSums, ScaleSums, Summable, Sums, ValueSums, derived, record
from fpqcli.checkpoints.pairing import Original
from fpqcli.checkpoints.stored import Size, Stored
from fpqcli.measuring.cases import Case
from fpqcli.measuring.format_sizes import format_size
from fpqcli.results.metrics import ERRORS, SCALES
from fpqcli.results.rows import Row, identity, pooled_identity, size_keys

_SCALE_KEYS = (*(m.name for m in SCALES), "scale_histogram")
_ERROR_KEYS = tuple(m.name for m in ERRORS)


@record
class Figures(Summable):
    """The sums and the size behind one row. Adding two gives those of both tensors together."""

    values: ValueSums
    #: Its errors are empty without an original, and its scales without blocks.
    sums: Sums
    size: Size
    nonfinite: int
    block_range: float | None

    @classmethod
    def of(cls, case: Case, values: ValueSums, sums: Sums, block_range: float | None) -> "Figures":
        """Keeps those of the kernels' sums that mean something for this case, and adds its size."""
        nonfinite = max(values.nonfinite, sums.errors.nonfinite)
        parts, matrix = case.tensor.view
        if isinstance(case.stored, Stored):
            size = case.stored.size
        elif case.has_blocks:
            # Tensors of one shape share a Size, which saves memory and makes them quick to count.
            size = format_size(case.format, matrix, case.columnwise)
            size = size if parts == 1 else size * parts
        else:
            size = Size(case.tensor.nbytes)
            sums = Sums(replace(sums.errors, block_ratio=0.0, held_blocks=0), ScaleSums())
        if not case.has_error:
            sums = replace(sums, errors=ErrorSums())
        return cls(values, sums, size, nonfinite, block_range)

    @classmethod
    def _pooled(cls, parts: Sequence[Self]) -> Self:
        values, sums, sizes, nonfinite, ranges = cls._columns(parts)
        return cls(
            ValueSums.total(values),
            Sums.total(sums),
            sum((size * count for size, count in Counter(sizes).items()), Size()),
            sum(nonfinite),
            max((octaves for octaves in ranges if octaves is not None), default=None),
        )

    def keys(self, with_block_range: bool) -> Row:
        """Works out every metric, under its key in JSON."""
        values, moments = self.values, self.values.moments
        measurement = derived(self.sums)
        has_blocks = measurement["block_count"] > 0
        amax = values.amax
        row: Row = {
            "min": values.min,
            "max": values.max,
            "mean": moments.mean,
            "std": moments.std,
            "amax": amax,
            "l1_norm": values.l1,
            "l2_norm": math.sqrt(moments.m2 + moments.count * moments.mean**2),
            "dynamic_range": math.log2(amax / values.least) if amax else None,
        }
        if with_block_range:
            row["max_blockwise_dynamic_range"] = self.block_range
        row["kurtosis"] = moments.count * moments.m4 / moments.m2**2 if moments.m2 else None
        row["nonfinite"] = self.nonfinite
        for name in _SCALE_KEYS:
            row[name] = measurement[name] if has_blocks else None
        for name in _ERROR_KEYS:
            row[name] = measurement[name]
        row.update(size_keys(self.size, moments.count))
        return row


@record
class CaseResult:
    """A measured case, with its sums and the row of the report that was made from them."""

    case: Case
    figures: Figures
    row: Row


def result_of(
    case: Case, figures: Figures, with_block_range: bool, dump_keys: Iterable[str]
) -> CaseResult:
    """Makes the row of a measured case. `dump_keys` are `step` and `rank`, if rows have them."""
    tensor, simulated = case.tensor, case.origin == "simulated"
    dtype = case.basis.dtype if simulated and isinstance(case.basis, Original) else tensor.dtype
    row = identity(tensor, dtype, case.format.name, case.columnwise, case.origin)
    for key in dump_keys:
        row[key] = getattr(tensor, key)
    row.update(figures.keys(with_block_range))
    return CaseResult(case, figures, row)


def pooled(results: Iterable[CaseResult]) -> Row:
    """Makes one row for several results. Their sums are added; decibels are never averaged."""
    group = list(results)
    figures = Figures.total([result.figures for result in group])
    if not all(result.case.has_error for result in group):
        # The error of some of the rows is not the error of them all.
        figures = replace(figures, sums=replace(figures.sums, errors=ErrorSums()))
    with_block_range = "max_blockwise_dynamic_range" in group[0].row
    return pooled_identity([result.row for result in group]) | figures.keys(with_block_range)


#: For each of one tensor's cases.
Measured = list[tuple[ValueSums, Sums]]
