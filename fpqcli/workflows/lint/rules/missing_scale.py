"""A quantized weight lacks a scale that it needs, so engines refuse it or use a wrong default."""

from collections.abc import Iterator

from fpqcli.checkpoints.numbering import kin, with_expert
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines.roles import module_of
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules
from fpqcli.results.rows import grouped


def scales_that_others_have(modules: Modules, unscaled: set[str]) -> Iterator[Finding]:
    """Reports a scale that like layers have. `unscaled` weights were read with none."""

    def lacks_scale(tensor: TensorInfo) -> bool:
        copy = tensor.copies[0]
        one_level = copy.format.rule == "two_level" and copy.tensor_scale is None
        return one_level or tensor.name.removeprefix(modules.prefix) in unscaled

    def likeness(tensor: TensorInfo) -> tuple[str, str, bool]:
        return kin(tensor.name), tensor.dtype, tensor.copies[0].format.rule == "two_level"

    if lacking := dict.fromkeys(filter(lacks_scale, modules.quantized)):
        sound = {likeness(t) for t in modules.quantized if t not in lacking}
        for tensor in lacking:
            module = module_of(tensor.name)
            if likeness(tensor) in sound and module not in modules.out_of_reach:
                what = "tensor scale" if tensor.copies[0].format.rule == "two_level" else "scale"
                message = f"it has no {what}, though the same weight of other layers has one."
                yield Finding("missing-scale", "error", tensor.name, f"{message} Export it again.")

    without = [t for t in modules.quantized if module_of(t.name) not in modules.with_input_scale]
    if 0 < len(without) < len(modules.quantized):
        siblings = grouped(modules.quantized, _siblings)
        for tensor in without:
            module, group = module_of(tensor.name), siblings[_siblings(tensor)]
            have = sum(module_of(other.name) in modules.with_input_scale for other in group)
            if have and module not in modules.out_of_reach:
                yield missing_input_scale(tensor, f"{have:,} of its sibling experts have one")


def missing_input_scale(tensor: TensorInfo, why: str) -> Finding:
    """The error for a layer that has no input scale, and `why` it needs one."""
    advice = "Calibrate again with data that reaches every layer and expert."
    return Finding("missing-scale", "error", tensor.name, f"it has no input scale: {why}. {advice}")


def _siblings(tensor: TensorInfo) -> tuple[str, str]:
    return with_expert(tensor.name, "*"), tensor.copies[0].format.name
