"""Files and folders, as the containers see them: local here, remote in checkpoints/hub.py."""

import io
import json
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.containers import limits
from fpqcli.errors import DamagedError, FileError, LimitError, TruncatedError


class File(ABC):
    def __init__(self, label: str, size: int) -> None:
        self.label, self.size = label, size

    def __str__(self) -> str:
        return self.label

    def require(self, offset: int, count: int, what: str) -> None:
        if offset < 0 or count < 0:
            raise DamagedError(self, f"{what} has a negative offset or size")
        if offset + count > self.size:
            end = f"{what} ends at byte {offset + count:,}"
            raise TruncatedError(self, f"{end}, but there are {self.size:,}")

    @abstractmethod
    def read(self, offset: int, count: int) -> bytes:
        """For headers. Shorter than asked at the end of the file."""

    @abstractmethod
    def map(self, offset: int, count: int) -> NDArray[np.uint8]:
        """For data. Pages are read when touched, and let go with the last view of the array."""

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self), 1 << 16)

    def json_object(self) -> dict[str, Any]:
        if self.size > limits.HEADER_BYTES:
            raise LimitError(self, "its size in bytes", limits.HEADER_BYTES)
        return parse_json_object(self, self.read(0, self.size), "it")


class LocalFile(File):
    def __init__(self, path: Path) -> None:
        self.path = path
        with _reported(path):
            if not path.is_file():
                path.stat()
                raise FileError(path, "not a regular file.")
            super().__init__(str(path), path.stat().st_size)

    def read(self, offset: int, count: int) -> bytes:
        if offset >= self.size:
            return b""
        with _reported(self), self.path.open("rb") as file:
            file.seek(offset)
            return file.read(min(count, self.size - offset))

    def map(self, offset: int, count: int) -> NDArray[np.uint8]:
        if count == 0:
            return np.empty(0, np.uint8)
        skip = offset % mmap.ALLOCATIONGRANULARITY
        with _reported(self), self.path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size < offset + count:
                raise TruncatedError(self, "it shrank while it was being read")
            pages = mmap.mmap(
                file.fileno(), count + skip, access=mmap.ACCESS_READ, offset=offset - skip
            )
        return np.frombuffer(pages, np.uint8, count, skip)


class Slice(File):
    """A range of a file that is a whole file in itself."""

    def __init__(self, whole: File, offset: int, size: int, what: str) -> None:
        whole.require(offset, size, what)
        super().__init__(whole.label, size)
        self.whole, self.offset = whole, offset

    def read(self, offset: int, count: int) -> bytes:
        return self.whole.read(self.offset + offset, max(0, min(count, self.size - offset)))

    def map(self, offset: int, count: int) -> NDArray[np.uint8]:
        return self.whole.map(self.offset + offset, count)


class Folder(ABC):
    label: str

    def __str__(self) -> str:
        return self.label

    @abstractmethod
    def files(self) -> list[str]: ...

    @abstractmethod
    def folders(self) -> list[str]: ...

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def file(self, name: str) -> File: ...

    @abstractmethod
    def folder(self, name: str) -> "Folder": ...

    @abstractmethod
    def sniff(self, name: str, test: Callable[[File], bool]) -> bool:
        """Looks at a file that may be no part of the checkpoint."""

    def member(self, name: object, named_by: File) -> File:
        """A file that another one refers to. It must be within this folder."""
        parts = name.replace("\\", "/").split("/") if isinstance(name, str) else [""]
        if "" in parts or ".." in parts or "\0" in str(name):
            raise DamagedError(named_by, f"{name!r} is not the name of a file in its folder")
        if not self.has(str(name)):
            raise FileError(named_by, f"its shard {name} is missing. Download or copy it too.")
        return self.file(str(name))


class LocalFolder(Folder):
    def __init__(self, path: Path, opened: list[Path]) -> None:
        """Every file that is opened through it joins `opened`."""
        self.path, self.label, self.opened = path, str(path), opened

    def files(self) -> list[str]:
        # A broken link counts, so that it is reported rather than passed over.
        return [e.name for e in self._entries() if e.is_file() or not Path(e.path).exists()]

    def folders(self) -> list[str]:
        here = self.path.resolve()
        found = (e for e in self._entries() if e.is_dir())
        return [e.name for e in found if not here.is_relative_to(Path(e.path).resolve())]

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path / name)  # noqa: PTH113 (Path.is_file raises for long names)

    def file(self, name: str) -> File:
        self.opened.append(self.path / name)
        return LocalFile(self.path / name)

    def folder(self, name: str) -> Folder:
        return LocalFolder(self.path / name, self.opened)

    def sniff(self, name: str, test: Callable[[File], bool]) -> bool:
        try:
            return test(LocalFile(self.path / name))
        except FileError:
            return False

    def _entries(self) -> list[os.DirEntry[str]]:
        with _reported(self), os.scandir(self.path) as entries:
            return sorted(entries, key=lambda entry: entry.name)


def parse_json_object(file: File, text: bytes | str, what: str) -> dict[str, Any]:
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
def _reported(what: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileError(what, "no such file or folder.") from None
    except OSError as error:
        raise FileError(what, f"cannot read it ({error.strerror or error}).") from error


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
