"""Finds the linear layers of a checkpoint that can be quantized, for `plan` and `quantize`."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fpq_kernels.internal import Backend, patches
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, planes_of
from fpqcli.engines import roles
from fpqcli.engines.fusion import FusedLayers, Fusions
from fpqcli.engines.high_precision import is_linear, reserved_layers
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.measuring.cases import BAND_ITEMS
from fpqcli.quantizing.stacks import Stack, find_stacks, selection_of_layers, with_layers
from fpqcli.quantizing.targets import TARGETS
from fpqcli.quantizing.targets.target import Target
from fpqcli.results.report import Skipped
from fpqcli.results.rows import grouped
from fpqcli.settings.rules import Selection

REQUANTIZE_ADVICE = "Start from the high-precision original, or use `fpq quantize --requantize`."
_EXPERT_STACK = re.compile(r"expert|moe\.(in|out)put_linear")


@dataclass
class LinearLayers:
    """The layers to quantize, in groups that engines fuse, and those that were left out."""

    #: The input, with stacked experts shown as a layer for each projection of each expert.
    checkpoint: Checkpoint
    #: The user's, with patterns that name a stack made to match its layers.
    selection: Selection
    fusions: Fusions
    #: The input with its stacks whole, and those stacks.
    stacked: Checkpoint
    stacks: list[Stack] = field(default_factory=list)
    #: The layout that the layers are written in.
    target: Target = TARGETS[-1]
    units: list[FusedLayers] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @classmethod
    def none_of(cls, checkpoint: Checkpoint, selection: Selection) -> "LinearLayers":
        """The record of a checkpoint in which no layer is chosen yet."""
        fusions, findings = Fusions.of(checkpoint), list(checkpoint.findings)
        return cls(checkpoint, selection, fusions, checkpoint, findings=findings)

    def keep_unquantized(self, tensors: Iterable[TensorInfo], reason: str) -> None:
        """Records why these layers stay in high precision, and warns the user."""
        for tensor in tensors:
            self.skipped.append(Skipped(tensor, reason))
            message = f"it stays {tensor.dtype} ({reason})."
            self.findings.append(Finding("left-unquantized", "warning", tensor.name, message))

    def keep_unquantized_if(self, obstacle: Callable[[FusedLayers], str | None]) -> None:
        """Leaves out each group for which `obstacle` gives a reason."""
        units, self.units = self.units, []
        for unit in units:
            if reason := obstacle(unit):
                self.keep_unquantized(unit, reason)
            else:
                self.units.append(unit)

    def require_any(self, source: str) -> None:
        """Raises, with the most telling reason, if no layer is left to quantize."""
        if not self.units:
            warned = {finding.name for finding in self.findings}
            item = max(self.skipped, key=lambda item: (item.name in warned, item.tensor.numel))
            raise FileError(source, f"no layer can be quantized. {item.name}: {item.reason}.")


def find_layers(checkpoint: Checkpoint, selection: Selection) -> LinearLayers:
    """Finds the chosen linear layers. A group is taken only if all of its layers are."""
    if quantized := next((t for t in checkpoint.tensors if t.copies), None):
        problem = f"{quantized.name} is already {quantized.copies[0].format}"
        raise FileError(checkpoint.label, f"{problem}. {REQUANTIZE_ADVICE}")
    layers = _with_experts_split(checkpoint, selection)
    checkpoint, selection = layers.checkpoint, layers.selection
    chosen = set(selection.choose(checkpoint, layers.findings))
    matrices = [t for t in checkpoint.tensors if is_linear(t)]
    reserved = reserved_layers(checkpoint, selection, matrices)

    wanted = set()
    for tensor in filter(chosen.__contains__, checkpoint.tensors):
        settings = selection.settings(tensor.name)
        reason = selection.why_not(tensor, settings)
        if not reason and settings.formats and all(name in BITS for name in settings.formats):
            reason = f"left in high precision: a rule gives it {settings.formats[0]}"
        if not reason and tensor.view.parts > 1 and _EXPERT_STACK.search(tensor.name):
            layers.keep_unquantized([tensor], _why_stacked(checkpoint))
        elif not reason and layers.target.stack_arrays and not roles.expert_block(tensor.name):
            layers.skipped.append(
                Skipped(tensor, f"no expert: {layers.target.label} is only for those")
            )
        elif reason := reason or reserved.get(tensor.name):
            layers.skipped.append(Skipped(tensor, reason))
        elif is_linear(tensor):
            wanted.add(tensor)
        else:
            layers.skipped.append(Skipped(tensor, "not a linear layer's weight"))

    units = grouped(matrices, lambda t: roles.expert_block(t.name) or layers.fusions.key(t))
    for unit in units.values():
        if left := next((tensor for tensor in unit if tensor not in wanted), None):
            reason = f"fused with a layer that stays: {left.name}"
            layers.keep_unquantized(filter(wanted.__contains__, unit), reason)
        else:
            layers.units.append(unit)
    return layers


def _with_experts_split(checkpoint: Checkpoint, selection: Selection) -> LinearLayers:
    """Chooses the target. Experts that load in one format only are split if they are offered it."""
    family = checkpoint.family
    stacks = find_stacks(checkpoint, family.stacks) if family.stacks else []
    split = with_layers(checkpoint, stacks)
    widened = selection_of_layers(selection, stacks, split.tensors)
    offered = [name for rule in selection.rules for name in rule.formats or ()]
    if only_as := family.stacks and family.stacks.only_as:
        names = (stack.experts[0][0].name for stack in stacks)
        offers = (widened.settings(name) for name in names if widened.takes(name))
        offered = [fmt for offer in offers if not offer.skip for fmt in offer.formats or ()]
    target = next(target for target in TARGETS if target.suits(family, offered))
    if only_as and not target.stack_arrays:
        return replace(LinearLayers.none_of(checkpoint, selection), target=target)
    layers = LinearLayers.none_of(split, widened)
    return replace(layers, stacked=checkpoint, stacks=stacks, target=target)


def _why_stacked(checkpoint: Checkpoint) -> str:
    if (stacks := checkpoint.family.stacks) and stacks.only_as:
        return f"stack of experts: engines load this model's only as {stacks.only_as}"
    return "stack of experts: fpq does not know how engines load this model's by expert"


def weight_range(tensors: Sequence[TensorInfo], backend: Backend[Any], source: str) -> float:
    """The largest magnitude in these weights. Raises for NaN, which FP4 would hide."""
    amax = 0.0
    for tensor in tensors:
        assert tensor.values is not None
        plane = planes_of(tensor.values, tensor.view)(0)
        for window in patches(tensor.view.matrix, BAND_ITEMS):
            values = backend.describe(backend.from_host(plane.read(window)))
            if values.nonfinite:
                advice = "Mend the checkpoint, or leave it as it is with --exclude."
                raise FileError(source, f"{tensor.name} holds NaN or Inf. {advice}")
            amax = max(amax, values.amax)
    return amax
