"""Reads the text or the chat of each record in a file of JSON, Parquet or CSV."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from fpqcli.errors import FileError
from fpqcli.runtime.text_files import text_pieces

Opener = Callable[[], BinaryIO]
_USUAL_FIELDS = ("messages", "conversations", "text")
#: ShareGPT's names for who speaks.
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
#: What lies before a record, in a list or in a file with one on each line.
_BETWEEN = re.compile(r"[\s,\[\]]*")
_LONGEST_RECORD = 1 << 26


class Record(NamedTuple):
    """A text or a chat."""

    #: Its file and its number, for a message.
    place: str
    content: str | list[dict[str, Any]]
    tools: Any = None


def records_of(opened: Opener, label: str, suffix: str, column: str | None) -> Iterator[Record]:
    """Yields each record. One without the field is an error, and so is a file with none."""
    number = 0
    for number, fields in enumerate(READERS[suffix](opened, label), 1):
        place = f"{label}, record {number:,}"
        if not isinstance(fields, dict):
            fields = {column or "text": fields}
        wanted = [column] if column else _USUAL_FIELDS
        # A heading that was typed by hand may have capitals or spaces.
        typed = {str(key).strip().lower(): value for key, value in fields.items()} | fields
        if (name := next((name for name in wanted if typed.get(name) is not None), None)) is None:
            problem = f"it has no field {' or '.join(map(repr, wanted))}"
            present = ", ".join(repr(name) for name in fields if fields[name] is not None) or "none"
            raise FileError(place, f"{problem}. Its fields are {present}. Name one with --column.")
        yield Record(place, _content(typed[name], name, place), _parsed(fields.get("tools")))
    if not number:
        raise FileError(label, "it holds no record.")


def _content(value: Any, name: str, place: str) -> str | list[dict[str, Any]]:
    turns = value if name == "text" else _parsed(value)
    if isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
        return [_message(turn, place) for turn in turns]
    if not isinstance(value, str) or name in _USUAL_FIELDS[:2]:
        problem = f"its {name!r} is neither text nor a list of messages"
        raise FileError(place, f"{problem}. In a table's cell, write such a list as JSON.")
    if value.count("\0") > len(value) / 10:
        raise FileError(place, "it is full of NUL characters, so it is no text.")
    return value


def _parsed(value: Any) -> Any:
    """A table holds a list as the text of its JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) and value.startswith("[") else value
    return value


def _message(turn: dict[str, Any], place: str) -> dict[str, Any]:
    turn = {key: value for key, value in turn.items() if value is not None}
    parts = turn.get("content")
    if isinstance(parts, list) and all(isinstance(p, dict) and "text" in p for p in parts):
        turn["content"] = "\n".join(str(part["text"]) for part in parts)  # As vLLM joins them.
    if "role" in turn:
        return {"content": ""} | turn
    if not (isinstance(turn.get("from"), str) and "value" in turn):
        problem = f"a message has {', '.join(map(repr, turn)) or 'no field'}"
        raise FileError(place, f"{problem}, and needs 'role' and 'content', or 'from' and 'value'.")
    return {"role": _ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}


def _json(opened: Opener, label: str) -> Iterator[Any]:
    """The items of a list, or values that follow one another, without reading the whole file."""
    text, decoder, problem, count = "", json.JSONDecoder(), "", 0
    for piece in text_pieces(opened, label, "the records"):
        text, at = text + piece, 0
        try:
            while (at := _BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]
                value, at = decoder.raw_decode(text, at)
                count += 1
                yield value
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "it is nested too deeply")
        if len(text := text[at:]) > _LONGEST_RECORD:
            break
    if text:
        raise FileError(label, f"record {count + 1:,} is not valid JSON ({problem}).")


def _csv(opened: Opener, label: str) -> Iterator[Any]:
    def lines() -> Iterator[str]:
        rest = ""
        for piece in text_pieces(opened, label, "the records"):
            *whole, rest = re.split(r"\r\n|\n|\r(?!\Z)", rest + piece)
            yield from (f"{line}\n" for line in whole)
        yield rest

    csv.field_size_limit(_LONGEST_RECORD)
    heading = next(lines())
    # Spreadsheets write semicolons wherever the comma marks decimals.
    delimiter = max(",;\t", key=heading.count)
    reader = csv.DictReader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for fields in reader:
            if None in fields:
                raise csv.Error("it has more fields than the first line, so a text needs quotes")
            if any(value and value.strip() for value in fields.values()):
                yield fields
    except csv.Error as error:
        raise FileError(
            label, f"line {reader.reader.line_num:,} is not valid CSV ({error})."
        ) from None


def _parquet(opened: Opener, label: str) -> Iterator[Any]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise FileError(label, "reading Parquet needs pyarrow. Run: pip install pyarrow") from None
    try:
        with opened() as file:
            for batch in parquet.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False
            ).iter_batches(16):
                yield from batch.to_pylist()
    except (ArrowException, OSError) as error:
        why = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise FileError(label, f"cannot read it as Parquet ({why}).") from None


READERS = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".parquet": _parquet}
READERS |= {".csv": _csv, ".tsv": _csv}
