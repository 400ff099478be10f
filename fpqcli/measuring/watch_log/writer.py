"""Appends to one rank's log, so that a kill loses at most its last line."""

import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.measuring.watch_log.files import (
    VERSION,
    Note,
    check_header,
    marker_file,
    notes_file,
    rank_file,
    rank_files,
    scalars_file,
)
from fpqcli.measuring.watch_log.replaced import set_aside
from fpqcli.results.rows import Row

_TAIL_BYTES = 1 << 16


class LogWriter:
    """Opens a rank's log. Of an earlier run's, only the steps before this run's first are kept."""

    def __init__(self, folder: Path, rank: int, ranks: int, first_step: int, header: Row) -> None:
        """`ranks` is the size of the job, or 0 if that is not known."""
        self.folder, self.rank, self.ranks, self._first_step = folder, rank, ranks, first_step
        self.path, self.notes_path = rank_file(folder, rank), notes_file(folder, rank)
        self.marker = partial(marker_file, folder, rank)
        self.findings: list[Finding] = []
        folder.mkdir(parents=True, exist_ok=True)
        earlier = (
            rank_files(str(folder)) if rank == 0 and (ranks or "RANK" not in os.environ) else {}
        )
        self.file = self.path.open("a+b", buffering=0)
        try:
            if not self._take_over(self.file, self.path, rank, first_step):
                self.add([{"fpq_watch": VERSION} | header])
            for other, path in earlier.items():
                if other >= max(1, ranks):  # The job has fewer ranks than it had.
                    with path.open("a+b", buffering=0) as file:
                        if not self._take_over(file, path, other, first_step):
                            path.unlink()
            scalars = scalars_file(folder, rank)
            self._starts = (
                self.file.seek(0, os.SEEK_END),
                scalars.stat().st_size if scalars.exists() else 0,
            )
            self.notes_path.parent.mkdir(exist_ok=True)
            self.marker().touch()
        except BaseException:
            self.file.close()
            raise

    def _take_over(self, file: BinaryIO, path: Path, rank: int, first_step: int) -> bool:
        """Locks a rank's log and sets aside what this run replaces. Says if any row is left."""
        _lock(file, path)
        if not path.is_file():
            return False
        # Closing any other handle on the file would release the lock.
        with open(file.fileno(), "r+b", 1 << 20, closefd=False) as log:
            log.seek(0)
            first = log.readline(1 << 26)
            if first.endswith(b"\n") or not b'{"fpq_watch"'.startswith(first[:12]):
                check_header(path, first)
            _drop_unfinished_line(log)
            if (target := set_aside(self.folder, rank, log, first_step)) and rank == self.rank:
                place = target.relative_to(self.folder)
                message = f"an earlier run's steps from {first_step:,} on were moved to {place}."
                self.findings.append(Finding("steps-replaced", "info", None, message))
            has_rows = log.seek(0, os.SEEK_END) > len(first)
        return has_rows or bool(file.truncate(0))

    def add(self, rows: Iterable[Row]) -> None:
        """Writes rows with no buffer between them and the operating system."""
        left = memoryview(msgspec.json.Encoder().encode_lines(rows))
        while left:
            left = left[self.file.write(left) :]

    def add_scalars(self, rows: Iterable[Row]) -> None:
        """Writes numbers that the job recorded. NaN and Inf become null."""
        (path := scalars_file(self.folder, self.rank)).parent.mkdir(exist_ok=True)
        with path.open("a+b") as file:
            _drop_unfinished_line(file)
            file.write(msgspec.json.Encoder().encode_lines(rows))

    def rewind(self, step: int | None) -> None:
        """Takes back this run's rows. The numbers that it recorded go to `step`, if any."""
        self.file.truncate(self._starts[0])
        for path in self.folder.glob(f"blocks/rank_{self.rank}_step_*.json"):
            if int(path.stem.rpartition("_")[2]) >= self._first_step:
                path.unlink()
        if (path := scalars_file(self.folder, self.rank)).exists():
            recorded = msgspec.json.Decoder().decode_lines(path.read_bytes()[self._starts[1] :])
            os.truncate(path, self._starts[1])
            self.add_scalars(row | {"step": step} for row in recorded if step is not None)

    def note(self, note: Note) -> None:
        """Writes a note if there is room. A stop is recorded even if there is none."""
        try:
            with self.notes_path.open("a+b") as file:
                _drop_unfinished_line(file)
                file.write(msgspec.json.encode(note) + b"\n")
        except OSError:
            if note.code == "watch-stopped":
                self.marker().replace(self.marker(note.step))

    def close(self) -> None:
        """Closes the log, which lets another run take it."""
        with suppress(OSError), self.file:
            self.marker().unlink()
            self.notes_path.parent.rmdir()


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        # A data loader's forked workers do not inherit this kind of lock.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise FileError(path, "another run is writing it. Name another folder.") from None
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
