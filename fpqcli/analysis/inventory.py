"""`fpq inspect`: what a checkpoint holds, from its headers alone."""

from collections.abc import Sequence
from dataclasses import replace

from fpqcli.analysis.metrics import IDENTITY, SIZES
from fpqcli.analysis.report import (
    Report,
    Row,
    Skipped,
    dump_keys,
    identity,
    size_keys,
    size_totals,
    sorted_rows,
)
from fpqcli.analysis.rules import DEFAULT_FORMATS, Rule, Selection
from fpqcli.analysis.sizing import size_report
from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import Checkpoint, Tensor


def inspect_report(checkpoint: Checkpoint, selection: Selection, sort: str | None) -> Report:
    findings = list(checkpoint.findings)
    tensors = selection.choose(checkpoint, findings)
    extra_keys = dump_keys(tensors)
    rows = [row for tensor in tensors for row in stored_rows(tensor, extra_keys)]
    unread = [t for t in tensors if t.kind in ("unsupported", "auxiliary")]
    what_if = replace(selection, rules=[*selection.rules, Rule(formats=DEFAULT_FORMATS)])
    return Report(
        command="inspect",
        source=checkpoint.label,
        rows=sorted_rows(rows, sort),
        totals=size_totals(rows),
        columns=[*IDENTITY, *extra_keys, *(metric.name for metric in SIZES), "producer"],
        skipped=[Skipped(t, selection.why_not(t, Rule()) or "") for t in unread],
        findings=findings,
        extra={
            "summary": _summary(checkpoint, tensors),
            "overall": size_report(checkpoint, what_if).extra["overall"],
        },
    )


def stored_rows(tensor: Tensor, extra_keys: Sequence[str]) -> list[Row]:
    copies = [
        (tensor.dtype, copy.format.name, copy.columnwise, copy.size) for copy in tensor.copies
    ]
    if tensor.values is not None:
        copies.append((tensor.values.dtype, tensor.values.dtype, False, Size(tensor.nbytes)))
    elif tensor.kind == "unsupported":
        copies.append((tensor.dtype, "unsupported", False, Size(tensor.nbytes)))
    return [
        identity(tensor, dtype, name, columnwise, "stored")
        | size_keys(size, tensor.numel)
        | {"producer": tensor.producer}
        | {key: getattr(tensor, key) for key in extra_keys}
        for dtype, name, columnwise, size in copies
    ]


def _summary(checkpoint: Checkpoint, tensors: list[Tensor]) -> Row:
    def bytes_of(*kinds: str) -> int:
        return sum(tensor.nbytes for tensor in tensors if tensor.kind in kinds)

    logical = [tensor for tensor in tensors if tensor.kind != "auxiliary"]
    stored = sum((copy.size for tensor in tensors for copy in tensor.copies), Size())
    return {
        "container": checkpoint.container,
        "producer": ", ".join(sorted({t.producer for t in tensors if t.producer})) or None,
        "file_count": checkpoint.file_count,
        "file_bytes": checkpoint.file_bytes,
        "tensor_count": len(logical),
        "parameters": sum(tensor.numel for tensor in logical),
        "code_bytes": stored.data_bytes,
        "scale_bytes": stored.scale_bytes,
        "padding_bytes": stored.padding_bytes,
        "unquantized_bytes": bytes_of("plain", "quantized"),
        "unsupported_bytes": bytes_of("unsupported"),
        "auxiliary_bytes": bytes_of("auxiliary"),
    }
