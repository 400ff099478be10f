"""`fpq inspect` lists what a checkpoint holds, from its headers alone."""

from collections.abc import Mapping
from dataclasses import replace

from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.measuring.stored_rows import storage_of, stored_rows
from fpqcli.quantizing.written_size import written_sizes
from fpqcli.results.metrics import IDENTITY, SIZES
from fpqcli.results.report import CommandReport, Skipped
from fpqcli.results.rows import Row, dump_keys, grouped, size_totals, sorted_rows
from fpqcli.runtime.process import long_lived
from fpqcli.runtime.progress import Stages, silently
from fpqcli.settings.rules import DEFAULT_FORMATS, Rule, Selection
from fpqcli.workflows.request import Request
from fpqcli.workflows.size.workflow import size_report, whole_model

_NO_RULE = Rule()


def run_inspect(request: Request, stage: Stages = silently) -> CommandReport:
    """Opens the checkpoint and lists its tensors."""
    checkpoint = request.open(request.path)
    with long_lived():
        return inspect_report(checkpoint, request.selection, request.sort_key)


def inspect_report(checkpoint: Checkpoint, selection: Selection, sort: str | None) -> CommandReport:
    """A row for each stored copy of each tensor, and the model's size in other formats."""
    findings = list(checkpoint.findings)
    tensors = selection.choose(checkpoint, findings)
    extra_keys = dump_keys(tensors)
    rows = stored_rows(tensors, extra_keys)
    unread = [t for t in tensors if t.kind in ("unsupported", "auxiliary")]
    what_if = replace(selection, rules=[*selection.rules, Rule(formats=DEFAULT_FORMATS)])

    def kind(tensor: TensorInfo) -> object:
        settings = what_if.settings(tensor.name)
        return storage_of(tensor), id(settings), what_if.why_not(tensor, settings)

    counts = {group[0]: len(group) for group in grouped(tensors, kind).values()}
    sized = size_report(replace(checkpoint, tensors=list(counts)), what_if)
    overall = whole_model(counts, sized.rows)
    return CommandReport(
        command="inspect",
        source=checkpoint.label,
        rows=sorted_rows(rows, sort),
        totals=size_totals(rows),
        columns=[*IDENTITY, *extra_keys, *(metric.name for metric in SIZES), "producer"],
        skipped=[Skipped(t, selection.why_not(t, _NO_RULE) or "") for t in unread],
        findings=findings,
        inputs=[checkpoint],
        extra={
            "summary": _summary(checkpoint, counts),
            "overall": overall,
            "written": written_sizes(checkpoint, selection, overall),
        },
    )


def _summary(checkpoint: Checkpoint, tensors: Mapping[TensorInfo, int]) -> Row:
    """Each tensor comes with the number that it stands for."""

    def bytes_of(*kinds: str) -> int:
        return sum(tensor.nbytes * n for tensor, n in tensors.items() if tensor.kind in kinds)

    logical = {tensor: n for tensor, n in tensors.items() if tensor.kind != "auxiliary"}
    stored = sum((copy.size * n for tensor, n in tensors.items() for copy in tensor.copies), Size())
    return {
        "container": checkpoint.container,
        "producer": ", ".join(sorted({t.producer for t in tensors if t.producer})) or None,
        "file_count": checkpoint.file_count,
        "file_bytes": checkpoint.file_bytes,
        "tensor_count": sum(logical.values()),
        "parameters": sum(tensor.numel * n for tensor, n in logical.items()),
        "code_bytes": stored.data_bytes,
        "scale_bytes": stored.scale_bytes,
        "padding_bytes": stored.padding_bytes,
        "unquantized_bytes": bytes_of("plain", "quantized"),
        "unsupported_bytes": bytes_of("unsupported"),
        "auxiliary_bytes": bytes_of("auxiliary"),
    }
