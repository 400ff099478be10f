"""How stacks of experts, and GGUF's q and k, arrange the rows of their matrices."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpqcli.families import plain_gguf_family

#: How the names of a block's two stacks end: that of gate and up, and that of down.
STACK_NAMES = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)
#: The GGUF architectures whose heads llama.cpp's converter interleaves, and some that it leaves.
_INTERLEAVED_HEADS: tuple[str, ...] = (
    "llama",
    "arcee",
    "arctic",
    "baichuan",
    "deci",
    "deepseek",
    "granite",
)
_INTERLEAVED_HEADS += (
    "granitemoe",
    "internlm2",
    "minicpm",
    "mistral3",
    "olmo",
    "smollm3",
    "xverse",
)
_PLAIN_HEADS: tuple[str, ...] = (
    "gemma",
    "gemma2",
    "gemma3",
    "gpt-oss",
    "llama4",
    "olmo2",
    "olmoe",
    "phi3",
)
_PLAIN_HEADS += ("qwen2vl", "qwen3vl", "qwen3vlmoe", "qwen3next", "starcoder2")


def stacks_are_input_first(gate_up: Sequence[int], down: Sequence[int]) -> bool | None:
    """Whether stacks of these shapes are [experts, in, out]. None means that they are no pair.

    One shape cannot tell, but two always do, since gate and up together are twice as wide as down.
    """
    if len(gate_up) != 3 or len(down) != 3:
        return None
    count, rows, cols = down
    fits = [list(gate_up) == shape for shape in ([count, cols, 2 * rows], [count, 2 * cols, rows])]
    return fits[0] if any(fits) else None


def gate_up_rows(outputs: int, is_interleaved: bool) -> dict[str, slice]:
    """The output channels of gate and of up in the matrix that holds them both."""
    half = outputs // 2
    if is_interleaved:
        return {"gate_proj": slice(0, 2 * half, 2), "up_proj": slice(1, 2 * half, 2)}
    return {"gate_proj": slice(0, half), "up_proj": slice(half, 2 * half)}


def gguf_row_orders(
    metadata: Mapping[str, Any], role: str, rows: int
) -> list[NDArray[np.intp] | None]:
    """The orders that a GGUF file may give a matrix's rows. None is the original's own order.

    llama.cpp interleaves the halves of each head of q and k in some architectures. An order has
    the original's row for each of the file's. There are two only if the architecture is unknown.
    """
    kind = metadata.get("general.architecture")
    heads = metadata.get(f"{kind}.attention.head_count")
    kv_heads = metadata.get(f"{kind}.attention.head_count_kv", heads)
    heads = {"q_proj": heads, "k_proj": kv_heads}.get(role)
    if type(heads) is not int or heads < 1 or rows % (2 * heads):
        return [None]
    order = np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()
    if kind in _INTERLEAVED_HEADS:
        return [order]
    return [None] if kind in _PLAIN_HEADS or plain_gguf_family(kind) else [None, order]
