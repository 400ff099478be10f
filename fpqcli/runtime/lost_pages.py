"""Keeps a mapped file that shrinks, or a disk that fails, from killing fpq with SIGBUS."""

from collections.abc import Callable
from contextlib import suppress

from fpq_kernels.internal import zero_lost_pages
from fpqcli.errors import FileError

_counter: list[Callable[[], int]] = []


def survive_lost_pages() -> None:
    """Makes pages that cannot be read give zeros. It takes over the process's SIGBUS."""
    with suppress(ImportError):
        _counter.append(zero_lost_pages())


def confirm_no_lost_pages(what: object) -> None:
    """Raises if any page was read as zeros, since no result can then be trusted."""
    if any(count() for count in _counter):
        raise FileError(what, "part of it could not be read. Check the disk, and run again.")
