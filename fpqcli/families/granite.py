"""IBM's Granite."""

from fpqcli.families.family import Family, Stacks

FAMILIES = [
    Family("granite", has_plain_norms=True),
    Family("granitemoe*", stacks=Stacks(needs_stacks=True, is_never_restacked=True)),
]
