"""Files and folders that appear whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from fpqcli.errors import FileError, writing
from fpqcli.runtime.paths import expanded


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yields a hidden path beside `path`, at which the caller makes a file or a folder.

    If the block ends normally, that takes the place of `path`. Otherwise it is removed.
    """
    target = Path(os.path.realpath(path))
    draft, old = (target.with_name(f".fpq-{os.urandom(6).hex()}.tmp") for _ in range(2))
    try:
        yield draft
        with writing(path):
            if target.exists():
                shutil.copymode(target, draft)
            if target.is_dir() and draft.is_dir():  # A rename cannot replace a folder in one step.
                target.rename(old)
            draft.replace(target)
    finally:
        if old.exists() and draft.exists():
            old.rename(target)
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
            with suppress(OSError):
                leftover.unlink()


@contextmanager
def new_text_file(draft: Path, name: Path) -> Iterator[TextIO]:
    """Opens a draft for UTF-8 text, and syncs it to disk at the end. Errors mention `name`."""
    with writing(name), draft.open("x", encoding="utf-8", newline="") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def locked_folder(path: Path) -> Iterator[None]:
    """Waits until no other process is in such a block for a file of the same folder.

    The lock is on the folder, since replacing a file would leave a lock on it behind.
    """
    with writing(path):
        folder = os.open(Path(os.path.realpath(path)).parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no such locks.
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


@dataclass(frozen=True)
class Destination:
    """An output folder, which may replace only an earlier result and only with `force`."""

    path: Path
    force: bool
    #: Why a folder is not an earlier result of the same command, if it is not.
    objection: Callable[[Path], str | None]

    @property
    def target(self) -> Path:
        """Where the folder really is, after `~` and links."""
        return Path(os.path.realpath(expanded(self.path)))

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Raises if writing the folder would destroy an input or anyone else's files."""
        target = self.target
        with writing(self.path):
            if not target.exists():
                return
            if not target.is_dir():
                raise FileError(self.path, "this exists, and is not a folder.")
            # A link in the folder may lead out of it, and one elsewhere may lead into it.
            places = (p for path in inputs for p in (path.resolve(), path.parent.resolve()))
            if any(place.is_relative_to(target) for place in places):
                raise FileError(self.path, "this holds an input, and fpq never writes over one.")
            if Path.cwd().is_relative_to(target) or os.path.ismount(target):
                problem = "the working directory or a mount point cannot be replaced"
                raise FileError(self.path, f"{problem}. Name a new folder inside it.")
            if not any(target.iterdir()):
                return
            if objection := self.objection(target):
                problem = f"{objection}, so not even --force replaces it"
                raise FileError(self.path, f"{problem}. Name a new folder.")
            if not self.force:
                raise FileError(self.path, "this exists. Pass --force to replace it.")

    def require_space(self, needed: int) -> None:
        """Raises if the folder's disk has fewer than `needed` bytes free."""
        with writing(self.path):
            free = shutil.disk_usage(next(p for p in self.target.parents if p.exists())).free
        if free < needed:
            problem = f"it needs {needed:,} bytes, and its disk has {free:,} free"
            raise FileError(self.path, f"{problem}. Free some space, or write to another disk.")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields a hidden folder to fill, which takes the target's place at the end."""
        with writing(self.path):
            made = [folder for folder in self.target.parents if not folder.exists()]
            try:
                with drafted(expanded(self.path)) as draft:
                    draft.mkdir(parents=True)
                    yield draft
                    self.check()  # Someone may have put something there in the meantime.
            finally:
                for folder in made:
                    with suppress(OSError):  # the result is in it
                        folder.rmdir()
