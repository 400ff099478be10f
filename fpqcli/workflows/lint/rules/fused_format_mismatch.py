"""Layers that an engine runs as one are in different formats, or only some are quantized."""

from collections.abc import Iterator

from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines.fusion import NEVER_FUSED, SELDOM_FUSED
from fpqcli.engines.never_quantized import never_quantized
from fpqcli.engines.roles import expert_block, module_of
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules
from fpqcli.results.rows import grouped


def fused_format_mismatches(modules: Modules) -> Iterator[Finding]:
    """Reports the odd one of each fused layer, and of each layer's experts."""
    matrices = (t for t in modules.weights.values() if _is_weight(t))
    blocks = grouped(matrices, lambda tensor: expert_block(tensor.name))
    groups = [("the other experts of its layer", group) for block, group in blocks.items() if block]
    groups += [
        ("the layers that engines fuse it with", list(filter(_is_weight, group)))
        for group in modules.fused_groups
        if not expert_block(group[0].name)
        and not never_quantized(module_of(group[0].name), modules.family)
    ]
    for others, group in groups:
        kinds = sorted(grouped(group, _storage).values(), key=len)
        producers = {tensor.producer for tensor in group if tensor.copies}
        if len(kinds) < 2 or not producers.isdisjoint((*NEVER_FUSED, *SELDOM_FUSED)):
            continue
        odd, usual = kinds[0][0], kinds[-1][0]
        message = (
            f"it is {_label(odd)}, but {others} are {_label(usual)}. vLLM and SGLang need one "
            "format for them all. Quantize all of them alike, or exclude them all."
        )
        yield Finding(
            "fused-format-mismatch", "error" if modules.served_as else "warning", odd.name, message
        )


def _is_weight(tensor: TensorInfo) -> bool:
    is_matrix = tensor.kind == "plain" and len(tensor.shape or ()) > 1
    return bool(tensor.copies) or (is_matrix and tensor.name.endswith((".weight", "_proj")))


def _storage(tensor: TensorInfo) -> object:
    """A small matrix fits several shapes of FP8 tile, so only the family of a format counts."""
    if not tensor.copies:
        return None
    fmt = tensor.copies[0].format
    return fmt.element, fmt.scale_dtype


def _label(tensor: TensorInfo) -> str:
    return tensor.copies[0].format.name if tensor.copies else tensor.dtype
