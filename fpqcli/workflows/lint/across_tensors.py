"""Runs the rules that compare tensors with each other, and with the configuration."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fpq_kernels.internal import Backend
from fpqcli.checkpoints.dumps import Dump
from fpqcli.checkpoints.input_scales import input_scales
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.findings import Finding
from fpqcli.judging.input_range import against_dump
from fpqcli.judging.modules import Modules, modules_of
from fpqcli.measuring.case_finder import Subject
from fpqcli.workflows.lint.per_tensor import Examined
from fpqcli.workflows.lint.rules.config_mismatch import config_mismatches
from fpqcli.workflows.lint.rules.engine_refusal import engine_refusals
from fpqcli.workflows.lint.rules.fused_format_mismatch import fused_format_mismatches
from fpqcli.workflows.lint.rules.fused_scale_mismatch import fused_scale_mismatches
from fpqcli.workflows.lint.rules.index_mismatch import index_faults
from fpqcli.workflows.lint.rules.missing_layer import missing_layers
from fpqcli.workflows.lint.rules.missing_scale import scales_that_others_have
from fpqcli.workflows.lint.rules.must_stay_unquantized import wrongly_quantized
from fpqcli.workflows.lint.rules.orphan_scale import orphans
from fpqcli.workflows.lint.rules.scale_name import misnamed_scales
from fpqcli.workflows.lint.rules.scale_shape import broken_tensors
from fpqcli.workflows.lint.rules.stray_tensor import stray_tensors
from fpqcli.workflows.lint.rules.tp_split import split_blocks


@dataclass(frozen=True)
class Lint:
    """The settings of the rules."""

    #: The tensor-parallel degree.
    tp: int = 1
    ignore: Sequence[str] = ()
    engines: Sequence[str] = ()
    dump: Dump | None = None


def across_tensors(
    subject: Subject, lint: Lint, examined: Mapping[TensorInfo, Examined], backend: Backend[Any]
) -> Iterator[Finding]:
    """Looks at every tensor, but reports only on those that were chosen."""
    checkpoint, takes = subject.checkpoint, subject.selection.takes
    unscaled = {f.name for f in checkpoint.findings if f.code == "no-scale" and f.name}
    inputs = input_scales(checkpoint)
    chosen = {tensor: scale for tensor, scale in inputs.items() if takes(scale.name)}

    def scales_of(tensor: TensorInfo) -> tuple[float, ...]:
        if tensor in examined:
            return examined[tensor].scales
        second = tensor.copies[0].tensor_scale
        values = tuple(second.array.floats().ravel().tolist()) if second else ()
        return values if all(0 < value < math.inf for value in values) else ()

    def checks(modules: Modules) -> Iterator[Finding]:
        yield from index_faults(modules)
        yield from missing_layers(modules)
        yield from broken_tensors(modules, checkpoint.scale_layout is not None)
        yield from scales_that_others_have(modules, unscaled)
        yield from orphans(modules)
        yield from stray_tensors(modules)
        yield from config_mismatches(modules, lint.engines)
        yield from misnamed_scales(modules)
        yield from fused_format_mismatches(modules)
        yield from wrongly_quantized(modules, lint.engines)
        yield from engine_refusals(modules, lint.engines)
        yield from split_blocks(modules, lint.tp) if lint.tp > 1 else ()

    for modules in modules_of(checkpoint):
        yield from (found for found in checks(modules) if not found.name or takes(found.name))
        yield from fused_scale_mismatches(modules, scales_of, inputs, examined.__contains__)
    if lint.dump:
        taken = {tensor: scale for tensor, scale in inputs.items() if takes(tensor.name)}
        yield from against_dump(taken | chosen, lint.dump.recordings(checkpoint), backend)
        lint.dump.confirm_unchanged()
