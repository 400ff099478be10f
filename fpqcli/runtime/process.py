"""Signals and standard streams, for fpq's own process. It imports nothing that takes time."""

import gc
import io
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
#: A second signal this soon after the first would only cut short the removal of drafts.
_CLEANUP_SECONDS = 3.0

_is_own = False


class _Stop(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


class _Forgiving(io.FileIO):
    """A warning that nobody can read changes nothing about the result."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def take_over() -> None:
    """Makes every signal to stop unwind the stack as Ctrl-C does, so that no draft is left."""
    global _is_own
    _is_own, last = True, -_CLEANUP_SECONDS

    def stop(number: int, _: FrameType | None) -> None:
        nonlocal last
        if time.monotonic() - last >= _CLEANUP_SECONDS:
            last = time.monotonic()
            raise _Stop(number)

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, io.TextIOWrapper(io.FileIO(os.devnull, "w")))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A tensor's name may not exist in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    if (errors := sys.__stderr__) is sys.stderr and errors:
        raw = io.BufferedWriter(_Forgiving(errors.fileno(), "w", closefd=False))
        sys.stderr = io.TextIOWrapper(raw, errors.encoding, errors.errors, line_buffering=True)


@contextmanager
def long_lived() -> Iterator[None]:
    """Keeps the garbage collector away from the many objects that the block makes to last."""
    if not _is_own:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def stopped(stop: KeyboardInterrupt) -> int:
    """Returns the exit status for a stop signal. fpq's own process exits at once instead."""
    if isinstance(stop, _Stop):
        sys.stderr.write("\n" * sys.stderr.isatty())
        sys.stderr.flush()
        os._exit(128 + stop.number)
    return 128 + signal.SIGINT


def stop_at_once() -> dict[signal.Signals, Any]:
    """Lets signals kill the process during a wait in C. Returns the handlers to put back."""
    caught = (number for number in _STOP_SIGNALS if callable(signal.getsignal(number)))
    return {number: signal.signal(number, signal.SIG_DFL) for number in caught}
