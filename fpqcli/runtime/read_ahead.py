"""Brings files into the page cache ahead of the work, so that reading overlaps computing."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, Protocol

#: How far beyond the group in hand it reads, and how much at once.
_LEAD_BYTES = 1 << 29
_STEP_BYTES = 1 << 24
#: Less than this is not worth a thread.
_LEAST_BYTES = 1 << 24


class FileRange(Protocol):
    """Some bytes of a file that has a `label` and a `read_ahead` method."""

    file: Any
    offset: int
    size: int


@contextmanager
def reading_ahead(groups: Sequence[Sequence[FileRange]]) -> Iterator[Callable[[], None]]:
    """Reads the groups of ranges ahead of the work. Call what it yields as each group ends."""
    ends = list(accumulate(sum(extent.size for extent in group) for group in groups))
    if not ends or ends[-1] < _LEAST_BYTES:
        yield lambda: None
        return
    finished, stopped = 0, threading.Event()

    def step() -> None:
        nonlocal finished
        finished += 1

    def read() -> None:
        position = 0
        for file, offset, size in _pieces(groups):
            while position > ends[min(finished, len(ends) - 1)] + _LEAD_BYTES:
                if stopped.wait(0.01):
                    return
            if stopped.is_set():
                return
            file.read_ahead(offset, size)
            position += size

    threading.Thread(target=read, name="fpq-read-ahead", daemon=True).start()
    try:
        yield step
    finally:
        stopped.set()


def _pieces(groups: Sequence[Sequence[FileRange]]) -> Iterator[tuple[Any, int, int]]:
    """Large extents are cut up. Small ones are gathered, and joined where they touch."""
    waiting: list[FileRange] = []
    size = 0
    for extent in (extent for group in groups for extent in group):
        waiting.append(extent)
        if (size := size + extent.size) >= _STEP_BYTES:
            yield from _joined(waiting)
            waiting, size = [], 0
    yield from _joined(waiting)


def _joined(extents: list[FileRange]) -> Iterator[tuple[Any, int, int]]:
    runs: list[list[Any]] = []
    for extent in sorted(extents, key=lambda extent: (extent.file.label, extent.offset)):
        if runs and runs[-1][0] is extent.file and runs[-1][2] == extent.offset:
            runs[-1][2] += extent.size
        else:
            runs.append([extent.file, extent.offset, extent.offset + extent.size])
    for file, start, stop in runs:
        yield from (
            (file, at, min(_STEP_BYTES, stop - at)) for at in range(start, stop, _STEP_BYTES)
        )
