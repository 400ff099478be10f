"""Appends to one rank's log, so that a kill loses at most its last line."""

import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from fpqcli.errors import FileError
from fpqcli.measuring.watch_log.files import VERSION, Note, check_header, notes_file, rank_file
from fpqcli.results.rows import Row

_TAIL_BYTES = 1 << 16


class LogWriter:
    """Opens a rank's log, or goes on with the one that an earlier run left."""

    def __init__(self, folder: Path, rank: int, header: Row) -> None:
        self.path, self.notes_path = rank_file(folder, rank), notes_file(folder, rank)
        folder.mkdir(parents=True, exist_ok=True)
        self.file = self.path.open("a+b", buffering=0)
        try:
            with self.path.open("rb") as stream:
                first = stream.readline(1 << 26) if self.path.is_file() else b""
            self._lock()  # Closing any other handle on the file would release it.
            if first.endswith(b"\n") or not b'{"fpq_watch"'.startswith(first[:12]):
                check_header(self.path, first)
            if not (first and _drop_unfinished_line(self.file)):
                self.add([{"fpq_watch": VERSION} | header])
        except BaseException:
            self.file.close()
            raise

    def add(self, rows: Iterable[Row]) -> None:
        """Writes rows with no buffer between them and the operating system."""
        left = memoryview(msgspec.json.Encoder().encode_lines(rows))
        while left:
            left = left[self.file.write(left) :]

    def note(self, note: Note) -> None:
        """Writes a note."""
        self.notes_path.parent.mkdir(exist_ok=True)
        with self.notes_path.open("a+b") as file:
            _drop_unfinished_line(file)
            file.write(msgspec.json.encode(note) + b"\n")

    def close(self) -> None:
        """Closes the log, which lets another run take it."""
        with suppress(OSError):
            self.file.close()

    def _lock(self) -> None:
        try:
            # A data loader's forked workers do not inherit this kind of lock.
            fcntl.lockf(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise FileError(self.path, "another run is writing it. Name another folder.") from None
        except OSError:
            pass  # Some network file systems have no locks.


def _drop_unfinished_line(file: BinaryIO) -> int:
    """Cuts a file back to its last line end, and returns the size that it then has."""
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - _TAIL_BYTES))
        kept = file.read(end - start).rfind(b"\n") + 1
        end = start + kept
        if kept:
            break
    return file.truncate(end)
