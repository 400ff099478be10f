"""Kimi."""

from fpqcli.families.family import Family, Fusion

FAMILIES = [
    Family("kimi_vl*", plain_towers=("",)),
    Family("kimi_k25* kimi_k3*", plain_towers_under=("compressed-tensors",)),
    Family(
        "kimi_k3*",
        fusions=(
            Fusion("fused_qkv_a_g_proj", "q_a_proj kv_a_proj_with_mqa g_proj"),
            Fusion("in_proj_qkvgfab", "f_a_proj q_proj k_proj v_proj b_proj g_proj"),
        ),
    ),
]
