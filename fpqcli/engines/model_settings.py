"""The settings that change what a model computes, under one spelling whatever file holds them.

The spelling is that of config.json, flattened: `rope_theta`, `rope_type`, `rope.factor`,
`vision_config.patch_size`. The facts come from transformers' configuration classes, and from
llama.cpp's conversion/base.py and src/llama-model.cpp.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.containers.archive import Archive, Array
from fpqcli.checkpoints.layouts.pool import table
from fpqcli.families import plain_gguf_family

Settings = dict[str, Any]

#: Keys that leave the outputs as they are.
_INERT = re.compile(
    r"""^_ | version | name_or_path | dtype$ | ^(global|train\w*)_steps?$ | epoch | timestamp
    | ^(tokenizer_class|id2label|label2id|problem_type|pad_token_id|unsloth\w*|fpq_\w+)$
    | \.js_config$ | ^(quantization|compression)(_config)?$
    # Training and initialisation.
    | drop(out|_path)|pdrop|layerdrop | (^|_)init(ializer)?(_|$) | (^|_)loss(_|$) | jitter
    | ^(gradient_checkpointing|summary_\w+|rescale_prenorm_residual)$
    # What a call returns, and how the same result is worked out.
    | ^(output_(attentions|hidden_states|router_logits|scores|past)|return_dict\w*|use_cache)$
    | implementation$ | ^(pretraining_tp|ep_size|torchscript|use_bfloat16|num_logits_to_keep)$
    | ^(chunk_size_\w+|use_flash_att\w+|use_mamba\w+|base_model_\w+_plan)$
    # The defaults of generation, which older configurations hold.
    | ^(task_specific_params|m(ax|in)_length|do_sample|temperature|(top|typical)_p|\w+_penalty)$
    | ^(num_beam\w+|early_stopping|\w*no_repeat_ngram_size|\w*suppress_tokens|bad_words_ids)$
    | ^(num_return_sequences|remove_invalid_values|forced_\w+|prefix)$""",
    re.VERBOSE,
)
_MOST_DEPTH = 8
#: Other names that transformers has for an activation function.
_SAME_FUNCTION = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate"), "gelu_pytorch_tanh")
_SAME_FUNCTION |= {"swish": "silu", "gelu_python": "gelu"}

#: After the architecture's name, GGUF's keys and the settings that its converter copies to them.
_GGUF_KEYS = {
    "rope.freq_base": "rope_theta",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_weights_scale": "routed_scaling_factor",
}
#: It works these out afresh for many architectures, but not for the plain ones.
_PLAIN_GGUF_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "rope.scaling.factor": "rope.factor",
    "rope.scaling.original_context_length": "rope.original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "rope.attention_factor",
    "rope.scaling.yarn_beta_fast": "rope.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.beta_slow",
}
#: The tensor in which a GGUF file holds Llama 3's rotary scaling.
ROPE_FACTORS = "rope_freqs.weight"


def config_settings(config: Mapping[str, Any]) -> Settings:
    """Those of a config.json or a params.json. A language model's own have no prefix."""
    text = {
        k: v
        for k, v in table(config.get("text_config")).items()
        if k not in ("model_type", "architectures")
    }
    settings = dict(_flattened({k: v for k, v in config.items() if k != "text_config"}))
    settings = _with_head_dim(settings | dict(_flattened(text)))
    if settings.get("use_sliding_window") is False:  # Qwen's configurations keep the rest for show.
        for key in ("sliding_window", "max_window_layers"):
            settings.pop(key, None)
        if settings.get("layer_types") == ["full_attention"] * len(
            settings.get("layer_types") or ()
        ):
            del settings["layer_types"]
    return settings


def with_defaults(config: Mapping[str, Any]) -> Settings | None:
    """The settings as transformers completes them, or None if it is absent or lacks the model.

    Importing it takes seconds, so this is only for configurations whose keys differ.
    """
    if find_spec("transformers") is None:
        return None
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        kind = transformers.CONFIG_MAPPING[config["model_type"]]
        return config_settings(kind.from_dict(copy.deepcopy(dict(config))).to_dict())
    except Exception:  # Each architecture checks its configuration in its own way.
        return None
    finally:
        transformers.logging.set_verbosity(verbosity)


