"""The layers that engines build in high precision, whatever a configuration says of them.

Such a layer needs no exclusion, and does not load if it is quantized. The list comes from the
layers that get no `quant_config` in vLLM's model_executor/models/ and models/, and from
`init_indexer_wk_weights_proj` in its layers/sparse_attn_indexer.py.
"""

from fpqcli.engines.roles import is_tower
from fpqcli.families.family import Family

#: What each such layer is, by how its name ends.
_LAYERS = {
    ".shared_expert_gate": "a gate of the shared expert",
    ".eh_proj": "the input projection of a draft layer",
    ".indexer.weights_proj": "part of the attention's indexer",
    ".indexer.wk": "part of the attention's indexer",
    ".compressor.wkv": "part of the attention's compressor",
    ".compressor.wgate": "part of the attention's compressor",
    ".shared_head.head": "the head of a draft layer",
}


def never_quantized(module: str, family: Family, is_fp8: bool = False) -> str | None:
    """Says what a module is, if it is such a layer."""
    is_decoded = is_fp8 and module.endswith(".indexer.wk")  # Engines decode it as they load it.
    if is_decoded or (family.may_quantize_draft_input and module.endswith(".eh_proj")):
        return None
    return next((what for ending, what in _LAYERS.items() if module.endswith(ending)), None)


def is_plain_tower(module: str, family: Family, method: str) -> bool:
    """Whether a module is in a tower that engines build without the quantization settings."""
    if not (is_tower(module) or module.startswith(("mlp1.", "audio_language_adapter."))):
        return False
    return method in family.plain_towers_under or any(w in module for w in family.plain_towers)
