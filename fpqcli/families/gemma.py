"""Gemma."""

from fpqcli.families.family import Family

FAMILIES = [
    Family("gemma3n* gemma4*", has_weightless_kv_norm=True, plain_towers=("",)),
    Family("gemma3* paligemma*", plain_towers=("multi_modal",)),
    Family("gemma gemma2 gemma3 gemma3_text recurrent_gemma vaultgemma t5gemma*", norm_offset=1.0),
]
