"""Writes strict JSON a row at a time, so that a report need not fit in memory twice."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TextIO

from fpqcli.results.report import SCHEMA_VERSION

_ENCODE = json.JSONEncoder(allow_nan=False).encode


def write_document(
    stream: TextIO, command: str, document: Mapping[str, Any], version: int = SCHEMA_VERSION
) -> None:
    """Writes a versioned document. An iterator in it becomes a list with a line for each item."""
    stream.write(f'{{\n  "schema_version": {version},\n  "command": {_encoded(command)}')
    for key, value in document.items():
        stream.write(f",\n  {_encoded(key)}: ")
        if isinstance(value, Iterator):
            _write_list(stream, value)
        else:
            stream.write(_encoded(value))
    stream.write("\n}\n")


def _write_list(stream: TextIO, items: Iterable[Any]) -> None:
    before = "["
    for item in items:
        stream.write(f"{before}\n    {_encoded(item)}")
        before = ","
    stream.write("[]" if before == "[" else "\n  ]")


def _encoded(value: Any) -> str:
    try:
        text = _ENCODE(value)
    except ValueError:
        text = _ENCODE(as_plain(value))
    # The same string to a parser, but no command to a CI runner that reads it in a log.
    return text.replace("##[", "#\\u0023[")


def as_plain(value: Any) -> Any:
    """What a reader of the JSON would get: lists for sequences, and None for NaN and Inf."""
    if isinstance(value, dict):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return list(map(as_plain, value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
