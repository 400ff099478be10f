"""gpt-oss's own layout: its experts stay stacked in MXFP4, and nothing else is quantized."""

from typing import Any

from fpqcli.checkpoints.writing.header import HeaderEntry
from fpqcli.quantizing.stacks import Stack

METHOD = "mxfp4"
BLOCK = 32


def arrays_of(stack: Stack) -> tuple[HeaderEntry, HeaderEntry]:
    """The codes and the scales of a stack. The rows of gate and up alternate."""
    count, (inputs, outputs) = stack.tensor.view
    name, grid = stack.tensor.name, (count, outputs, inputs // BLOCK)
    return (
        HeaderEntry(f"{name}_blocks", "uint8", (*grid, BLOCK // 2)),
        HeaderEntry(f"{name}_scales", "uint8", grid),
    )


def quantization_config() -> dict[str, Any]:
    """The same for every such checkpoint, since engines quantize all its experts and no more."""
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    return {"quant_method": METHOD, "modules_to_not_convert": kept}
