"""Keeps a calibration's results on disk, so that they need no memory and a run can resume."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fpqcli.errors import writing
from fpqcli.quantizing.ready import Encoded
from fpqcli.runtime.drafts import drafted, new_text_file


class SavedWork:
    """A folder with a file for each weight, and a record for each block that is whole."""

    def __init__(self, root: Path, fingerprint: object) -> None:
        """Work from an earlier run is kept only if its `fingerprint` printed the same."""
        self.root, self.folder = root, root / _digest(repr(fingerprint))
        with writing(root):
            self.folder.mkdir(parents=True, exist_ok=True)
            for other in (path for path in root.iterdir() if path != self.folder):
                shutil.rmtree(other, ignore_errors=True)
            files = self.folder.glob("*.json")
            self.records: dict[int, dict[str, Any]] = {
                int(f.stem): json.loads(f.read_text()) for f in files
            }

    def save(self, number: int, record: dict[str, Any], weights: Mapping[str, Encoded]) -> None:
        """Saves one block. Its record goes last, so a block that was cut short is done again."""
        with writing(self.root):
            for name, own in weights.items():
                np.savez(self._file(name), codes=own.codes, scales=own.scales, amax=own.amax)
        path = self.folder / f"{number}.json"
        with drafted(path) as draft, new_text_file(draft, path) as stream:
            json.dump(record, stream)
        self.records[number] = record

    def weight(self, name: str) -> Encoded | None:
        """Reads a weight's bytes, if the calibration chose any."""
        if not (path := self._file(name)).exists():
            return None
        with np.load(path) as arrays:
            return Encoded(arrays["codes"], arrays["scales"], float(arrays["amax"]))

    def _file(self, name: str) -> Path:
        return self.folder / f"{_digest(name)}.npz"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
