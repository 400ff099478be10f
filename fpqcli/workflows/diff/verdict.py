"""Decides which rows of a diff pass, and says what is wrong with the others."""

from collections.abc import Sequence
from typing import Any

from fpq_kernels.internal import Backend, Format
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.pairing import Reference
from fpqcli.checkpoints.scale_names import kv_scale_of
from fpqcli.checkpoints.tensors import Checkpoint, model_config
from fpqcli.errors import FpqError
from fpqcli.findings import Finding, Severity
from fpqcli.judging.changed_quantization import changed_quantization
from fpqcli.judging.review import Review
from fpqcli.judging.whole_model import ENGINES_NOT_CHECKED, review_model, settings_review
from fpqcli.results.rows import Row
from fpqcli.settings.rules import Selection

STATUSES = ("same", "changed", "only-a", "only-b")


def beyond_bytes(pairing: Reference, selection: Selection, backend: Backend[Any]) -> Review:
    """With `--format`: whether all that is not quantized is as the original has it."""
    export = pairing.checkpoint
    quantized = {tensor for tensor in export.tensors if tensor.copies}
    review = review_model(export, pairing, selection, backend, quantized, must_be_whole=True)
    review.not_checked += [ENGINES_NOT_CHECKED] * bool(model_config(export))
    return review


def settings_of_both(a: Checkpoint, b: Checkpoint, selection: Selection) -> Review:
    """Without `--format`: whether the two have the same settings, those of quantization too."""
    review = settings_review(b, a, selection)
    review.add(changed_quantization(b, a, selection))
    if count := len({t.name for t in (*a.tensors, *b.tensors) if not selection.takes(t.name)}):
        review.not_checked.append(f"{count:,} of their tensors, left out as asked")
    return review


def judged(
    rows: Sequence[Row], asked: Sequence[Format], others: Sequence[Finding], source: str
) -> list[Finding]:
    """Sets `passed` in each row, and returns the `others` and an error for each row that fails.

    The most changed come first.
    If recipes were `asked` for, a quantized tensor passes by matching one, and any other tensor by
    having no error among the `others`.
    """
    if not rows:
        raise FpqError(f"{source}: no tensor could be compared.")
    if asked and all(row["recipe"] is None for row in rows):
        problem = "--format needs a quantized tensor on one side and its original on the other"
        raise FpqError(f"{source}: {problem}, and there is no such pair.")
    findings, named = (
        list(others),
        {f.name: f.severity for f in sorted(others, key=lambda f: f.severity == "error")},
    )
    for row in sorted(rows, key=lambda row: (row["sqnr_db"] is not None, row["sqnr_db"] or 0)):
        row["passed"] = is_same = row["status"] == "same"
        if asked:
            is_quantized = any(row[k] not in (None, *BITS) for k in ("format", "other_format"))
            row["passed"] = bool(row["recipe"] and row["first_block"] is None) or not is_quantized
        if row["passed"] and row["name"] in named:
            row["passed"] = named[row["name"]] != "error"
        elif not row["passed"] or not (is_same or row["recipe"] or kv_scale_of(row["name"])):
            severity: Severity = "warning" if row["passed"] else "error"
            findings.append(Finding("differs", severity, row["name"], _message(row, asked)))
        if row["borrowed_amax"]:
            message = (
                "its tensor scale is not that of its own amax, as for a fused layer, so the recipe "
                "was given the file's."
            )
            findings.append(Finding("borrowed-amax", "warning", row["name"], message))
        row["recipe"] = row["recipe"] or None
    return findings


def _message(row: Row, asked: Sequence[Format]) -> str:
    if row["status"].startswith("only-"):
        return f"it is only in {row['status'][-1].upper()}."
    if asked and not row["recipe"] and not row["passed"]:
        formats = f"it is {row['format']} in A and {row['other_format']} in B"
        return f"{formats}, which is no original beside its {' or '.join(map(str, asked))} bytes."
    apart = "they differ"
    if (sqnr_db := row["sqnr_db"]) is not None and abs(sqnr_db) < 1000:
        apart += (
            f" by {100 * 10 ** (-sqnr_db / 20):.3g}% of their RMS (an SQNR of {sqnr_db:.1f} dB)"
        )
    if row["first_block"] is None:
        return (
            f"{apart}{f', as quantizing to {recipe} gives' if (recipe := row['recipe']) else ''}."
        )
    against = f" from {row['recipe']}" if row["recipe"] else ""
    return (
        f"{apart}. {row['codes_differ_pct']:.3g}% of codes and {row['scales_differ_pct']:.3g}% of "
        f"scales differ{against}, first in block {row['first_block']:,}."
    )