def gguf_settings(archive: Archive) -> tuple[Settings, Settings]:
    """A GGUF file's settings that config.json has too, and then the others under its own keys."""
    kind = str(archive.metadata.get("general.architecture"))
    others = {
        key.removeprefix(f"{kind}."): value
        for key, value in archive.metadata.items()
        if key.startswith(f"{kind}.") and key != f"{kind}.vocab_size"
    }
    names = _GGUF_KEYS | (_PLAIN_GGUF_KEYS if plain_gguf_family(kind) else {})
    if kind.startswith("hunyuan"):  # Its converter folds the rotary scaling into the base.
        del names["rope.freq_base"]
    known = [key for key in others if key in names and not isinstance(others[key], tuple)]
    settings = {names[key]: others.pop(key) for key in known}
    if "num_hidden_layers" in settings:  # Without that, it is a bare file of tensors.
        scaling = others.pop(
            "rope.scaling.type", "linear" if settings.get("rope.factor") else "none"
        )
        unscaled = "llama3" if ROPE_FACTORS in archive.entries else "default"
        settings = {"rope_theta": 10000.0} | _with_head_dim(settings)
        settings["rope_type"] = unscaled if scaling == "none" else scaling
        rotated = others.pop("rope.dimension_count", settings.get("head_dim"))
        if type(rotated) is type(width := settings.get("head_dim") or rotated) is int and width:
            settings |= {"head_dim": width, "partial_rotary_factor": rotated / width}
            others.setdefault("attention.value_length", width)
    if isinstance(factors := archive.entries.get(ROPE_FACTORS), Array):
        others[ROPE_FACTORS] = factors.floats().ravel().tolist()
    return settings, others | {"architecture": kind}


def _with_head_dim(settings: Settings) -> Settings:
    width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    if settings.get("head_dim") is None and type(width) is type(heads) is int and heads:
        return settings | {"head_dim": width // heads}
    return settings


def llama3_factors(settings: Settings) -> NDArray[np.float64]:
    """What Llama 3's scaling divides each rotary frequency by."""
    width, factor = settings["head_dim"], settings["rope.factor"]
    low, high = settings["rope.low_freq_factor"], settings["rope.high_freq_factor"]
    wavelengths = 2 * np.pi * settings["rope_theta"] ** (np.arange(0, width, 2) / width)
    turns = settings["rope.original_max_position_embeddings"] / wavelengths
    kept = np.clip((turns - low) / (high - low), 0, 1)
    factors: NDArray[np.float64] = 1 / (kept + (1 - kept) / factor)
    return factors


def _flattened(config: Mapping[str, Any], depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, value in _with_rope_joined(config).items():
        if _INERT.search(key):
            continue
        if isinstance(value, dict) and depth < _MOST_DEPTH:
            yield from (
                (f"{key}.{inner}", setting) for inner, setting in _flattened(value, depth + 1)
            )
        else:
            yield key, _SAME_FUNCTION.get(value, value) if isinstance(value, str) else value


def _with_rope_joined(config: Mapping[str, Any]) -> Settings:
    """transformers 4 has `rope_theta` and `rope_scaling`, and 5 has both in `rope_parameters`.

    Where a file gives one setting two values, engines differ in which they take, so both are kept.
    """
    settings = {k: v for k, v in config.items() if k not in ("rope_scaling", "rope_parameters")}
    rope: Settings = {}
    top = {
        key: settings.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in settings
    }
    for part in (top, table(config.get("rope_scaling")), table(config.get("rope_parameters"))):
        for key, value in (pair for pair in part.items() if pair[1] is not None):
            key = "rope_type" if key == "type" else key
            rope[key] = value if rope.get(key, value) == value else [rope[key], value]
    if "rope_theta" in rope:
        rope = {"rope_type": "default", "partial_rotary_factor": 1.0} | rope
    named = {
        k: rope.pop(k) for k in ("rope_theta", "rope_type", "partial_rotary_factor") if k in rope
    }
    return settings | named | ({"rope": rope} if rope else {})
