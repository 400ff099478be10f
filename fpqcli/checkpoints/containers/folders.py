"""Folders, as the containers see them: local here, remote in checkpoints/hub.py."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from fpqcli.checkpoints.containers.files import File, LocalFile, reading
from fpqcli.errors import DamagedError, MissingShardError
from fpqcli.findings import Finding


class Folder(ABC):
    """A local or remote folder."""

    label: str
    #: What the user should know about how it was found.
    findings: tuple[Finding, ...] = ()

    def __str__(self) -> str:
        return self.label

    @abstractmethod
    def files(self) -> list[str]:
        """Lists the names of the files directly in it, in sorted order."""

    @abstractmethod
    def folders(self) -> list[str]:
        """Lists the names of the folders directly in it, in sorted order."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether it holds a file with this relative path."""

    def lists(self, name: str) -> bool:
        """Whether it has any entry of this name, even one that cannot be read."""
        return self.has(name)

    @abstractmethod
    def file(self, name: str) -> File:
        """Opens a file by its relative path."""

    @abstractmethod
    def folder(self, name: str) -> "Folder":
        """Opens a folder within it."""

    @abstractmethod
    def sniff(self, name: str, test: Callable[[File], bool]) -> bool:
        """Runs `test` on a file that may be unrelated, without recording it as an input.

        Raises FileError if the file cannot be opened.
        """

    def member(self, name: object, named_by: File) -> File:
        """Opens a file that `named_by` refers to. Raises if it is absent or outside the folder."""
        if not self.has(member_name(name, named_by)):
            raise MissingShardError(named_by, name)
        return self.file(str(name))


def member_name(name: object, named_by: File) -> str:
    """Returns a path that `named_by` gave, or raises if it could lead out of the folder."""
    parts = name.replace("\\", "/").split("/") if isinstance(name, str) else [""]
    if "" in parts or ".." in parts or "\0" in str(name):
        raise DamagedError(named_by, f"{name!r} is not the name of a file in its folder")
    return str(name)


class LocalFolder(Folder):
    """A folder on this machine."""

    def __init__(self, path: Path, opened: list[Path]) -> None:
        """The path of every file that is opened through it is appended to `opened`."""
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

    def lists(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def file(self, name: str) -> File:
        self.opened.append(self.path / name)
        return LocalFile(self.path / name)

    def folder(self, name: str) -> Folder:
        return LocalFolder(self.path / name, self.opened)

    def sniff(self, name: str, test: Callable[[File], bool]) -> bool:
        return test(LocalFile(self.path / name))

    def _entries(self) -> list[os.DirEntry[str]]:
        with reading(self), os.scandir(self.path) as entries:
            return sorted(entries, key=lambda entry: entry.name)
