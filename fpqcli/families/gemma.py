"""Gemma."""

from fpqcli.families.family import Family

FAMILIES = [
    Family("gemma3n* gemma4*", has_weightless_kv_norm=True, plain_towers=("",)),
    Family("gemma3* paligemma*", plain_towers=("multi_modal",)),
]
