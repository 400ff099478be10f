"""A plan as a configuration file."""

import glob
import json
import re
from collections import Counter
from itertools import takewhile
from pathlib import Path
from typing import TextIO

from fpqcli.errors import FileError
from fpqcli.results.report import Report
from fpqcli.runtime.text_files import read_text
from fpqcli.settings.config import VERSION
from fpqcli.workflows.plan.workflow import PlanReport

_SURROGATE = re.compile("[\ud800-\udfff]")
#: The mode is in a comment, since version 1 of the configuration has no key for it.
_HEADING, _WEIGHT_ONLY = "# From `fpq plan`:", "in high precision"


def write_rules(stream: TextIO, report: Report) -> None:
    assert isinstance(report, PlanReport)
    bits = next(point["bits_per_element"] for point in report.extra["tradeoff"] if point["chosen"])
    inputs = _WEIGHT_ONLY if report.extra["weight_only"] else "quantized too"
    stream.write(f"{_HEADING} {bits:.3f} bits for a weight, with inputs {inputs}.\n")
    stream.write(f"version = {VERSION}\n")
    for row in report.rows:
        _write_rule(stream, _literal(row["name"]), row["format"])
        if row["orientation"] == "columnwise":
            stream.write('orientation = "columnwise"\n')
    # Without a rule, the other commands would simulate their default formats on the rest.
    for usual, _ in Counter(report.unplanned.values()).most_common(1):
        for name, dtype in report.unplanned.items():
            if dtype != usual:
                _write_rule(stream, _literal(name), dtype)
        _write_rule(stream, "*", usual)


def is_plan(path: Path) -> bool:
    return bool(_heading(path))


def is_weight_only_plan(path: Path) -> bool:
    return _WEIGHT_ONLY in _heading(path)


def _heading(path: Path) -> str:
    """Among the comments at the top, to which a user may have added."""
    try:
        lines = read_text(path, "the plan").splitlines()
    except FileError:
        return ""
    comments = takewhile(lambda line: line.strip()[:1] in "#", lines)
    return next((line for line in comments if line.startswith(_HEADING)), "")


def _write_rule(stream: TextIO, pattern: str, fmt: str) -> None:
    quoted = json.dumps(pattern, ensure_ascii=False).replace("\x7f", "\\u007f")
    stream.write(f'\n[[rule]]\nmatch = {quoted}\nformat = "{fmt}"\n')


def _literal(name: str) -> str:
    """A pattern for this name only. TOML cannot spell half of a surrogate pair."""
    return _SURROGATE.sub("?", glob.escape(name))
