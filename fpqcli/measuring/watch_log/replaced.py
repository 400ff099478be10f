"""Moves aside the steps that a new run replaces, so that two runs never mix and none is lost."""

import itertools
import os
import re
import shutil
from pathlib import Path
from typing import BinaryIO

from fpqcli.measuring.watch_log.files import marker_file, notes_file, rank_file, scalars_file

_STEP = re.compile(rb'"step": *([0-9]+)')
_RANKS = re.compile(rb'"ranks": *([0-9]+)')
_LAST_NUMBER = re.compile(r"([0-9]+)\D*$")


def set_aside(folder: Path, rank: int, log: BinaryIO, first_step: int) -> Path | None:
    """Moves all that a rank logged from `first_step` on, and returns where to if that had rows.

    `log` is its file of rows, open for update. What is moved is a log of its own.
    """
    log.seek(0)
    header, (start, line) = log.readline(), _first_from(log, first_step)
    target = _free_folder(folder, rank, first_step, line)
    if line:
        _move_tail(log, start, rank_file(target, rank), header)
    for place in (notes_file, scalars_file):
        if place(folder, rank).is_file():
            with place(folder, rank).open("r+b") as file:
                if (found := _first_from(file, first_step))[1]:
                    _move_tail(file, found[0], place(target, rank), b"")
    stops = marker_file(folder, rank, "*")
    blocks = folder.glob(f"blocks/rank_{rank}_step_*.json")
    for path in (*stops.parent.glob(stops.name), *blocks):
        if (number := _LAST_NUMBER.search(path.name)) and int(number[1]) >= first_step:
            (target / path.parent.name).mkdir(parents=True, exist_ok=True)
            path.replace(target / path.parent.name / path.name)
    return target if line else None


def _first_from(file: BinaryIO, step: int) -> tuple[int, bytes]:
    """The offset and the text of the first line of this step or a later one. It may be empty."""
    offset = file.tell()
    for line in file:
        if (found := _STEP.search(line)) and int(found[1]) >= step:
            return offset, line
        offset += len(line)
    return offset, b""


def _free_folder(folder: Path, rank: int, step: int, row: bytes) -> Path:
    """Ranks choose the same one without a word, since it is named after the older job's size."""
    size = max(1, int(found[1])) if (found := _RANKS.search(row)) else 1
    names = (f"from_step_{step}_on_{size}_ranks_{n}" for n in itertools.count(1))
    folders = (folder / "replaced" / name for name in names)
    places = rank_file, notes_file, scalars_file
    return next(f for f in folders if not any(place(f, rank).exists() for place in places))


def _move_tail(file: BinaryIO, start: int, target: Path, header: bytes) -> None:
    """The copy is on the disk before the original is cut."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("xb") as copy:
        copy.write(header)
        file.seek(start)
        shutil.copyfileobj(file, copy)
        copy.flush()
        os.fsync(copy.fileno())
    file.truncate(start)
