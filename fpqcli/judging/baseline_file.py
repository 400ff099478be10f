"""Reads and writes the file of a baseline, whatever its rows hold."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fpqcli.errors import FileError
from fpqcli.results.json_text import write_document
from fpqcli.results.rows import Row
from fpqcli.runtime.drafts import drafted, new_text_file
from fpqcli.runtime.text_files import read_text

R = TypeVar("R")

VERSION = 1
HOW_TO_REWRITE = "Mend it, or delete it and run with --update-baseline."


def read_rows(path: Path, command: str, kind: type[R], updating: bool) -> list[R]:
    """The rows of a command's baseline, each checked against the fields of `kind`."""
    if not path.exists():
        if updating:
            return []
        raise FileError(path, "there is no such baseline. Write it with --update-baseline.")
    text, rows = read_text(path, "the baseline"), list[R]()
    try:
        for row in _rows(path, text, command) if text.strip() else ():
            rows.append(msgspec.convert(row, kind))
    except msgspec.ValidationError as error:
        problem = f"row {len(rows) + 1} of the baseline is not valid ({error})"
        raise FileError(path, f"{problem}. {HOW_TO_REWRITE}") from None
    if not rows and not updating:
        raise FileError(path, "the baseline has no rows. Write it with --update-baseline.")
    return rows


@contextmanager
def replacing_rows(path: Path, command: str) -> Iterator[list[Row]]:
    """Yields a list to fill with a baseline's new rows. No other run writes it in the meantime."""
    rows: list[Row] = []
    with drafted(path) as draft:
        yield rows
        with new_text_file(draft, path) as stream:
            write_document(stream, command, {"baseline": iter(rows)}, VERSION)


def _rows(path: Path, text: str, command: str) -> list[Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        merging = any(line.startswith("<<<<<<<") for line in text.splitlines())
        problem = "has a merge conflict" if merging else f"is not valid JSON ({error})"
        raise FileError(path, f"the baseline {problem}. {HOW_TO_REWRITE}") from None
    match document:
        case {"schema_version": int(version)} if version > VERSION:
            problem = f"its schema_version is {version}, and this fpq reads {VERSION}"
            raise FileError(path, f"{problem}. Upgrade fpq.")
        case {"command": "check" | "eval" as other, "baseline": _} if other != command:
            what = f"a baseline of `fpq {other}`"
        case {"schema_version": version, "baseline": list(rows)} if version == VERSION:
            return rows
        case {"schema_version": _, "findings": _} | {"schema_version": _, "tensors": _}:
            what = "a report, not a baseline"
        case _:
            what = "not a baseline"
    raise FileError(path, f"this is {what}. Write one to another file with --update-baseline.")
