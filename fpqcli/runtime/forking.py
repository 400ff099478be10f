"""Runs tasks in forked children, for work that holds the interpreter's lock most of the time.

A child inherits the opened checkpoint, whose readers are closures that could not be pickled.
"""

import gc
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from fpqcli.errors import FpqError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

R = TypeVar("R")
Task = Callable[[Callable[[int], None]], Iterator[R]]

_REPORT_SECONDS = 0.05
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_allowed = threading.Event()


def allow() -> None:
    """Permits forking. Only fpq's own process does, since a host program may not survive a fork."""
    _allowed.set()


def is_safe() -> bool:
    """Whether forking is permitted, and no thread or torch could be left broken in a child."""
    alone = threading.active_count() == 1 and "torch" not in sys.modules
    return _allowed.is_set() and sys.platform == "linux" and alone


def in_children(
    tasks: Sequence[Task[R]], advance: Callable[[int], None], keep: Callable[[list[R]], None]
) -> None:
    """Passes what the tasks yield to `keep`, in batches and in any order.

    Each task is given a function that stands for `advance`.
    """
    from multiprocessing import get_context
    from multiprocessing.connection import Pipe, wait

    children: dict[Any, Any] = {}
    # A child's collector would otherwise write to every inherited page, and so copy it.
    gc.freeze()
    try:
        for task in tasks:
            reader, writer = Pipe(duplex=False)
            child = get_context("fork").Process(
                None, _serve, args=(task, writer, [reader, *children])
            )
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            try:
                child.start()
                children[reader] = child
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            writer.close()
        running: list[Any] = list(children)
        while running:
            for ready in wait(running):
                batch, count, done = _received(ready)
                keep(batch)
                advance(count)
                if done:
                    running.remove(ready)
    finally:
        for reader, child in children.items():
            child.kill()
            child.join()
            reader.close()


def _received(reader: Any) -> tuple[list[Any], int, bool]:
    try:
        message: tuple[list[Any], int, bool] | Exception = reader.recv()
    except (EOFError, OSError):
        raise FpqError("a worker was killed, perhaps for memory. Try --threads 1.") from None
    if isinstance(message, Exception):
        raise message
    return message


def _serve(task: Task[R], pipe: "Connection", inherited: Sequence["Connection"]) -> None:
    """Runs one child's task. It ignores signals, and ends when it is killed or its pipe breaks."""
    batch: list[R] = []
    count, due = 0, 0.0

    def advance(more: int) -> None:
        nonlocal count, due
        count += more
        if time.monotonic() > due:
            pipe.send((batch, count, False))
            batch.clear()
            count, due = 0, time.monotonic() + _REPORT_SECONDS

    try:
        for other in inherited:
            other.close()
        for result in task(advance):
            batch.append(result)
        pipe.send((batch, count, True))
    except Exception as error:
        known = isinstance(error, FpqError | MemoryError)
        failure = error if known else RuntimeError(f"{type(error).__name__}: {error}")
        failure.add_note(traceback.format_exc())
        with suppress(OSError):  # The parent has gone.
            pipe.send(failure)
