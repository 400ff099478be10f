"""Files and folders that appear whole or not at all."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from fpqcli.errors import FileError, writing
from fpqcli.runtime.paths import expanded


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yields a hidden path beside `path`, at which the caller makes a file.

    If the block ends normally, that takes the place of `path`. Otherwise it is removed. Runs that
    write one path take turns, so the block may also read the file that it is about to replace.
    """
    with _locked(path, wait=True), _replacing(path) as draft:
        yield draft


def _stem(target: Path) -> str:
    """How the names of a path's lock and drafts start. Its own name may be too long to extend."""
    return f".fpq-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}"


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    """Keeps other runs from writing `path`, and removes the drafts of any that was killed."""
    target = Path(os.path.realpath(path))
    lock = target.with_name(f"{_stem(target)}.lock")
    with ExitStack() as held:
        with writing(path):
            while True:
                held.callback(os.close, number := os.open(lock, os.O_RDWR | os.O_CREAT, 0o666))
                try:
                    fcntl.flock(number, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                except BlockingIOError:
                    advice = "Wait for it to end, or name another output."
                    raise FileError(path, f"another run is writing this. {advice}") from None
                except OSError:
                    break  # Some network file systems have no locks, so any draft may be live.
                # The run before this one removes the file as it ends, and another may make it anew.
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(number), lock.stat()):
                        _remove(*target.parent.glob(f"{_stem(target)}-*.tmp"))
                        break
        held.callback(_remove, lock)
        yield


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    target = Path(os.path.realpath(path))
    draft, old = (target.with_name(f"{_stem(target)}-{os.urandom(6).hex()}.tmp") for _ in range(2))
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
        _remove(draft, old)


def _remove(*paths: Path) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()


@contextmanager
def new_text_file(draft: Path, name: Path) -> Iterator[TextIO]:
    """Opens a draft for UTF-8 text, and syncs it to disk at the end. Errors mention `name`."""
    with writing(name), draft.open("x", encoding="utf-8", newline="") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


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
    def claimed(self, inputs: Iterable[Path] = ()) -> Iterator[None]:
        """Checks the folder, and until the block ends refuses other runs that would write it."""
        self.check(inputs)
        with writing(self.path):
            made = [folder for folder in self.target.parents if not folder.exists()]
        try:
            with writing(self.path):
                self.target.parent.mkdir(parents=True, exist_ok=True)
            with _locked(expanded(self.path), wait=False):
                yield
        finally:
            for folder in made:
                with suppress(OSError):  # The result is in it.
                    folder.rmdir()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Within `claimed`, yields a hidden folder to fill, which then takes the target's place."""
        with writing(self.path), _replacing(expanded(self.path)) as draft:
            draft.mkdir()
            yield draft
            self.check()  # Someone may have put something there in the meantime.
