"""A batch of blocks as rows of plain values."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from fpqcli.results.blocks import BlockBatch
from fpqcli.results.rows import Row


def block_rows(batch: BlockBatch) -> Iterator[Row]:
    """Yields a dict for each block. Its elements are row-major in the untransposed matrix."""
    keys = ("index", "rows", "cols", "scale_inv", "scale_code", "amax", "mse")
    nulls = [None] * len(batch.index)
    columns = [nulls if (array := getattr(batch, key)) is None else array.tolist() for key in keys]
    identity = {"name": batch.name, "format": batch.format, "orientation": batch.orientation}
    for n, figures in enumerate(zip(*columns, strict=True)):
        row = identity | dict(zip(keys, figures, strict=True))
        height, width = (stop - start for start, stop in figures[1:3])
        for key in ("values", "codes", "dequantized"):
            elements: NDArray[Any] | None = getattr(batch, key)
            row[key] = None if elements is None else elements[n, :height, :width].ravel().tolist()
        yield row
