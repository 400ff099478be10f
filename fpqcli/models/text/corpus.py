"""Opens the text to run a model on: prose, or records. Only what a run needs is held in memory."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice, zip_longest
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from fpqcli.checkpoints.containers.folders import Folder
from fpqcli.checkpoints.opening import find_folder
from fpqcli.errors import FileError, FpqError
from fpqcli.models.text.records import READERS, Record, records_of
from fpqcli.runtime.paths import expanded
from fpqcli.runtime.text_files import text_pieces

#: The files of a dataset on the Hub that describe it, and hold none of its records.
_ABOUT_DATASET = re.compile(r"(dataset_(infos?|dict)|state|metadata|croissant)\.json")
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz", ".zip")


@dataclass(frozen=True)
class TextFile:
    """A file that can be read any number of times."""

    label: str
    opened: Callable[[], BinaryIO]

    @property
    def suffix(self) -> str:
        """What says how it is to be read."""
        return PurePosixPath(self.label).suffix.lower()

    def prose(self) -> Iterator[str]:
        """Its text a piece at a time, with Windows' line ends made plain."""
        held, is_blank = "", True
        for piece in text_pieces(self.opened, self.label, "the text"):
            if is_blank and piece.startswith("version https://git-lfs.github.com/spec/"):
                raise FileError(
                    self.label, "it is a Git LFS pointer, not the text. Run `git lfs pull`."
                )
            if piece.count("\0") > len(piece) / 100:
                advice = "If it is UTF-16 with no byte-order mark, save it as UTF-8."
                raise FileError(
                    self.label, f"it is full of NUL characters, so it is no text. {advice}"
                )
            text, is_blank = held + piece, is_blank and piece.isspace()
            held = "\r" * text.endswith("\r")
            yield text.removesuffix("\r").replace("\r\n", "\n")
        if is_blank:
            raise FileError(self.label, "it holds no text.")
        yield held


@dataclass(frozen=True)
class Corpus:
    """Files of prose, which are joined, or sources of records, which take turns."""

    #: The files of each source. A dataset on the Hub may have several.
    sources: Sequence[Sequence[TextFile]]
    #: The field of a record that holds its text or its chat, if it is not a usual one.
    column: str | None = None

    @property
    def has_records(self) -> bool:
        """Whether it is read as records."""
        return self.sources[0][0].suffix in READERS

    @property
    def paths(self) -> list[Path]:
        """The local files that it reads."""
        return [Path(files[0].label) for files in self.sources if "://" not in files[0].label]

    @cached_property
    def digest(self) -> str:
        """Tells it from other text, by its beginning. Taking it finds what is wrong with a file."""
        if self.has_records:
            start = repr(
                [record.content for record in islice(self.records(), 4 * len(self.sources))]
            )
        else:
            start = self.spread(16, 1024)
        return hashlib.sha256(start.encode(errors="surrogatepass")).hexdigest()

    def records(self) -> Iterator[Record]:
        """Yields the records, and reads no further than the caller does."""
        each = (
            chain.from_iterable(records_of(f.opened, f.label, f.suffix, self.column) for f in files)
            for files in self.sources
        )
        return filter(None, chain.from_iterable(zip_longest(*each)))

    def spread(self, count: int, size: int) -> str:
        """The prose or, if there is more, `count` evenly spaced runs of `size` characters."""
        if self._length <= count * size:
            return "".join(self._prose())
        step, at, runs = self._length // count, 0, [""] * count
        for piece in self._prose():
            for n in range(at // step, min(count, (at + len(piece)) // step + 1)):
                runs[n] += piece[max(0, n * step - at) : max(0, n * step + size - at)]
            at += len(piece)
        return "\n".join(runs)

    @cached_property
    def _length(self) -> int:
        return sum(map(len, self._prose()))

    def _prose(self) -> Iterator[str]:
        for n, (file,) in enumerate(self.sources):
            yield "\n\n" * bool(n)
            yield from file.prose()


def open_corpus(locations: Sequence[object], column: str | None = None) -> Corpus:
    """Opens files or datasets, and raises if their beginning cannot be read."""
    corpus = Corpus([_files(str(location)) for location in locations], column)
    if len({files[0].suffix in READERS for files in corpus.sources}) > 1:
        raise FpqError("some of the files are records and some are prose. Pass one kind.")
    _ = corpus.digest
    return corpus


def _files(location: str) -> list[TextFile]:
    if found := re.fullmatch(r"hf:/+(.*)", location):  # A Path has lost one of the slashes.
        folder, name = find_folder(location := f"hf://{found[1]}", [])
        if not (files := [_member(folder, name)] if name else list(_record_files(folder))):
            raise FileError(location, f"it has no file that ends in {', '.join(READERS)}.")
        return files
    if (path := expanded(location)).suffix.lower() in _COMPRESSED:
        raise FileError(path, "it is compressed. Decompress it first.")
    if os.path.exists(path) and not (path.is_file() or path.is_dir()):  # noqa: PTH110
        return [TextFile(str(path), partial(io.BytesIO, path.read_bytes()))]  # A pipe is read once.
    return [TextFile(str(path), lambda: path.open("rb"))]


def _record_files(folder: Folder) -> Iterator[TextFile]:
    """Those of the folder itself or, if it has none, of the first folder within it that has."""
    names = (n for n in folder.files() if not _ABOUT_DATASET.fullmatch(n))
    files = [_member(folder, n) for n in names if PurePosixPath(n).suffix.lower() in READERS]
    inner = (list(_record_files(folder.folder(name))) for name in folder.folders())
    yield from files or next(filter(None, inner), [])


def _member(folder: Folder, name: str) -> TextFile:
    return TextFile(f"{folder.label}/{name}", lambda: folder.file(name).stream())
