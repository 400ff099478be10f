"""`fpq size` gives sizes from shapes alone: whole, in tensor-parallel shards, and on the wire."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, View, view_of
from fpqcli.engines.sharding import is_row_parallel
from fpqcli.errors import FpqError
from fpqcli.measuring.format_sizes import Storage, gemm_multiples, matrix_size
from fpqcli.quantizing.written_size import written_sizes
from fpqcli.results.metrics import IDENTITY, SIZES
from fpqcli.results.report import CommandReport, Skipped
from fpqcli.results.rows import (
    Row,
    format_and_orientation,
    grouped,
    identity,
    size_keys,
    size_totals,
    sorted_rows,
)
from fpqcli.runtime.progress import Stages, silently
from fpqcli.settings.parsing import one_of, scaled_format
from fpqcli.settings.rules import DEFAULT_FORMATS, Rule, Selection
from fpqcli.workflows.request import CHOOSING, Request, Texts
from fpqcli.workflows.size.parallelism import (
    AXES,
    COLLECTIVES,
    Parallel,
    clean_degrees,
    cuts_blocks,
    parse_seconds,
    shard_findings,
    shard_shapes,
    wire_keys,
)


@dataclass(frozen=True, kw_only=True)
class SizeRequest(Request):
    """The options of `fpq size`."""

    options = f"path shapes {CHOOSING} tp tp_axis collective world_size time sort output config"

    shapes: Texts = ()
    tp: int = 1
    tp_axis: str | None = None
    collective: str | None = None
    world_size: int | None = None
    time: str | None = None

    @cached_property
    def parallel(self) -> Parallel:
        """How the tensors are sharded and sent."""
        axis, collective, ranks, time = self.tp_axis, self.collective, self.world_size, self.time
        if (collective is None) != (ranks is None) or (time is not None and collective is None):
            raise FpqError("--collective and --world-size go together, and --time needs both.")
        if self.tp < 1 or (ranks is not None and ranks < 1):
            raise FpqError("--tp and --world-size must be 1 or more.")
        return Parallel(
            self.tp,
            None if axis is None else AXES.index(one_of(axis, AXES, "--tp-axis")),
            None if collective is None else one_of(collective, COLLECTIVES, "--collective"),
            ranks or 1,
            None if time is None else parse_seconds(time),
        )


def run_size(request: SizeRequest, stage: Stages = silently) -> CommandReport:
    """Sizes the checkpoint's tensors, or the bare shapes."""
    if request.shapes and request.path is not None:
        raise FpqError("pass a PATH or --shape, not both.")
    checkpoint = _as_checkpoint(request.shapes) if request.shapes else request.open(request.path)
    report = size_report(checkpoint, request.selection, request.parallel, request.sort_key)
    report.extra["written"] = written_sizes(checkpoint, request.selection, report.extra["overall"])
    return report


def _as_checkpoint(texts: Sequence[str]) -> Checkpoint:
    """Bare shapes, as bf16 tensors."""
    tensors = {}
    for text in texts:
        sizes = re.split(r"\s*[x×,*]\s*", text.strip().strip("[]()").lower())  # noqa: RUF001
        if not all(re.fullmatch(r"[0-9]{1,15}", size) and int(size) for size in sizes):
            raise FpqError(f"--shape {text!r}: write positive sizes, as in 4096x14336.")
        shape = tuple(map(int, sizes))
        name = "x".join(map(str, shape))
        tensor = tensors[name] = TensorInfo(name, shape, "bfloat16", "plain", view_of(name, shape))
        tensor.nbytes = 2 * tensor.numel
    return Checkpoint(", ".join(tensors), "shape", list(tensors.values()), 0, 0, [], {}, [])


def size_report(
    checkpoint: Checkpoint,
    selection: Selection,
    parallel: Parallel | None = None,
    sort: str | None = None,
) -> CommandReport:
    """A row for each tensor in each format, and the size of the whole model in each."""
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
            row |= wire_keys(row["total_bytes"], parallel, timed)
    return CommandReport(
        command="size",
        source=checkpoint.label,
        rows=sorted_rows(rows, sort),
        totals=totals,
        columns=list(rows[0]) if rows else [*IDENTITY, *(metric.name for metric in SIZES)],
        skipped=skipped,
        findings=findings + shard_findings(rows),
        extra={"overall": overall},
        inputs=[] if bare else [checkpoint],
    )


def whole_model(tensors: Mapping[TensorInfo, int], rows: Sequence[Row]) -> list[Row]:
    """For each format, every copy and every tensor that stays as it is. Rules make one "mixed".

    Each tensor comes with the number that it stands for.
    """
    by_format = grouped(rows, lambda row: row["format"])
    formats_of = grouped(rows, lambda row: row["name"]).values()
    if len(by_format) > 1 and all(
        len({row["format"] for row in members}) == 1 for members in formats_of
    ):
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


def _copies(tensor: TensorInfo, settings: Rule) -> Iterator[tuple[Storage, bool, Size | None]]:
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
            yield name if name in BITS else scaled_format(name), columnwise, None


def _row(
    tensor: TensorInfo,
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
    shards = shard_shapes(matrix, axis, degree)
    size = sum((matrix_size(fmt, shard, columnwise) * n for shard, n in shards.items()), Size())
    row = size_keys(stored or size * parts, parts * matrix[0] * matrix[1])

    multiples = None if isinstance(fmt, str) else gemm_multiples(fmt, columnwise)
    fits = multiples and all(n % m == 0 for s in shards for n, m in zip(s, multiples, strict=True))
    row |= {"gemm_ready": fits, "gemm_multiples": multiples and list(multiples)}
    if degree > 1:
        largest = next(iter(shards))
        row |= {
            "tp": degree,
            "tp_axis": AXES[axis],
            "shard_shape": list(largest),
            "shard_bytes": matrix_size(fmt, largest, columnwise).total_bytes * parts,
            "tp_splits_block": cuts_blocks(fmt, columnwise, axis, matrix[axis], largest[axis]),
            "tp_degrees": clean_degrees(fmt, columnwise, axis, matrix[axis]),
        }
    return row
