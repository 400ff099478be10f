"""`fpq size`: sizes from shapes alone, whole or in tensor-parallel shards, and on the wire."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from fpq_kernels.formats import parse_format
from fpq_kernels.geometry import Pair, ceil_div
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import Checkpoint, Tensor, View, view_of
from fpqcli.engines.roles import is_row_parallel
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.format_sizes import Storage, gemm_multiples, matrix_size, splits_block
from fpqcli.results.metrics import IDENTITY, SIZES
from fpqcli.results.report import (
    Report,
    Row,
    Skipped,
    format_and_orientation,
    grouped,
    identity,
    size_keys,
    size_totals,
    sorted_rows,
)
from fpqcli.settings.rules import DEFAULT_FORMATS, Rule, Selection

#: How many times a ring sends (N - 1) / N of the buffer from each rank.
COLLECTIVES = {"all-gather": 1, "reduce-scatter": 1, "all-reduce": 2}
MAX_LISTED_DEGREE = 64


@dataclass(frozen=True)
class Parallel:
    degree: int = 1
    #: 0 or 1. None: by the layer's name, and the columns of a bare shape.
    axis: int | None = None
    collective: str | None = None
    world_size: int = 1
    seconds: float | None = None


def shapes_as_checkpoint(texts: Sequence[str]) -> Checkpoint:
    """Bare shapes, as bf16 tensors."""
    tensors = {}
    for text in texts:
        sizes = re.split(r"\s*[x×,*]\s*", text.strip().strip("[]()").lower())  # noqa: RUF001
        if not all(re.fullmatch(r"[0-9]{1,15}", size) and int(size) for size in sizes):
            raise FpqError(f"--shape {text!r}: write positive sizes, as in 4096x14336.")
        shape = tuple(map(int, sizes))
        name = "x".join(map(str, shape))
        tensor = tensors[name] = Tensor(name, shape, "bfloat16", "plain", view_of(name, shape))
        tensor.nbytes = 2 * tensor.numel
    return Checkpoint(", ".join(tensors), "shape", list(tensors.values()), 0, 0, [], {}, [])


def size_report(
    checkpoint: Checkpoint,
    selection: Selection,
    parallel: Parallel | None = None,
    sort: str | None = None,
) -> Report:
    findings = list(checkpoint.findings)
    bare = checkpoint.container == "shape"
    tensors = selection.choose(checkpoint, [] if bare else findings)
    rows: list[Row] = []
    skipped: list[Skipped] = []
    for tensor in tensors:
        settings = selection.settings(tensor.name)
        reason = selection.why_not(tensor, settings, any_axes=bare)
        if not (reason or settings.formats or tensor.copies) and tensor.in_quantized_file:
            reason = "left in high precision: pass --format to size it"
        if reason:
            skipped.append(Skipped(tensor, reason))
        else:
            rows += [_row(tensor, *copy, parallel, bare) for copy in _copies(tensor, settings)]

    totals = size_totals(rows)
    for total, group in zip(totals, grouped(rows, format_and_orientation).values(), strict=True):
        total["gemm_ready"] = (
            None if total["format"] in BITS else all(r["gemm_ready"] for r in group)
        )
        if parallel and parallel.degree > 1:
            degrees = set.intersection(*(set(row["tp_degrees"]) for row in group))
            total |= {"tp": parallel.degree, "tp_degrees": sorted(degrees)}
            total["tp_splits_block"] = any(row["tp_splits_block"] for row in group)
    overall = whole_model(dict.fromkeys(tensors, 1), rows)
    # A time is that of the whole transfer, so it gives no bandwidth for a part of it.
    whole = len({row["name"] for row in rows}) == 1 and len(rows) == len(overall)
    for group, timed in ((rows, whole), (totals, len(totals) == len(overall)), (overall, True)):
        for row in group:
            row |= _on_the_wire(row["total_bytes"], parallel, timed)
    return Report(
        command="size",
        source=checkpoint.label,
        rows=sorted_rows(rows, sort),
        totals=totals,
        columns=list(rows[0]) if rows else [*IDENTITY, *(metric.name for metric in SIZES)],
        skipped=skipped,
        findings=findings + _findings(rows),
        extra={"overall": overall},
    )


def whole_model(tensors: Mapping[Tensor, int], rows: Sequence[Row]) -> list[Row]:
    """For each format, every copy and every tensor that stays as it is. Rules make one "mixed".

    Each tensor comes with the number that it stands for.
    """
    by_format = grouped(rows, lambda row: row["format"])
    formats_of = grouped(rows, lambda row: row["name"]).values()
    if len(by_format) > 1 and all(len({row["format"] for row in own}) == 1 for own in formats_of):
        by_format = {"mixed": list(rows)}
    copies = {tensor.name: count for tensor, count in tensors.items()}
    current = {t.name: t.file_size.total_bytes * count for t, count in tensors.items()}
    now = sum(current.values())
    overall = []
    for name, group in by_format.items():
        total = sum(row["total_bytes"] * copies[row["name"]] for row in group)
        other = now - sum(current[tensor] for tensor in {row["name"] for row in group})
        overall.append(
            {
                "format": name,
                "total_bytes": total,
                "other_bytes": other,
                "model_bytes": total + other,
                "current_bytes": now,
            }
        )
    return overall


def _copies(tensor: Tensor, settings: Rule) -> Iterator[tuple[Storage, bool, Size | None]]:
    """How each copy is held, whether it is columnwise, and its size if it is in the file."""
    stored = {copy.columnwise: copy for copy in tensor.copies}
    if stored and not settings.formats:
        for columnwise in settings.orientations or stored:
            copy = stored.get(columnwise)
            yield (copy or tensor.copies[0]).format, columnwise, copy.size if copy else None
        return
    orientations = settings.orientations or (next(iter(stored), False),)
    for name in settings.formats or DEFAULT_FORMATS:
        # A plain dtype needs no second copy: a GEMM reads it either way.
        for columnwise in orientations[: 1 if name in BITS else 2]:
            yield name if name in BITS else parse_format(name), columnwise, None


def _row(
    tensor: Tensor,
    fmt: Storage,
    columnwise: bool,
    stored: Size | None,
    parallel: Parallel | None,
    bare: bool,
) -> Row:
    degree = parallel.degree if parallel else 1
    axis = int(bare or (degree > 1 and is_row_parallel(tensor.name))) ^ tensor.input_first
    if parallel and parallel.axis is not None:
        axis = parallel.axis
    stored = stored if degree == 1 else None
    row = identity(tensor, tensor.dtype, str(fmt), columnwise, "stored" if stored else "simulated")
    return row | _figures(tensor.view, fmt, columnwise, stored, axis, degree)


@lru_cache(maxsize=4096)
def _figures(
    view: View, fmt: Storage, columnwise: bool, stored: Size | None, axis: int, degree: int
) -> Row:
    """Cached, since a model has few shapes however many tensors it has."""
    parts, matrix = view
    shards = _shards(matrix, axis, degree)
    size = sum((matrix_size(fmt, shard, columnwise) * n for shard, n in shards.items()), Size())
    row = size_keys(stored or size * parts, parts * matrix[0] * matrix[1])

    multiples = None if isinstance(fmt, str) else gemm_multiples(fmt, columnwise)
    fits = multiples and all(n % m == 0 for s in shards for n, m in zip(s, multiples, strict=True))
    row |= {"gemm_ready": fits, "gemm_multiples": multiples and list(multiples)}
    if degree > 1:
        largest = next(iter(shards))
        row |= {
            "tp": degree,
            "tp_axis": ("rows", "cols")[axis],
            "shard_shape": list(largest),
            "shard_bytes": matrix_size(fmt, largest, columnwise).total_bytes * parts,
            "tp_splits_block": _splits(fmt, columnwise, axis, matrix[axis], largest[axis]),
            "tp_degrees": _clean_degrees(fmt, columnwise, axis, matrix[axis]),
        }
    return row


def _shards(matrix: Pair, axis: int, degree: int) -> Counter[Pair]:
    """Largest first, as torch.chunk cuts."""
    length = ceil_div(matrix[axis], degree)
    full, rest = divmod(matrix[axis], length)
    lengths = {length: full, rest: 1} if rest else {length: full}
    return Counter({(matrix[0], n) if axis else (n, matrix[1]): c for n, c in lengths.items()})


def _splits(fmt: Storage, columnwise: bool, axis: int, length: int, shard: int) -> bool:
    return (
        not isinstance(fmt, str) and shard < length and splits_block(fmt, columnwise, axis, shard)
    )


def _clean_degrees(fmt: Storage, columnwise: bool, axis: int, length: int) -> list[int]:
    even = (n for n in range(1, MAX_LISTED_DEGREE + 1) if length % n == 0)
    return [n for n in even if not _splits(fmt, columnwise, axis, length, length // n)]


def _on_the_wire(total_bytes: int, parallel: Parallel | None, timed: bool) -> Row:
    if parallel is None or parallel.collective is None:
        return {}
    ranks = parallel.world_size
    sent = ceil_div(COLLECTIVES[parallel.collective] * total_bytes * (ranks - 1), ranks)
    row: Row = {"collective": parallel.collective, "world_size": ranks, "wire_bytes": sent}
    if parallel.seconds and timed:
        row["algorithm_gb_per_s"] = total_bytes / parallel.seconds / 1e9
        row["bus_gb_per_s"] = sent / parallel.seconds / 1e9
    return row


def _findings(rows: Sequence[Row]) -> list[Finding]:
    findings = []
    for row in rows:
        if "tp" not in row:
            continue
        axis = ("rows", "cols").index(row["tp_axis"])
        cut = f"--tp {row['tp']} gives shards of {row['shard_shape'][axis]} {row['tp_axis']}"
        if row["tp_splits_block"]:
            message = f"{cut}, which splits {row['orientation']} {row['format']} blocks."
            findings.append(Finding("tp-splits-block", "warning", row["name"], message))
        elif row["tp"] <= MAX_LISTED_DEGREE and row["tp"] not in row["tp_degrees"]:
            message = f"{cut}, and a shorter one for what is left."
            findings.append(Finding("tp-uneven", "warning", row["name"], message))
    return list(dict.fromkeys(findings))
