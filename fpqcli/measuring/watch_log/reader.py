"""Reads a log one step at a time, with the rows of all its ranks pooled."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from fpqcli.errors import FileError
from fpqcli.measuring.watch_log.files import check_header
from fpqcli.measuring.watch_log.pooling import NUMERIC_KEYS, PooledRows, as_value, pooled_histogram
from fpqcli.results.rows import Row
from fpqcli.runtime.progress import Progress

#: A layer's name, a role, a format and an orientation. It is followed from step to step.
SeriesKey = tuple[str, str, str, str]
KEY_FIELDS = ("name", "role", "format", "orientation")


class HotChannel(msgspec.Struct, gc=False):
    """A column whose RMS stands out in one step."""

    index: int
    rms_ratio: float


_NULL = msgspec.Raw(b"null")
#: A row as it is decoded. What few steps need is left as text.
LoggedRow: Any = msgspec.defstruct(
    "LoggedRow",
    [
        ("step", int),
        *((key, str) for key in KEY_FIELDS),
        *((key, float | None, None) for key in NUMERIC_KEYS),
        *((key, str | None, None) for key in ("dtype", "origin", "recipe")),
        *((key, bool, False) for key in ("sampled", "shared")),
        *((key, int, 0) for key in ("ranks", "shard")),
        *((key, msgspec.Raw, _NULL) for key in ("shape", "scale_histogram")),
        ("hot_channels", list[HotChannel] | None, None),
    ],
    gc=False,
)
_DECODER = msgspec.json.Decoder(LoggedRow)
_key_of: Callable[[Any], SeriesKey] = attrgetter(*KEY_FIELDS)
#: Ranks whose rows agree in all of these hold the same tensor.
_contents_of = attrgetter("shard", "numel", "l2_norm", "l1_norm", "mean", "amax")


@dataclass
class LoggedStep:
    """One step of a log, with an entry in `keys` and in each column for each of its series."""

    number: int
    keys: list[SeriesKey]
    column: PooledRows
    #: The ranks' own rows. `column.groups` gives the series of each.
    parts: list[Any]
    #: Whether some rank of the job has no row for it.
    lacks_ranks: bool
    #: The ranks that have rows for it.
    ranks: Sequence[int]

    def rows(self, places: Sequence[int]) -> list[Row]:
        """The whole pooled rows of the series at these places of `keys`."""
        members: dict[int, list[Any]] = {place: [] for place in places}
        for group, part in zip(self.column.groups.tolist(), self.parts, strict=True):
            members.get(group, []).append(part)
        columns = {key: self.column(key).tolist() for key in NUMERIC_KEYS}
        return [
            self._identity(own)
            | {key: as_value(key, values[place]) for key, values in columns.items()}
            | {"scale_histogram": pooled_histogram([_decoded(p.scale_histogram) for p in own])}
            for place, own in members.items()
        ]

    def _identity(self, parts: Sequence[Any]) -> Row:
        first = parts[0]
        return {
            "step": self.number,
            **{key: getattr(first, key) for key in (*KEY_FIELDS, "recipe", "dtype", "origin")},
            "shape": _decoded(first.shape) if len(parts) == 1 else None,
            "sampled": any(part.sampled for part in parts),
        }


def read_steps(
    files: Mapping[int, Path], takes: Callable[[SeriesKey], bool], progress: Progress
) -> Iterator[LoggedStep]:
    """Yields the steps in order, as they were when reading began. `takes` chooses the series."""
    takes = cache(takes)
    with ExitStack() as stack:
        try:
            streams = {rank: stack.enter_context(path.open("rb")) for rank, path in files.items()}
        except OSError as error:
            raise FileError(error.filename, f"cannot read it ({error.strerror}).") from None
        spans = {rank: _spans(files[rank], stream) for rank, stream in streams.items()}
        steps = sorted({step for own in spans.values() for step in own})
        for number in steps:
            by_rank = {
                rank: _rows(files[rank], streams[rank], own[number])
                for rank, own in spans.items()
                if number in own
            }
            if (step := _pooled(number, by_rank, takes)).keys:
                yield step
            progress(1, len(steps))


def _spans(path: Path, stream: BinaryIO) -> dict[int, list[list[int]]]:
    """Where each step's lines start and stop. A last line that is unfinished is left out."""
    spans: dict[int, list[list[int]]] = {}
    if not (header := stream.readline()).endswith(b"\n"):
        return spans
    check_header(path, header)
    at, prefix, span = len(header), b"\n", [0, 0]
    with open(stream.fileno(), "rb", 1 << 20, closefd=False) as lines:
        lines.seek(at)
        for line in lines:
            if line[-1] != 10:
                break
            if not line.startswith(prefix) and not line.isspace():
                step = _decoded_rows(path, line, at)[0].step
                prefix, span = b'{"step":%d,' % step, [at, at]
                spans.setdefault(step, []).append(span)
            span[1] = at = at + len(line)
    return spans


def _rows(path: Path, stream: BinaryIO, spans: Sequence[list[int]]) -> dict[SeriesKey, Any]:
    """A later row replaces an earlier one, as when a run was resumed."""
    rows: list[Any] = []
    for start, stop in spans:
        rows += _decoded_rows(path, os.pread(stream.fileno(), stop - start, start), start)
    return dict(zip(map(_key_of, rows), rows, strict=True))


def _decoded_rows(path: Path, text: bytes, offset: int) -> list[Any]:
    try:
        return _DECODER.decode_lines(text)
    except ValueError as error:
        problem = f"a row from byte {offset:,} on is damaged ({error})"
        raise FileError(path, f"{problem}. Mend or remove its line.") from None


def _decoded(text: msgspec.Raw) -> Any:
    return msgspec.json.decode(text)


def _pooled(
    number: int, by_rank: Mapping[int, dict[SeriesKey, Any]], takes: Callable[[SeriesKey], bool]
) -> LoggedStep:
    # A run that was resumed on fewer ranks has left the other ranks' old rows in place.
    size = next(reversed(by_rank[min(by_rank)].values())).ranks or max(by_rank) + 1
    current = [rows for rank, rows in by_rank.items() if rank < size or len(by_rank) == 1]
    places: dict[SeriesKey, int] = {}
    parts, groups, seen = [], [], set()
    for key, row in (pair for rows in current for pair in rows.items() if takes(pair[0])):
        if row.shared and len(current) > 1:
            if (copy := (key, _contents_of(row))) in seen:
                continue
            seen.add(copy)
        parts.append(row)
        groups.append(places.setdefault(key, len(places)))
    column = cache(lambda key: np.array(list(map(attrgetter(key), parts)), np.float64))
    return LoggedStep(
        number, list(places), PooledRows(column, groups), parts, len(current) < size, list(by_rank)
    )
