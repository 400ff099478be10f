"""Mistral's models."""

from fpqcli.families.family import Family

FAMILIES = [
    Family("mistral", has_plain_norms=True),
    Family("mixtral", skips_mxfp4_experts=True),
    Family("pixtral*", plain_towers=("",)),
    Family("voxtral*", plain_towers=("audio_language_adapter",)),
]
