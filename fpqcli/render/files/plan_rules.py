"""A plan as a configuration file."""

import glob
import json
import re
from collections import Counter
from typing import TextIO

from fpqcli.results.report import CommandReport
from fpqcli.settings.config import VERSION
from fpqcli.settings.plan_file import PLAN_HEADING
from fpqcli.workflows.plan.workflow import PlanReport

_SURROGATE = re.compile("[\ud800-\udfff]")


def write_report(stream: TextIO, report: CommandReport) -> None:
    """Writes a rule for each planned layer, and rules that keep other matrices as they are."""
    assert isinstance(report, PlanReport)
    bits = next(point["bits_per_element"] for point in report.extra["tradeoff"] if point["chosen"])
    stream.write(f"{PLAN_HEADING} {bits:.3f} bits for a weight.\n")
    stream.write(f"version = {VERSION}\n")
    for key in ("method", "weight_only"):
        stream.write(f"{key} = {json.dumps(report.extra[key])}\n")
    rules = {}
    for row in report.rows:
        own = row["name"], row["orientation"] == "columnwise"
        rules[report.stack_of.get(row["name"], own)] = row["format"]
    for (name, columnwise), fmt in rules.items():
        _write_rule(stream, _literal(name), fmt)
        if columnwise:
            stream.write('orientation = "columnwise"\n')
    # Without a rule, the other commands would simulate their default formats on the rest.
    for usual, _ in Counter(report.unplanned.values()).most_common(1):
        for name, dtype in report.unplanned.items():
            if dtype != usual:
                _write_rule(stream, _literal(name), dtype)
        _write_rule(stream, "*", usual)


def _write_rule(stream: TextIO, pattern: str, fmt: str) -> None:
    quoted = json.dumps(pattern, ensure_ascii=False).replace("\x7f", "\\u007f")
    stream.write(f'\n[[rule]]\nmatch = {quoted}\nformat = "{fmt}"\n')


def _literal(name: str) -> str:
    """A pattern for this name only. TOML cannot spell half of a surrogate pair."""
    return _SURROGATE.sub("?", glob.escape(name))
