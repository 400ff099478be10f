"""Blocks as a safetensors file, with the key NAME/FORMAT/ORIENTATION/FIELD for each array."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import numpy as np

from fpqcli.checkpoints.writing.header import HeaderEntry, lay_out
from fpqcli.results.report import SCHEMA_VERSION, CommandReport

_FIELDS = ("index", "rows", "cols", "scale_inv", "scale_code", "amax", "mse")
_ELEMENT_FIELDS = ("values", "codes", "dequantized")


@dataclass
class _Column:
    dtype: np.dtype[np.generic]
    shape: list[int]
    #: The offset and size of each of its pieces in the spool.
    pieces: list[tuple[int, int]] = field(default_factory=list)


def write_blocks(stream: TextIO, report: CommandReport) -> None:
    """Writes the chosen blocks. They wait in a temporary file, since the header comes first."""
    columns: dict[str, _Column] = {}
    with tempfile.TemporaryFile(dir=Path(stream.name).parent) as spool:
        for batch in report.blocks() if report.blocks else ():
            name = batch.name.encode(errors="backslashreplace").decode()
            for key in (*_FIELDS, *_ELEMENT_FIELDS):
                if (array := getattr(batch, key)) is None:
                    continue
                if key in _ELEMENT_FIELDS and 1 in array.shape[1:]:
                    array = array.reshape(len(array), -1)
                column = columns.setdefault(
                    f"{name}/{batch.format}/{batch.orientation}/{key}",
                    _Column(array.dtype, [0, *array.shape[1:]]),
                )
                column.shape[0] += len(array)
                column.pieces.append((spool.tell(), array.nbytes))
                spool.write(array.tobytes())

        entries = (HeaderEntry(key, c.dtype.name, tuple(c.shape)) for key, c in columns.items())
        header, offsets = lay_out(entries, {"schema_version": str(SCHEMA_VERSION)})
        stream.buffer.write(header)
        for key in offsets:
            for offset, size in columns[key].pieces:
                spool.seek(offset)
                stream.buffer.write(spool.read(size))
