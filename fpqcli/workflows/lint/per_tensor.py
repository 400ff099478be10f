"""Runs the rules that read one tensor's data and need no other tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fpq_kernels.internal import Backend, Sums, ValueSums
from fpqcli.checkpoints.pairing import Original
from fpqcli.checkpoints.scale_names import is_activation_scale
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.findings import Finding
from fpqcli.judging.bad_global_scale import weight_scale_fault
from fpqcli.judging.block_scales import largest_scale
from fpqcli.judging.inverted_global_scale import inverted_weight_scale
from fpqcli.measuring.cases import Case
from fpqcli.runtime.progress import Advance
from fpqcli.workflows.lint.diagnosis import diagnosed
from fpqcli.workflows.lint.rules.nonfinite_scale import bad_block_scales
from fpqcli.workflows.lint.rules.nonfinite_value import nonfinite_codes, nonfinite_values
from fpqcli.workflows.lint.rules.zeroed_values import zeroed_values


@dataclass(slots=True)
class Examined:
    """What the rules found in one tensor, and what the rules across tensors need of it."""

    findings: list[Finding] = field(default_factory=list)
    #: The values of a weight's tensor scale as stored, if it has one that is sound.
    scales: tuple[float, ...] = ()
    #: For each case.
    sums: list[tuple[ValueSums, Sums]] = field(default_factory=list)

    def __reduce__(self) -> tuple[object, ...]:
        return Examined, (self.findings, self.scales, self.sums)


def examine(
    tensor: TensorInfo,
    cases: Sequence[Case],
    arrangements: Sequence[Original],
    backend: Backend[Any],
    advance: Advance,
) -> Examined:
    """Runs the rules on one tensor. `cases` are those of its copies that have an original."""
    found = Examined()
    findings = found.findings
    if tensor.values is not None:
        findings += nonfinite_values(tensor, tensor.values)
    elif tensor.kind == "auxiliary" and not is_activation_scale(tensor):
        findings += nonfinite_values(tensor, tensor.arrays[0])

    for copy in tensor.copies:
        largest = largest_scale(tensor, copy)
        if largest is None and not copy.format.is_one_block:
            findings += bad_block_scales(tensor, copy)
        findings += nonfinite_codes(tensor, copy)
        second = copy.tensor_scale.array.floats() if copy.tensor_scale else None
        scales = tensor, copy, second, largest
        if fault := weight_scale_fault(*scales) or inverted_weight_scale(*scales):
            findings.append(fault)
        elif second is not None and second.all():
            found.scales = tuple(second.ravel().tolist())
        if not findings:
            findings += zeroed_values(tensor, copy)

    if not cases:
        return found
    # What the original shows overrules what the magnitudes suggest.
    guessed = [finding for finding in findings if finding.code == "inverted-global-scale"]
    explained = ("unexplained-error", "scale-gain", "damaged-rows", "clipped-blocks") * (
        len(findings) > len(guessed)
    )
    for case in cases:
        sums, diagnosis = diagnosed(case, arrangements, backend, advance)
        found.sums.append(sums)
        findings += [f for f in diagnosis if f.code not in explained]
        if any(finding.code == "scale-layout" for finding in diagnosis):
            guessed += [finding for finding in findings if finding.code == "zeroed-values"]
        if all(finding.code != "unexplained-error" for finding in diagnosis):
            found.findings = findings = [finding for finding in findings if finding not in guessed]
    return found
