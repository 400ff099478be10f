"""Joins the chunks that ranks saved of a tensor into one array."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import numpy as np

from fpqcli.checkpoints.containers.archive import Array, Items, Loader, Shape, costly
from fpqcli.checkpoints.containers.dtypes import item_type


@dataclass(frozen=True)
class Chunk:
    """A box within a tensor, and a function that returns its items."""

    offsets: Shape
    shape: Shape
    load: Callable[[], Items]

    @property
    def spans(self) -> list[range]:
        """The indices that it covers along each axis."""
        return [range(at, at + n) for at, n in zip(self.offsets, self.shape, strict=True)]


def covers(shape: Shape, chunks: Sequence[Chunk]) -> bool:
    """Whether the chunks fill the shape exactly, with no gap and no overlap."""
    if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
        return False
    if any(len(c.offsets) != len(shape) or len(c.shape) != len(shape) for c in chunks):
        return False
    boxes = [chunk.spans for chunk in chunks]
    split = [axis for axis, n in enumerate(shape) if any(box[axis] != range(n) for box in boxes)]
    # Give each corner of a box a sign that flips along every edge. Where boxes meet exactly, their
    # corners cancel, and only those of the whole are left.
    corners: Counter[Shape] = Counter()
    for box, sign in [*((box, 1) for box in boxes), ([range(n) for n in shape], -1)]:
        for ends in product((0, 1), repeat=len(split)):
            sides = zip((box[axis] for axis in split), ends, strict=True)
            corners[tuple(s.stop if end else s.start for s, end in sides)] += sign * (-1) ** sum(
                ends
            )
    return not chunks or not any(corners.values())


def joined_array(dtype: str, shape: Shape, chunks: Sequence[Chunk]) -> Array:
    """Makes an array of chunks that cover its shape. Its elements must be whole bytes."""
    return Array(dtype, shape, Chunked(dtype, shape, chunks))


class Chunked:
    """The loader of a joined array. A stack can also be loaded one matrix at a time."""

    def __init__(self, dtype: str, shape: Shape, chunks: Sequence[Chunk]) -> None:
        self.dtype, self.shape, self.chunks = dtype, shape, chunks
        self._whole = costly(partial(self._assemble, (), chunks))

    def __call__(self) -> Items:
        return self._whole()

    def matrix(self, number: int) -> Loader:
        """Returns the loader of one matrix, counting along all of the leading axes."""
        return self._matrices[number]

    @cached_property
    def _matrices(self) -> list[Loader]:
        holding: dict[Shape, list[Chunk]] = {index: [] for index in np.ndindex(self.shape[:-2])}
        for chunk in self.chunks:
            for index in product(*chunk.spans[:-2]):
                holding[index].append(chunk)
        return [costly(partial(self._assemble, *item)) for item in holding.items()]

    def _assemble(self, index: Shape, chunks: Sequence[Chunk]) -> Items:
        """Returns `array[index]`, given the chunks that have a part in it."""
        out = np.empty(self.shape[len(index) :], item_type(self.dtype))
        for chunk in chunks:
            within = tuple(i - at for i, at in zip(index, chunk.offsets, strict=False))
            place = tuple(slice(span.start, span.stop) for span in chunk.spans[len(index) :])
            out[place] = chunk.load()[within]
        return out
