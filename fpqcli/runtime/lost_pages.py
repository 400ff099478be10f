"""A mapped file that shrinks, or a disk that fails, kills a process with SIGBUS by default."""

from collections.abc import Callable
from contextlib import suppress

from fpq_kernels.internal import zero_lost_pages
from fpqcli.errors import FileError

_counter: list[Callable[[], int]] = []


def survive_lost_pages() -> None:
    """Such pages then read as zeros. It takes over the signal, so it is for fpq's own process."""
    with suppress(ImportError):
        _counter.append(zero_lost_pages())


def confirm_no_lost_pages(what: object) -> None:
    if any(count() for count in _counter):
        raise FileError(what, "part of it could not be read. Check the disk, and run again.")
