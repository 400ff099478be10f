"""Llama, and the models that are built as it is."""

from fpqcli.families.family import Family, Stacks

FAMILIES = [
    Family("llama", has_plain_norms=True, plain_gguf=("llama",)),
    Family("phi3", has_plain_norms=True),
    Family(
        "llama4*",
        stacks=Stacks(input_first=True, needs_stacks=True, is_always_split=True),
        has_weightless_kv_norm=True,
        loads_quantized_stacks=True,
        skips_mxfp4_experts=True,
        plain_towers=("vision_model", "multi_modal_projector"),
    ),
    Family("llava_onevision* llava_next_video*", plain_towers=("multi_modal",)),
]
