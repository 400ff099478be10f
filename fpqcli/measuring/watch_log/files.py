"""The names of a log's files, its first line, and the notes that lie beside its rows."""

import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fpqcli.errors import FileError
from fpqcli.findings import Finding, Severity
from fpqcli.runtime.paths import expanded

VERSION = 1
TENSOR_ROLES = ("input", "weight", "output_grad")
PRODUCT_ROLES = ("fprop", "dgrad", "wgrad")
_RANK_FILE = re.compile(r"rank_([0-9]{1,9})\.jsonl")


@dataclass(frozen=True)
class Note:
    """A finding of a running job. Notes have a file of their own, so that a log has only rows."""

    step: int
    code: str
    severity: Severity
    name: str | None
    message: str
    #: What the finding leaves unchecked, as a phrase that can follow "Not checked:".
    gap: str = ""

    @property
    def finding(self) -> Finding:
        """The note as an entry of a report."""
        return Finding(self.code, self.severity, self.name, self.message)


def rank_file(folder: Path, rank: int) -> Path:
    """The file of one rank's rows."""
    return folder / f"rank_{rank}.jsonl"


def notes_file(folder: Path, rank: int) -> Path:
    """The file of one rank's notes."""
    return folder / "notes" / f"rank_{rank}.txt"


def scalars_file(folder: Path, rank: int) -> Path:
    """The file of the numbers that one rank's job recorded."""
    return folder / "scalars" / f"rank_{rank}.txt"


def marker_file(folder: Path, rank: int, stopped_at: object = None) -> Path:
    """An empty file that a run renames if it stops on a disk with no room for a note."""
    state = "running" if stopped_at is None else f"stopped_at_{stopped_at}"
    return notes_file(folder, rank).with_suffix(f".{state}")


def blocks_file(folder: Path, rank: int, step: int) -> Path:
    """The file of the blocks that one rank saved in one step."""
    return folder / "blocks" / f"rank_{rank}_step_{step:06}.json"


def rank_files(location: str | None) -> dict[int, Path]:
    """The files of the log at a folder or a file, by rank. It is empty if that is no log."""
    path = expanded(location or "hf://")
    try:
        files = list(path.iterdir()) if path.is_dir() else [path] * path.is_file()
    except (OSError, ValueError):
        return {}
    found = {int(m[1]): file for file in files if (m := _RANK_FILE.fullmatch(file.name))}
    return {rank: file for rank, file in sorted(found.items()) if _may_be_log(file)}


def check_header(path: Path, line: bytes) -> None:
    """Raises unless this is the first line of a log that this fpq can read."""
    try:
        version = msgspec.json.decode(line.removeprefix(b"\xef\xbb\xbf"))["fpq_watch"]
    except (ValueError, KeyError, TypeError):
        raise FileError(path, "this is not a log of fpqcli.watch. Name another folder.") from None
    if version != VERSION:
        raise FileError(path, f"it is a log of version {version}, and this fpq reads {VERSION}.")


def read_notes(folder: Path, rank: int) -> list[Note]:
    """Reads a rank's notes, but for a last line that was cut short."""
    path, stops = notes_file(folder, rank), []
    try:
        for marker in path.parent.glob(marker_file(folder, rank, "*").name):
            step = int(marker.name.rpartition("_")[2])
            message = f"watching stopped at step {step:,}, and no note could be written."
            stops.append(Note(step, "watch-stopped", "error", None, message))
        text = path.read_bytes().rpartition(b"\n")[0]
        return [*msgspec.json.Decoder(Note).decode_lines(text), *stops]
    except FileNotFoundError:
        return stops
    except (OSError, ValueError) as error:
        raise FileError(path, f"cannot read these notes ({error}). Mend or remove them.") from None


def _may_be_log(file: Path) -> bool:
    """Other programs also keep a file of JSON lines for each rank, beside their checkpoints."""
    try:
        with file.open("rb") as stream:
            start = stream.read(256)
    except OSError:
        return True  # Reading it will say why.
    return b"fpq_watch" in start or b'{"fpq_watch"'.startswith(start)
