"""The layers that engines build in high precision, whatever a configuration says of them.

Such a layer needs no exclusion, and does not load if it is quantized. The rows come from the
layers that get no `quant_config` in vLLM's model_executor/models/ and models/, and from
`init_indexer_wk_weights_proj` in its layers/sparse_attn_indexer.py.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fpqcli.engines.roles import is_tower


class _Row(NamedTuple):
    what: str
    name: re.Pattern[str]
    #: How the `model_type` starts in the models that quantize it after all.
    except_in: tuple[str, ...] = ()
    #: Whether engines read it from FP8, which they decode as they load it.
    takes_fp8: bool = False


_ROWS = (
    _Row("a gate of the shared expert", re.compile(r"\.shared_expert_gate$")),
    _Row(
        "the input projection of a draft layer",
        re.compile(r"\.eh_proj$"),
        ("bailing", "dots3", "hy_v4", "longcat", "minimax_m3", "nemotron"),
    ),
    _Row("part of the attention's indexer", re.compile(r"\.indexer\.weights_proj$")),
    _Row("part of the attention's indexer", re.compile(r"\.indexer\.wk$"), takes_fp8=True),
    _Row("part of the attention's compressor", re.compile(r"\.compressor\.(wkv|wgate)$")),
    _Row("the head of a draft layer", re.compile(r"\.shared_head\.head$")),
)
#: By how the `model_type` starts: words that start the towers which get no configuration.
_PLAIN_TOWERS = {
    **dict.fromkeys(("kimi_vl", "gemma3n", "gemma4", "pixtral", "step3_vl", "interns1_pro"), ("",)),
    **dict.fromkeys(("qwen2_5_omni", "qwen3_omni", "qwen3_asr"), ("audio_tower",)),
    **dict.fromkeys(("qwen2_audio", "audioflamingo3"), ("audio_tower", "multi_modal_projector")),
    **dict.fromkeys(
        ("gemma3", "paligemma", "llava_onevision", "llava_next_video"), ("multi_modal",)
    ),
    **dict.fromkeys(("internvl", "eagle_2_5_vl"), ("mlp1",)),
    "llama4": ("vision_model", "multi_modal_projector"),
    "voxtral": ("audio_language_adapter",),
}
#: These drop the configuration from their towers only if it is of compressed-tensors.
_PLAIN_TOWERS_BY_METHOD = {"compressed-tensors": ("kimi_k25", "kimi_k3")}
#: vLLM passes these models' routers the configuration, though SGLang does not.
ROUTER_MAY_BE_QUANTIZED = ("qwen3_moe", "lfm2_moe", "k2_horizon")


def never_quantized(module: str, kinds: Sequence[str], is_fp8: bool = False) -> str | None:
    """Says what a module is if it is such a layer. `kinds` are the values of `model_type`."""
    for row in _ROWS:
        if row.name.search(module) and not any(kind.startswith(row.except_in) for kind in kinds):
            return None if is_fp8 and row.takes_fp8 else row.what
    return None


def is_plain_tower(module: str, kinds: Sequence[str], method: str) -> bool:
    """Whether a module is in a tower that engines build without the quantization settings."""
    if not (is_tower(module) or module.startswith(("mlp1.", "audio_language_adapter."))):
        return False
    if any(kind.startswith(_PLAIN_TOWERS_BY_METHOD.get(method, ())) for kind in kinds):
        return True
    rows = (words for model, words in _PLAIN_TOWERS.items() for k in kinds if k.startswith(model))
    return any(word in module for words in rows for word in words)
