"""gpt-oss's own layout: its experts stay stacked in MXFP4, and nothing else is quantized."""

from collections.abc import Collection
from dataclasses import replace

from fpqcli.checkpoints.writing.header import HeaderEntry
from fpqcli.families.family import Family
from fpqcli.quantizing.stacks import Stack
from fpqcli.quantizing.targets import compressed_tensors

_BLOCK = 32
_KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def _suits(family: Family, formats: Collection[str]) -> bool:
    is_offered = any(name.startswith("mxfp4") for name in formats)
    return is_offered and family.stacks is not None and family.stacks.only_as == "mxfp4"


def _stack_arrays(stack: Stack) -> tuple[HeaderEntry, HeaderEntry]:
    count, (inputs, outputs) = stack.tensor.view
    name, grid = stack.tensor.name, (count, outputs, inputs // _BLOCK)
    return (
        HeaderEntry(f"{name}_blocks", "uint8", (*grid, _BLOCK // 2)),
        HeaderEntry(f"{name}_scales", "uint8", grid),
    )


#: Each expert has the same bytes as in compressed-tensors.
TARGET = replace(
    compressed_tensors.TARGET,
    method="mxfp4",
    label="gpt-oss's layout",
    formats_text="mxfp4 for the experts of every block",
    suits=_suits,
    can_hold=lambda fmt: fmt.family == "mxfp4" and compressed_tensors.can_hold(fmt),
    quantization_config=lambda _: {"quant_method": "mxfp4", "modules_to_not_convert": _KEPT},
    holds_activations=False,
    stack_arrays=_stack_arrays,
)
