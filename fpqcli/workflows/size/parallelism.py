"""Cuts a matrix into tensor-parallel shards, and counts the bytes that a collective sends."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fpq_kernels.internal import Pair, ceil_div
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.format_sizes import Storage, splits_block
from fpqcli.results.rows import Row

#: How many times a ring sends (N - 1) / N of the buffer from each rank.
COLLECTIVES = {"all-gather": 1, "reduce-scatter": 1, "all-reduce": 2}
MAX_LISTED_DEGREE = 64
AXES = ("rows", "cols")
_SECONDS = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}


@dataclass(frozen=True)
class Parallel:
    """How tensors are cut into tensor-parallel shards, and the collective that sends them."""

    degree: int = 1
    #: 0 or 1. None: by the layer's name, and the columns of a bare shape.
    axis: int | None = None
    collective: str | None = None
    world_size: int = 1
    seconds: float | None = None


def shard_shapes(matrix: Pair, axis: int, degree: int) -> Counter[Pair]:
    """Counts the shards of each shape, largest first, as `torch.chunk` cuts them."""
    length = ceil_div(matrix[axis], degree)
    full, rest = divmod(matrix[axis], length)
    lengths = {length: full, rest: 1} if rest else {length: full}
    return Counter({(matrix[0], n) if axis else (n, matrix[1]): c for n, c in lengths.items()})


def cuts_blocks(fmt: Storage, columnwise: bool, axis: int, length: int, shard: int) -> bool:
    """Whether shards of this length would end inside a block of the format."""
    return (
        not isinstance(fmt, str) and shard < length and splits_block(fmt, columnwise, axis, shard)
    )


def clean_degrees(fmt: Storage, columnwise: bool, axis: int, length: int) -> list[int]:
    """The tensor-parallel degrees that divide an axis evenly and split no block."""
    even = (n for n in range(1, MAX_LISTED_DEGREE + 1) if length % n == 0)
    return [n for n in even if not cuts_blocks(fmt, columnwise, axis, length, length // n)]


def wire_keys(total_bytes: int, parallel: Parallel | None, timed: bool) -> Row:
    """The bytes that each rank sends in the collective, and if `timed` its bandwidth."""
    if parallel is None or parallel.collective is None:
        return {}
    ranks = parallel.world_size
    sent = ceil_div(COLLECTIVES[parallel.collective] * total_bytes * (ranks - 1), ranks)
    row: Row = {"collective": parallel.collective, "world_size": ranks, "wire_bytes": sent}
    if parallel.seconds and timed:
        row["algorithm_gb_per_s"] = total_bytes / parallel.seconds / 1e9
        row["bus_gb_per_s"] = sent / parallel.seconds / 1e9
    return row


def shard_findings(rows: Sequence[Row]) -> list[Finding]:
    """Warns of each row whose shards split blocks or are of unequal sizes."""
    findings = []
    for row in rows:
        if "tp" not in row:
            continue
        axis = AXES.index(row["tp_axis"])
        cut = f"--tp {row['tp']} gives shards of {row['shard_shape'][axis]} {row['tp_axis']}"
        if row["tp_splits_block"]:
            message = f"{cut}, which splits {row['orientation']} {row['format']} blocks."
            findings.append(Finding("tp-splits-block", "warning", row["name"], message))
        elif row["tp"] <= MAX_LISTED_DEGREE and row["tp"] not in row["tp_degrees"]:
            message = f"{cut}, and a shorter one for what is left."
            findings.append(Finding("tp-uneven", "warning", row["name"], message))
    return list(dict.fromkeys(findings))


def parse_seconds(text: str) -> float:
    """Parses the value of `--time`, such as 1.5ms."""
    found = re.fullmatch(
        r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?) ?(\w*)", text.strip().lower()
    )
    seconds = float(found[1]) * _SECONDS.get(found[2], 0) if found else 0
    if not 0 < seconds < math.inf:
        raise FpqError(f"--time {text!r}: write a time above zero in s, ms, us or ns, as in 1.5ms.")
    return seconds
