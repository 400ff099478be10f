"""The form in which engines load quantized experts that a model holds as stacks of matrices."""

from collections.abc import Iterable
from typing import NamedTuple


class StackedModel(NamedTuple):
    """One family of models whose checkpoints may stack each block's experts."""

    #: How the `model_type` starts.
    models: tuple[str, ...]
    #: Whether the experts stay stacked, in gpt-oss's own MXFP4, with gate and up interleaved.
    #: Otherwise compressed-tensors has a layer for each projection of each expert.
    has_own_mxfp4: bool = False
    #: Whether transformers wants even unquantized experts split, in a quantized checkpoint.
    is_always_split: bool = False
    #: Whether an unquantized checkpoint needs them stacked, since transformers does not do it.
    needs_stacks: bool = False
    #: Whether its published stacks are [experts, in, out].
    input_first: bool = False


#: From gpt_oss.py, llama4.py, granitemoe.py and the Qwen models in vLLM's model_executor/models/,
#: and from conversion_mapping.py and `MODULES_TO_PATCH_FOR_QUANTIZATION` in transformers.
_MODELS = (
    StackedModel(("gpt_oss",), has_own_mxfp4=True, input_first=True),
    StackedModel(("llama4",), is_always_split=True, needs_stacks=True, input_first=True),
    StackedModel(("granitemoe",), needs_stacks=True),
    StackedModel(("qwen3_vl_moe",), needs_stacks=True, input_first=True),
    StackedModel(("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe")),
)
#: How the names of a block's two stacks end: that of gate and up, and that of down.
STACK_NAMES = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)


def stacked_model(kinds: Iterable[str]) -> StackedModel | None:
    """The row of a model with these values of `model_type`, or None if there is none."""
    return next((row for kind in kinds for row in _MODELS if kind.startswith(row.models)), None)
