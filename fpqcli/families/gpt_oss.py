"""gpt-oss, whose quantized experts have a layout of their own."""

from fpqcli.families.family import Family, Stacks

FAMILIES = [
    Family(
        "gpt_oss*",
        stacks=Stacks(input_first=True, is_interleaved=True, only_as="mxfp4"),
        loads_quantized_stacks=True,
    )
]
