"""Brings files into the page cache ahead of the work, so that reading overlaps computing."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from fpqcli.checkpoints.containers.files import Extent

#: How far beyond the group in hand it reads, and how much at once.
_LEAD_BYTES = 1 << 29
_STEP_BYTES = 1 << 24
#: Less than this is not worth a thread.
_LEAST_BYTES = 1 << 24


@contextmanager
def reading_ahead(groups: Sequence[Sequence[Extent]]) -> Iterator[Callable[[], None]]:
    """Gives a function to call as the work on each group ends."""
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
        for piece in _pieces(groups):
            while position > ends[min(finished, len(ends) - 1)] + _LEAD_BYTES:
                if stopped.wait(0.01):
                    return
            if stopped.is_set():
                return
            piece.file.read_ahead(piece.offset, piece.size)
            position += piece.size

    threading.Thread(target=read, name="fpq-read-ahead", daemon=True).start()
    try:
        yield step
    finally:
        stopped.set()


def _pieces(groups: Sequence[Sequence[Extent]]) -> Iterator[Extent]:
    """Large extents are cut up. Small ones are gathered, and joined where they touch."""
    waiting: list[Extent] = []
    size = 0
    for extent in (extent for group in groups for extent in group):
        waiting.append(extent)
        if (size := size + extent.size) >= _STEP_BYTES:
            yield from _joined(waiting)
            waiting, size = [], 0
    yield from _joined(waiting)


def _joined(extents: list[Extent]) -> Iterator[Extent]:
    runs: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: (extent.file.label, extent.offset)):
        if (
            runs
            and runs[-1].file is extent.file
            and runs[-1].offset + runs[-1].size == extent.offset
        ):
            runs[-1].size += extent.size
        else:
            runs.append(Extent(extent.file, extent.offset, extent.size))
    for run in runs:
        for at in range(0, run.size, _STEP_BYTES):
            yield Extent(run.file, run.offset + at, min(_STEP_BYTES, run.size - at))
