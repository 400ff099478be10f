"""Builds any of transformers' causal architectures tiny, from its default configuration."""

import torch

#: Whichever of these a configuration has. Every width is a whole number of any block.
SIZES = {
    **dict.fromkeys(
        ("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim", "embedding_size"), 128
    ),
    **dict.fromkeys(("word_embed_proj_dim", "attention_hidden_size", "lru_width"), 128),
    **dict.fromkeys(
        ("intermediate_size", "ffn_dim", "n_inner", "dff", "d_ff", "ffn_hidden_size"), 128
    ),
    **dict.fromkeys(
        ("decoder_ffn_dim", "encoder_ffn_dim", "intermediate_size_mlp", "dense_intermediate_size"),
        128,
    ),
    **dict.fromkeys(
        ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
        128,
    ),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "expert_ffn_hidden_size"), 128),
    **dict.fromkeys(
        ("num_attention_heads", "n_head", "n_heads", "num_key_value_heads", "attention_heads"), 2
    ),
    **dict.fromkeys(("decoder_attention_heads", "encoder_attention_heads", "num_heads"), 2),
    **dict.fromkeys(
        ("linear_num_key_heads", "linear_num_value_heads", "num_global_key_value_heads"), 2
    ),
    **dict.fromkeys(
        ("head_dim", "global_head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank"), 64
    ),
    **dict.fromkeys(
        ("linear_key_head_dim", "linear_value_head_dim", "hidden_size_per_layer_input"), 64
    ),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "rotary_dim"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(
        ("n_group", "topk_group", "first_k_dense_replace", "mamba_n_groups", "n_groups"), 1
    ),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 320),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads"), 4),
    **dict.fromkeys(("mamba_d_head", "mamba_head_dim"), 64),
    **dict.fromkeys(
        ("mamba_d_state", "ssm_state_size", "state_size", "mamba_chunk_size", "chunk_size"), 16
    ),
    "mamba_d_ssm": 256,
    "num_kv_shared_layers": 0,
    "is_decoder": True,
}
DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
)
MOST_PARAMETERS = 20_000_000


def shrunk(settings, depth):
    was = next((settings[key] for key in DEPTHS if isinstance(settings.get(key), int)), None)
    found = {}
    for key, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            value = shrunk(value, depth)
        elif isinstance(value, list) and (len(value) == was or key == "layers_block_type"):
            value = value[:depth]
        elif key in DEPTHS or (key in SIZES and not isinstance(value, list)):
            value = SIZES.get(key, depth)
        found[key] = value
    for derived in ("qk_head_dim", "per_layer_config"):
        found.pop(derived, None)
    return found | ({"head_dim": 32} if {"qk_rope_head_dim", "head_dim"} <= found.keys() else {})


def tiny_model(kind):
    """A model in bf16 that runs, or None if the architecture needs settings of its own for that."""
    import transformers

    auto, config_class = transformers.AutoModelForCausalLM, transformers.CONFIG_MAPPING[kind]
    for depth in (2, 4, 8):
        try:
            config = config_class.from_dict(shrunk(config_class().to_dict(), depth))
            with torch.device("meta"):
                if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
                    return None
            torch.manual_seed(0)
            model = auto.from_config(config, dtype=torch.bfloat16).eval()
            if logits_of(model).isfinite().all() and (
                depth > 2 or "full" in str(getattr(config, "layer_types", "full"))
            ):
                return model
        except Exception:  # Each architecture checks its configuration in its own way.
            continue
    return None


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.arange(3, 27)[None], use_cache=False).logits.float()
