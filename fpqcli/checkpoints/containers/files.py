"""Files, as the containers see them: local here, remote in checkpoints/hub.py."""

import io
import json
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.containers import limits
from fpqcli.errors import DamagedError, FileError, LimitError, TruncatedError

#: Up to this size, copying is quicker than setting up a mapping.
_COPIED_BYTES = 1 << 17
_SHRANK = "it shrank while it was being read"


class File(ABC):
    """A local or remote file of known size, which can be read at any offset."""

    def __init__(self, label: str, size: int) -> None:
        self.label, self.size = label, size

    def __str__(self) -> str:
        return self.label

    def require(self, offset: int, count: int, what: str) -> None:
        """Raises unless the range lies within the file. `what` names it in the message."""
        if offset < 0 or count < 0:
            raise DamagedError(self, f"{what} has a negative offset or size")
        if offset + count > self.size:
            end = f"{what} ends at byte {offset + count:,}"
            raise TruncatedError(self, f"{end}, but there are {self.size:,}")

    @abstractmethod
    def read(self, offset: int, count: int) -> bytes:
        """Returns a copy of a small range, such as a header. It is cut short at the file's end."""

    @abstractmethod
    def map(self, offset: int, count: int) -> NDArray[np.uint8]:
        """Maps a range of data. Pages are read when touched, and freed with the array."""

    @abstractmethod
    def identity(self) -> object:
        """Plain values that differ once the file has been changed or replaced."""

    def read_into(self, buffer: NDArray[np.uint8], offset: int) -> None:
        """Fills the caller's buffer, such as pinned memory, with the bytes from `offset` on."""
        np.copyto(buffer, self.map(offset, len(buffer)))

    def read_ahead(self, offset: int, count: int) -> None:  # noqa: B027
        """Hints that this range is about to be mapped."""

    def confirm_unchanged(self) -> None:  # noqa: B027
        """Raises if the file has changed since it was opened."""

    def stream(self) -> io.BufferedReader:
        """Returns a seekable stream over the file, for libraries that need one."""
        return io.BufferedReader(_Stream(self), 1 << 16)

    def contents(self) -> bytes:
        """Returns all of a file that is an index or a configuration, and so has a size limit."""
        if self.size > limits.HEADER_BYTES:
            raise LimitError(self, "its size in bytes", limits.HEADER_BYTES)
        return self.read(0, self.size)

    def json_object(self) -> dict[str, Any]:
        """Parses the whole file as a JSON object."""
        return parse_json_object(self, self.contents(), "it")


class LocalFile(File):
    """A file on this machine."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            if not path.is_file():
                if path.is_symlink() and not path.exists():
                    problem = f"it is a link to {path.readlink()}, which does not exist"
                    raise FileError(path, f"{problem}. Restore that, or remove the link.")
                path.stat()
                raise FileError(path, "not a regular file.")
            status = path.stat()
        super().__init__(str(path), status.st_size)
        self.modified = status.st_mtime_ns

    def identity(self) -> object:
        return str(self.path.resolve()), self.size, self.modified

    def read(self, offset: int, count: int) -> bytes:
        if offset >= self.size:
            return b""
        with reading(self), self.path.open("rb") as file:
            file.seek(offset)
            return file.read(min(count, self.size - offset))

    def map(self, offset: int, count: int) -> NDArray[np.uint8]:
        if count == 0:
            return np.empty(0, np.uint8)
        try:
            held = _descriptor(self)
            if (
                count <= _COPIED_BYTES
                and len(data := os.pread(held.number, count, offset)) == count
            ):
                return np.frombuffer(data, np.uint8)
            self._compare(os.fstat(held.number))
            skip = offset % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(
                held.number, count + skip, access=mmap.ACCESS_READ, offset=offset - skip
            )
        except OSError as error:
            raise _unreadable(self, error) from error
        except ValueError:  # mmap looks at the size again
            raise TruncatedError(self, _SHRANK) from None
        return np.frombuffer(pages, np.uint8, count, skip)

    def read_into(self, buffer: NDArray[np.uint8], offset: int) -> None:
        with reading(self):
            held, rest = _descriptor(self), buffer.data
            while rest:
                if not (count := os.preadv(held.number, [rest], offset)):
                    raise TruncatedError(self, _SHRANK)
                rest, offset = rest[count:], offset + count

    def read_ahead(self, offset: int, count: int) -> None:
        # Linux sends a file's pages to the null device without copying them. Unlike fadvise, that
        # takes any length and waits for the disk. Whoever reads the range reports what is wrong.
        with (
            suppress(OSError),
            self.path.open("rb", 0) as file,
            Path(os.devnull).open("wb", 0) as null,
        ):
            os.sendfile(null.fileno(), file.fileno(), offset, count)

    def confirm_unchanged(self) -> None:
        _descriptor.cache_clear()
        with reading(self):
            self._compare(self.path.stat())

    def _compare(self, status: os.stat_result) -> None:
        if status.st_size < self.size:
            raise TruncatedError(self, _SHRANK)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise FileError(self, "it changed while it was being read. Run again once it is whole.")


@dataclass(frozen=True)
class _Descriptor:
    """Closed once no thread holds it."""

    number: int

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.number)


@lru_cache(maxsize=16)
def _descriptor(file: LocalFile) -> _Descriptor:
    """Keeps files open, since opening one takes longer than reading a small array from it."""
    return _Descriptor(os.open(file.label, os.O_RDONLY))


@dataclass(slots=True)
class Extent:
    """A range of a file."""

    file: File
    offset: int
    size: int


class Slice(File):
    """A range of a file that is a whole file in itself."""

    def __init__(self, whole: File, offset: int, size: int, what: str) -> None:
        whole.require(offset, size, what)
        super().__init__(whole.label, size)
        self.whole, self.offset = whole, offset

    def identity(self) -> object:
        return self.whole.identity(), self.offset, self.size

    def read(self, offset: int, count: int) -> bytes:
        return self.whole.read(self.offset + offset, max(0, min(count, self.size - offset)))

    def map(self, offset: int, count: int) -> NDArray[np.uint8]:
        return self.whole.map(self.offset + offset, count)

    def read_into(self, buffer: NDArray[np.uint8], offset: int) -> None:
        self.whole.read_into(buffer, self.offset + offset)


def parse_json_object(file: File, text: bytes | str, what: str) -> dict[str, Any]:
    """Parses a JSON object, and refuses a key with two values. `what` names it in errors."""
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DamagedError(file, f"{what} is not valid JSON ({error})") from None
    if not isinstance(document, dict):
        raise DamagedError(file, f"{what} is not a JSON object")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise ValueError(f"{key!r} has two values")
    return result


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns an OSError into a FileError that names `what`."""
    try:
        yield
    except OSError as error:
        raise _unreadable(what, error) from error


def _unreadable(what: object, error: OSError) -> FileError:
    if isinstance(error, FileNotFoundError):
        return FileError(what, "no such file or folder.")
    return FileError(what, f"cannot read it ({error.strerror or error}).")


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        position = offset + (0, self.position, self.file.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self.position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        data = self.file.read(self.position, len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
