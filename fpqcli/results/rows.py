"""Builds, groups, totals and sorts the rows of a report. A row is a dict with the keys of JSON."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from fpqcli.checkpoints.opening import natural_order
from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.results.metrics import DUMP_KEYS, METRICS, SIZES

Row = dict[str, Any]
#: A name, a format and an orientation.
RowKey = tuple[str, str, str]
_SUMMED = ("numel", "data_bytes", "scale_bytes", "padding_bytes")
_TOTALLED = ("dtype", "format", "orientation", "origin", *_SUMMED)
#: The variant of `fpq eval` that a server computes.
SERVED = "served"
#: It follows the name of a GGUF file whose inputs are quantized as they are on that GPU.
ON_BLACKWELL = "+blackwell"


def orientation_name(columnwise: bool) -> str:
    """The word for an orientation in rows and messages."""
    return "columnwise" if columnwise else "rowwise"


def key_of(row: Row) -> RowKey:
    """What tells a row from the others of its report, and finds it in a baseline."""
    return row["name"], row["format"], row["orientation"]


def tensor_name(row: Row) -> str:
    """A row's name. In the log of a training run that is a layer's, so its role is added."""
    name = row.get("name", row.get("variant", row.get("recipe")))
    return ".".join(filter(None, (name, row.get("role"))))


def identity(tensor: TensorInfo, dtype: str, fmt: str, columnwise: bool, origin: str) -> Row:
    """The keys that say which tensor, format and orientation a row is about."""
    return {
        "name": tensor.name,
        "shape": None if tensor.shape is None else list(tensor.shape),
        "numel": None if tensor.shape is None else tensor.numel,
        "dtype": dtype,
        "format": fmt,
        "orientation": orientation_name(columnwise),
        "origin": origin,
    }


def pooled_identity(rows: Sequence[Row]) -> Row:
    """The identity of a total: what its rows have in common, and "mixed" elsewhere."""

    def shared(key: str) -> Any:
        return rows[0][key] if len(set(map(itemgetter(key), rows))) == 1 else "mixed"

    return {
        "name": "total",
        "shape": None,
        "numel": sum(row["numel"] or 0 for row in rows),
        **{key: shared(key) for key in ("dtype", "format", "orientation", "origin")},
        "tensor_count": len(rows),
    }


def size_keys(size: Size, numel: int | None) -> Row:
    """The size metrics of `numel` elements that take `size`."""
    bits = 8 * size.total_bytes / numel if numel else None
    return {m.name: getattr(size, m.name, bits) for m in SIZES}


#: What the rows of one total share.
format_and_orientation: Callable[[Row], tuple[str, str]] = itemgetter("format", "orientation")


def size_totals(rows: Iterable[Row]) -> list[Row]:
    """A total of the sizes for each format and orientation."""
    # Equal rows are counted, which is many times quicker than adding them.
    counts = Counter(map(itemgetter(*_TOTALLED), rows))
    kinds = [dict(zip(_TOTALLED, values, strict=True), n=n) for values, n in counts.items()]
    totals = []
    for group in grouped(kinds, format_and_orientation).values():
        numel, *parts = (sum((kind[key] or 0) * kind["n"] for kind in group) for key in _SUMMED)
        count = sum(kind["n"] for kind in group)
        total = pooled_identity(group) | {"numel": numel, "tensor_count": count}
        totals.append(total | size_keys(Size(*parts), numel))
    return totals


def dump_keys(tensors: Iterable[TensorInfo]) -> tuple[str, ...]:
    """Returns `step` and `rank` if any of the tensors comes from a dump, or else no key."""
    return DUMP_KEYS if any(t.step is not None or t.rank is not None for t in tensors) else ()


def grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    """Groups items by a key. Groups and their items stay in order of first appearance."""
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def sorted_rows(rows: Iterable[Row], key: str | None) -> list[Row]:
    """Text and steps rise. Other numbers go worst first, or else largest first. Nulls come last."""
    rows = list(rows)
    if key is None:
        return rows
    known = [row for row in rows if row.get(key) is not None]
    if known and isinstance(known[0][key], str):
        known.sort(key=lambda row: natural_order(row[key]))
    else:
        rising = key in DUMP_KEYS or (key in METRICS and METRICS[key].better == "higher")
        known.sort(key=lambda row: row[key], reverse=not rising)
    return known + [row for row in rows if row.get(key) is None]
