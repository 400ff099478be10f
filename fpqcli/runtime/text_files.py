"""Text that people edit: it may have a byte-order mark, or be UTF-16 as PowerShell writes it."""

import codecs
from pathlib import Path

from fpqcli.errors import FileError


def read_text(path: Path, what: str) -> str:
    """Reads a whole text file. `what` names it in an error, as in "the baseline"."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise FileError(path, f"cannot read {what} ({error.strerror}).") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(path, f"line {line} is not UTF-8. Save the file as UTF-8.") from None
