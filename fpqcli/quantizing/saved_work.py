"""Keeps a calibration's results on disk, so that they need no memory and a run can resume.

Each file is held to a checksum. Work that is missing or damaged is done again, and is never
replaced by a plainer rounding.
"""

import hashlib
import io
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np

from fpqcli.errors import FileError, writing
from fpqcli.quantizing.encoded import CacheScales, Encoded


class BlockRecord(msgspec.Struct):
    """What a calibration found for one block. The keys are tensors' names in the checkpoint."""

    #: The largest input magnitude of each weight that any token reached.
    input_amaxes: dict[str, float] = {}
    #: The bytes of the new weight of each norm that was smoothed.
    norms: dict[str, bytes] = {}
    cache_scales: CacheScales | None = None
    #: Why the search stood in for the method, for each weight where it did.
    fallbacks: dict[str, str] = {}
    #: The checksum of the file of each weight whose bytes were chosen.
    checksums: dict[str, str] = {}


class SavedWork:
    """A folder with a file for each weight, and a record for each block that is whole."""

    def __init__(self, root: Path, fingerprint: object) -> None:
        """Work from an earlier run is kept only if its `fingerprint` printed the same."""
        self.root, self.folder = root, root / _digest(repr(fingerprint))
        self.records: dict[int, BlockRecord] = {}
        self._checksums: dict[str, str] = {}
        with writing(root):
            for other in (path for path in root.glob("*") if path != self.folder):
                shutil.rmtree(other, ignore_errors=True)
        for path in self.folder.glob("*.json"):
            number, _, checksum = path.stem.partition("-")
            if (text := _read_intact(path, checksum)) is not None:
                self._keep(int(number), msgspec.json.decode(text, type=BlockRecord))
        self.forget_damaged()

    def save_weights(self, record: BlockRecord, weights: Mapping[str, Encoded]) -> None:
        """Saves some weights of a block, and notes them in its record."""
        with writing(self.root):
            self.folder.mkdir(parents=True, exist_ok=True)
            for name, weight in weights.items():
                np.savez(
                    file := io.BytesIO(), codes=weight.codes, scales=weight.scales, amax=weight.amax
                )
                self._file(name).write_bytes(file.getbuffer())
                record.checksums[name] = _digest(file.getvalue())
                record.fallbacks |= {name: weight.fallback} if weight.fallback else {}

    def save(self, number: int, record: BlockRecord) -> None:
        """A block's record goes after its weights, so a block that was cut short is done again."""
        with writing(self.root):
            self.folder.mkdir(parents=True, exist_ok=True)
            text = msgspec.json.encode(record)
            for stale in self.folder.glob(f"{number}-*.json"):
                stale.unlink()
            (self.folder / f"{number}-{_digest(text)}.json").write_bytes(text)
        self._keep(number, record)

    def forget_damaged(self) -> bool:
        """Drops the record of each block that has a file missing or damaged. Says if any had."""
        damaged = [
            number
            for number, record in self.records.items()
            if any(
                _read_intact(self._file(name), c) is None for name, c in record.checksums.items()
            )
        ]
        for number in damaged:
            del self.records[number]
        return bool(damaged)

    def weight(self, name: str) -> Encoded | None:
        """Reads a weight's bytes, or returns None if the calibration chose none for it."""
        if name not in self._checksums:
            return None
        if (data := _read_intact(self._file(name), self._checksums[name])) is None:
            problem = f"the work that was saved for {name} was lost or changed during the run"
            raise FileError(self.root, f"{problem}. Run the same command, which does it again.")
        with np.load(io.BytesIO(data)) as arrays:
            return Encoded(arrays["codes"], arrays["scales"], float(arrays["amax"]))

    def _keep(self, number: int, record: BlockRecord) -> None:
        self.records[number] = record
        self._checksums |= record.checksums

    def _file(self, name: str) -> Path:
        return self.folder / f"{_digest(name)}.npz"


@contextmanager
def resumable_folder(output: Path) -> Iterator[Path]:
    """Yields the place beside `output` for saved work, which is kept only if the block fails."""
    root = output.with_name(f".{output.name}.fpq-resume")
    try:
        yield root
    except BaseException:
        with suppress(OSError):
            if not any(root.glob("*/*.json")):
                shutil.rmtree(root)
        raise
    shutil.rmtree(root, ignore_errors=True)


def _read_intact(path: Path, checksum: str) -> bytes | None:
    """A file's contents, or None if it is gone or they do not have this checksum."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    return data if _digest(data) == checksum else None


def _digest(data: str | bytes) -> str:
    encoded = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    return hashlib.sha256(encoded).hexdigest()[:32]
