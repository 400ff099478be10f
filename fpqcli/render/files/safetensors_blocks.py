"""Blocks as a safetensors file, with the key NAME/FORMAT/ORIENTATION/FIELD for each array."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fpqcli.results.report import SCHEMA_VERSION, CommandReport

_FIELDS = ("index", "rows", "cols", "scale_inv", "scale_code", "amax", "mse")
_ELEMENT_FIELDS = ("values", "codes", "dequantized")
_DTYPES = {"int64": "I64", "float64": "F64", "float32": "F32", "uint8": "U8"}


@dataclass
class _Column:
    dtype: np.dtype[np.generic]
    shape: list[int]
    #: The offset and size of each of its pieces in the spool.
    pieces: list[tuple[int, int]] = field(default_factory=list)


def write_blocks(stream: BinaryIO, report: CommandReport, folder: Path) -> None:
    """The header comes first but depends on all the data, which waits in a file in `folder`."""
    columns: dict[str, _Column] = {}
    with tempfile.TemporaryFile(dir=folder) as spool:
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

        # Widest first keeps every array aligned.
        ordered = sorted(columns.items(), key=lambda item: -item[1].dtype.itemsize)
        header: dict[str, object] = {"__metadata__": {"schema_version": str(SCHEMA_VERSION)}}
        end = 0
        for key, column in ordered:
            start, end = end, end + sum(size for _, size in column.pieces)
            dtype = _DTYPES[column.dtype.name]
            header[key] = {"dtype": dtype, "shape": column.shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        stream.write(len(text).to_bytes(8, "little") + text)
        for _, column in ordered:
            for offset, size in column.pieces:
                spool.seek(offset)
                stream.write(spool.read(size))
