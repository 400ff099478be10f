"""`fpq diff` pairs the tensors of A and B, compares each pair, and says whether all agree."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fpq_kernels.internal import Backend, Format, Sums, derived
from fpqcli.checkpoints.input_scales import input_scales
from fpqcli.checkpoints.pairing import Original
from fpqcli.checkpoints.scale_names import input_owner
from fpqcli.checkpoints.stored import Stored
from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.cases import Case
from fpqcli.measuring.watch_log.files import rank_files
from fpqcli.results.report import CommandReport, Skipped
from fpqcli.results.rows import Row, orientation_name
from fpqcli.runtime.devices import Compute, host_backend
from fpqcli.runtime.parallel import map_tensors
from fpqcli.runtime.progress import Advance, Stages, silently
from fpqcli.settings.parsing import parse_formats, scaled_format
from fpqcli.workflows.diff import blocks
from fpqcli.workflows.diff.pairs import Pair, find_pairs, pairing_of, side_of
from fpqcli.workflows.diff.recipes import closest_recipe
from fpqcli.workflows.diff.runs import compare_runs
from fpqcli.workflows.diff.values import FP32_ROUNDING, same_bytes, value_difference
from fpqcli.workflows.diff.verdict import STATUSES, beyond_bytes, judged, settings_of_both
from fpqcli.workflows.request import VERDICT_SUFFIXES, Request

_COLUMNS = ("name", "status", "shape", "format", "other_format", "orientation", "sqnr_db", "recipe")


@dataclass(frozen=True, kw_only=True)
class DiffRequest(Request):
    """The options of `fpq diff`."""

    options = "a b formats tensors exclude seed stored_scale_layout output config threads"
    suffixes = VERDICT_SUFFIXES

    a: str
    b: str
    seed: int = 0


def run_diff(request: DiffRequest, stage: Stages = silently) -> CommandReport:
    """Compares the two. Rules in the configuration do not apply, since they hide no difference."""
    if rank_files(request.a) or rank_files(request.b):
        return compare_runs(request, request.a, request.b, stage)
    asked = [scaled_format(name) for name in parse_formats(request.formats, "--format") or ()]
    a, b = (request.open(path, request.stored_scale_layout) for path in (request.a, request.b))
    selection, findings = replace(request.selection, rules=()), [*a.findings, *b.findings]
    both = replace(a, tensors=[*a.tensors, *b.tensors])
    chosen = set(selection.choose(both, findings))
    host = host_backend(request.compute, findings)
    pairing = pairing_of(a, b, host)
    every_pair = find_pairs(pairing, pairing.checkpoint is b)
    pairs = [pair for pair in every_pair if pair.tensor in chosen or pair.partner in chosen]
    unread = [t for p in pairs for t in (p.tensor, p.partner) if t and t.kind == "unsupported"]
    # Each layout has bookkeeping of its own, and a name of its own for an input scale.
    jobs = [
        pair
        for pair in pairs
        if "unsupported" not in (pair.tensor.kind, pair.partner and pair.partner.kind)
        and (pair.tensor.kind != "auxiliary" or pair.partner or _must_be_in_both(pair))
    ]

    def work(share: Sequence[Pair], compute: Compute, advance: Advance) -> Iterator[Row]:
        backend = host_backend(compute, [])
        for pair in share:
            yield _row(pair, asked, request.seed, backend)
            advance(pair.elements)

    subject = Subject(a, selection, b)
    with stage("compared", "elements") as progress:
        compute, confirm = request.compute, subject.confirm_unchanged
        rows = map_tensors(work, jobs, compute, progress, confirm, subject.is_local)
    rows += _input_scale_rows(a, b, pairs, {row["name"] for row in rows})
    review = beyond_bytes(pairing, selection, host) if asked else settings_of_both(a, b, selection)
    findings += judged(rows, asked, review.findings, f"{a.label} and {b.label}")
    if unread and all(finding.severity != "error" for finding in findings):
        problem = f"cannot tell whether {unread[0].name} is the same: {unread[0].reason}"
        raise FpqError(f"{a.label} and {b.label}: {problem}. Leave it out with --exclude.")
    for tensor in unread:
        message = f"it was not compared, since fpq cannot read it: {tensor.reason}."
        findings.append(Finding("unsupported", "warning", tensor.name, message))
    counts = Counter(row["status"] for row in rows)
    report = CommandReport(
        command="diff",
        source=f"{a.label} and {b.label}",
        backend=host.name,
        rows=rows,
        totals=[{"status": status, "tensor_count": counts[status]} for status in STATUSES],
        columns=[*_COLUMNS, *blocks.KEYS[:-1]],
        skipped=[Skipped(tensor, f"unsupported: {tensor.reason}") for tensor in unread],
        findings=list(dict.fromkeys(findings)),
        extra={"a": a.label, "b": b.label, "recipes": [f.name for f in asked]},
        inputs=[a, b],
    )
    report.conclude(not_checked=review.not_checked)
    return report


def _must_be_in_both(pair: Pair) -> bool:
    name = pair.tensor.name
    return "scale" in name[-24:] and input_owner(name) is None


def _blank(name: str, status: str) -> Row:
    keys = (*_COLUMNS, "borrowed_amax", *blocks.KEYS)
    return dict.fromkeys(keys) | {"name": name, "status": status}


def _row(pair: Pair, asked: Sequence[Format], seed: int, backend: Backend[Any]) -> Row:
    tensor, partner, ours = pair.tensor, pair.partner, side_of(pair.tensor)
    row = _blank((partner or tensor).name if pair.is_b else tensor.name, "changed")
    row |= {"shape": list(tensor.shape or ()), "format": _label(ours, tensor.dtype)}
    row["orientation"] = orientation_name(isinstance(ours, Stored) and ours.columnwise)
    if partner is None and not pair.others:
        return row | {"status": "only-b" if pair.is_b else "only-a"}
    theirs = side_of(partner) if partner else pair.others[0]
    row["other_format"] = _label(theirs, partner.dtype if partner else "")
    if pair.is_b:
        row["format"], row["other_format"] = row["other_format"], row["format"]
    if partner and same_bytes(tensor, partner):
        zeros = dict.fromkeys(blocks.KEYS[:2], 0.0) if tensor.copies else {}
        return row | zeros | {"status": "same"}
    if ours is None or not pair.others:
        return row

    other = pair.others[0]
    if len(pair.others) > 1:
        errors = [value_difference(pair, ours, o, backend, True).errors.error for o in pair.others]
        other = pair.others[errors.index(min(errors))]
    is_same, sums = value_difference(pair, ours, other, backend)
    # The signal is the original's if there is one, and otherwise A's.
    has_original = isinstance(ours, Stored) and isinstance(other, Original)
    sums = sums if has_original or pair.is_b else replace(sums, xx=sums.qq)
    row |= {"status": "same" if is_same else "changed", "sqnr_db": derived(Sums(sums))["sqnr_db"]}
    if not isinstance(ours, Stored):
        return row
    case, name = (
        Case(tensor, ours.format, ours.columnwise, "stored", other, ours, seed=seed),
        "ab"[pair.is_b],
    )
    if isinstance(other, Stored) and _blocks_of(other) == _blocks_of(ours):
        found = blocks.block_difference(case, replace(case, stored=other).recipe, backend)
        row |= found.keys((name, "ba"[pair.is_b]))
    elif has_original and not pair.is_quantized_twice:
        match = closest_recipe(case, asked, backend)
        row["recipe"] = match.format.name if match else ""
        if match:
            row |= match.difference.keys((name, "recipe")) | {"borrowed_amax": match.borrows_amax}
    return row


def _label(side: Original | Stored | None, dtype: str) -> str:
    return side.format.name if isinstance(side, Stored) else side.dtype if side else dtype


def _blocks_of(copy: Stored) -> object:
    fmt = copy.format
    return fmt.element, fmt.block_rows, fmt.block_cols, fmt.scale_dtype, copy.columnwise


def _input_scale_rows(
    a: Checkpoint, b: Checkpoint, pairs: Sequence[Pair], done: set[str]
) -> Iterator[Row]:
    """Compares the input scales that the two layouts name differently, by the ranges they give."""
    scales = input_scales(a) | input_scales(b)
    for pair in pairs if scales else ():
        if not (pair.partner and pair.partner.copies and pair.tensor.copies):
            continue
        in_a, in_b = (scales.get(t) for t in (pair.tensor, pair.partner)[:: -1 if pair.is_b else 1])
        if in_a and in_b and in_a.name not in done:
            ranges = zip(in_a.ranges, in_b.ranges, strict=False)
            is_same = all(math.isclose(x, y, rel_tol=FP32_ROUNDING) for x, y in ranges)
            yield _blank(in_a.name, "same" if is_same else "changed")
        elif (only := in_a or in_b) and only.name not in done:
            yield _blank(only.name, "only-a" if in_a else "only-b")
