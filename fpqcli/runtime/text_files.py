"""Text that people edit: it may have a byte-order mark, or be UTF-16 as PowerShell writes it."""

import codecs
from collections.abc import Sequence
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


def read_texts(paths: Sequence[Path]) -> str:
    """Joins the files that `--text` names."""
    return "\n\n".join(map(_read_prose, paths))


def _read_prose(path: Path) -> str:
    text = read_text(path, "the text")
    if not text.strip():
        raise FileError(path, "it holds no text.")
    if text.startswith("version https://git-lfs.github.com/spec/"):
        raise FileError(path, "it is a Git LFS pointer, not the text. Run `git lfs pull`.")
    return text.replace("\r\n", "\n")
