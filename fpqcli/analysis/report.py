"""What a command found. docs/results.md describes the JSON that it becomes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fpqcli.analysis.metrics import DUMP_KEYS, METRICS, SIZES
from fpqcli.checkpoints.opening import natural_order
from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import Tensor
from fpqcli.findings import Finding

if TYPE_CHECKING:
    from fpqcli.analysis.blocks import BlockBatch

SCHEMA_VERSION = 1

Row = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Skipped:
    tensor: Tensor
    #: Any detail follows a colon.
    reason: str

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def summary(self) -> str:
        return self.reason.partition(":")[0]


@dataclass(kw_only=True)
class Report:
    command: str
    source: str
    rows: list[Row]
    totals: list[Row]
    #: The keys of `rows` that a CSV file gets.
    columns: Sequence[str]
    skipped: list[Skipped]
    findings: list[Finding]
    backend: str | None = None
    #: Further keys of the JSON document.
    extra: dict[str, Any] = field(default_factory=dict)
    #: Reads the chosen blocks afresh each time, so that they need not fit in memory.
    blocks: "Callable[[], Iterable[BlockBatch]] | None" = None
    block_count: int = 0


def orientation_name(columnwise: bool) -> str:
    return "columnwise" if columnwise else "rowwise"


def identity(tensor: Tensor, dtype: str, fmt: str, columnwise: bool, origin: str) -> Row:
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
    """What the rows have in common."""

    def shared(key: str) -> Any:
        return rows[0][key] if all(row[key] == rows[0][key] for row in rows) else "mixed"

    return {
        "name": "total",
        "shape": None,
        "numel": sum(row["numel"] or 0 for row in rows),
        **{key: shared(key) for key in ("dtype", "format", "orientation", "origin")},
        "tensor_count": len(rows),
    }


def size_keys(size: Size, numel: int | None) -> Row:
    bits = 8 * size.total_bytes / numel if numel else None
    return {m.name: getattr(size, m.name, bits) for m in SIZES}


def size_of_row(row: Row) -> Size:
    return Size(row["data_bytes"], row["scale_bytes"], row["padding_bytes"])


def format_and_orientation(row: Row) -> tuple[str, str]:
    """What the rows of one total share."""
    return row["format"], row["orientation"]


def size_totals(rows: Iterable[Row]) -> list[Row]:
    totals = []
    for group in grouped(rows, format_and_orientation).values():
        total = pooled_identity(group)
        totals.append(total | size_keys(sum(map(size_of_row, group), Size()), total["numel"]))
    return totals


def dump_keys(tensors: Iterable[Tensor]) -> tuple[str, ...]:
    return DUMP_KEYS if any(t.step is not None or t.rank is not None for t in tensors) else ()


def grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    """In order of first appearance."""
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
