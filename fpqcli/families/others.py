"""Families of which fpq needs to know only one thing or two."""

from fpqcli.families.family import Family, Fusion

FAMILIES = [
    Family("alice*", (Fusion("in_proj_qkvgfab", "f_a_proj q_proj k_proj v_proj b_proj"),)),
    Family("bailing* dots3* hy_v4* longcat* nemotron*", may_quantize_draft_input=True),
    Family("beam*", (Fusion("qkv_gate_proj", "q_proj k_proj v_proj output_gate_proj"),)),
    Family("deepseek_v3*", fuses_shared_expert="if both are quantized"),
    Family("glm5*", (Fusion("in_proj_qkvbfg_a", "f_a_proj q_proj k_proj v_proj b_proj g_a_proj"),)),
    Family("glm4_moe", fuses_shared_expert="always", skips_mxfp4_experts=True),
    Family("interns1_pro* step3_vl*", plain_towers=("",)),
    Family("internvl* eagle_2_5_vl*", plain_towers=("mlp1",)),
    Family("lfm2_moe* k2_horizon*", may_quantize_routers=True),
    Family(
        "minimax_m3*",
        (Fusion("qkv_proj", "q_proj k_proj v_proj index_q_proj index_k_proj"),),
        may_quantize_draft_input=True,
    ),
    Family("minimax_m3* muse_glimmer* muse_spark* nemotron step3p7*", norm_offset=1.0),
    Family("muse_spark* hy_v4*", loads_quantized_stacks=True),
    Family("nanochat*", has_weightless_kv_norm=True),
    Family("step5*", (Fusion("qkvg_proj", "q_proj k_proj v_proj g_proj"),)),
]
