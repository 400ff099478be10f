"""The record of what is particular to a family of models."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Fusion(NamedTuple):
    """Sibling layers that an engine runs as one GEMM. Each field is a list of words."""

    #: What engines call the fused layer.
    names: str
    #: The layers that become it. It applies where the first of them exists.
    parts: str
    #: The module that holds the parts, if it matters.
    parent: str = ""


class Stacks(NamedTuple):
    """How a family's checkpoints stack each block's experts, and how engines load them."""

    #: Whether its published stacks are [experts, in, out].
    input_first: bool = False
    #: Whether the rows of gate and up alternate. Otherwise all of gate's come first.
    is_interleaved: bool = False
    #: Whether an unquantized checkpoint needs them stacked, since transformers does not do it.
    needs_stacks: bool = False
    #: Whether transformers wants even unquantized experts split, in a quantized checkpoint.
    is_always_split: bool = False
    #: Whether transformers fails to stack them again once they are quantized, and so split.
    is_never_restacked: bool = False
    #: The one format in which engines load them, if there is only one. They then stay stacked.
    only_as: str | None = None


@dataclass(frozen=True)
class Family:
    """The facts about some models that their tensors' names and shapes do not show.

    The defaults are the cautious ones, so a model that no record names needs none. The facts come
    from vLLM's model_executor/models/ and models/, transformers' conversion_mapping.py, and
    llama.cpp's converter.
    """

    #: Shell patterns for the `model_type` of config.json, separated by spaces.
    model_types: str = ""
    #: Layers that engines fuse in these models alone. They come before the usual ones.
    fusions: tuple[Fusion, ...] = ()
    stacks: Stacks | None = None
    #: Whether one norm feeds q, k and v, another feeds gate and up, and each multiplies by its
    #: weight itself and not by one plus it. A smoothing factor can then be folded into them.
    has_plain_norms: bool = False
    #: What the norms of its blocks add to their weight before they multiply by it.
    norm_offset: float = 0.0
    #: Whether its attention normalizes keys or values by a norm that has no weight.
    has_weightless_kv_norm: bool = False
    #: Whether vLLM builds its routers as it does any linear layer, so that they are quantized
    #: unless they are excluded. SGLang never quantizes them.
    may_quantize_routers: bool = False
    #: Whether engines can load the input projection of its draft layer quantized.
    may_quantize_draft_input: bool = False
    #: Words of the towers that engines build without the quantization settings. "" means all.
    plain_towers: tuple[str, ...] = ()
    #: The values of `quant_method` under which they build all of its towers so.
    plain_towers_under: tuple[str, ...] = ()
    #: Whether vLLM and SGLang load its quantized experts from stacks, and not only one by one.
    loads_quantized_stacks: bool = False
    #: When SGLang runs its shared expert as one more of the routed ones, whatever its format.
    fuses_shared_expert: Literal["", "if both are quantized", "always"] = ""
    #: Whether SGLang's loader passes over its experts' `weight_packed` in MXFP4.
    skips_mxfp4_experts: bool = False
    #: The engines that are known to load its exports, and those that are known not to. After a
    #: colon, "fp4" or "fp8" limits one to the formats whose codes have that width.
    loaded_by: tuple[str, ...] = ()
    refused_by: tuple[str, ...] = ()
    #: Its names in GGUF's `general.architecture`, if llama.cpp's converter changes no value.
    plain_gguf: tuple[str, ...] = ()
