"""OLMo. Engines fuse the first layers of its linear attention, and rename the others."""

from fpqcli.families.family import Family, Fusion

FAMILIES = [
    Family(
        "olmo_hybrid*",
        fusions=(
            Fusion("in_proj_qkvz", "q_proj k_proj v_proj g_proj", "linear_attn"),
            Fusion("out_proj", "o_proj", "linear_attn"),
            Fusion("in_proj_ba.a_proj", "a_proj", "linear_attn"),
            Fusion("in_proj_ba.b_proj", "b_proj", "linear_attn"),
        ),
    )
]
