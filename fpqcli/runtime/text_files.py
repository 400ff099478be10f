"""Text that people edit: it may have a byte-order mark, or be UTF-16 as PowerShell writes it."""

import codecs
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from fpqcli.errors import FileError

_PIECE_BYTES = 1 << 20


def read_text(path: Path, what: str) -> str:
    """Reads a whole text file. `what` names it in an error, as in "the baseline"."""
    return "".join(text_pieces(lambda: path.open("rb"), path, what))


def text_pieces(opened: Callable[[], BinaryIO], label: object, what: str) -> Iterator[str]:
    """Reads the text of the stream that `opened` gives, a piece at a time."""
    line = 1
    try:
        with opened() as file:
            data = file.read(_PIECE_BYTES)
            wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            pieces = chain([data], iter(lambda: file.read(_PIECE_BYTES), b""))
            for text in codecs.iterdecode(pieces, "utf-16" if wide else "utf-8-sig"):
                yield text
                line += text.count("\n")
    except OSError as error:
        raise FileError(label, f"cannot read {what} ({error.strerror}).") from None
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise FileError(label, f"line {line} is not UTF-8. Save the file as UTF-8.") from None
