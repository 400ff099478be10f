"""Qwen."""

from fpqcli.families.family import Family, Stacks

FAMILIES = [
    Family("qwen2 qwen3", has_plain_norms=True, plain_gguf=("qwen2", "qwen3")),
    Family("qwen2_moe*", stacks=Stacks(), plain_gguf=("qwen2moe",)),
    Family("qwen3_moe*", stacks=Stacks(), may_quantize_routers=True, plain_gguf=("qwen3moe",)),
    Family("qwen3_next* qwen3_5_moe*", stacks=Stacks()),
    Family("qwen3_next* qwen3_5* qwen4*", norm_offset=1.0),
    Family("qwen2_moe* qwen3_moe* qwen3_next*", skips_mxfp4_experts=True),
    Family(
        "qwen3_vl_moe*", stacks=Stacks(input_first=True, needs_stacks=True, is_never_restacked=True)
    ),
    Family("qwen2_5_omni* qwen3_omni* qwen3_asr*", plain_towers=("audio_tower",)),
    Family("qwen2_audio* audioflamingo3*", plain_towers=("audio_tower", "multi_modal_projector")),
]
