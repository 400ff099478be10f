"""Writes the rules of a configuration, and recognizes a plan by the comment at its top."""

from itertools import takewhile
from pathlib import Path

from fpqcli.errors import FileError
from fpqcli.runtime.text_files import read_text

PLAN_HEADING = "# From `fpq plan`:"
#: Release 0.2.0 had no `weight_only` key, and put these words in the heading.
_WEIGHT_ONLY_WORDS = "in high precision"


def rule_text(**keys: object) -> str:
    """One `[[rule]]` table, after a blank line."""
    import tomli_w  # Few runs write TOML.

    return f"\n[[rule]]\n{tomli_w.dumps(keys)}"


def is_plan(path: Path) -> bool:
    """Whether `fpq plan` wrote this file."""
    return bool(_heading(path))


def is_weight_only_plan(path: Path) -> bool:
    """Whether this is a plan of release 0.2.0 that was made for inputs in high precision."""
    return _WEIGHT_ONLY_WORDS in _heading(path)


def _heading(path: Path) -> str:
    """Among the comments at the top, to which a user may have added."""
    try:
        lines = read_text(path, "the plan").splitlines()
    except FileError:
        return ""
    comments = takewhile(lambda line: line.strip()[:1] in "#", lines)
    return next((line for line in comments if line.startswith(PLAN_HEADING)), "")
