"""A plan as a configuration file."""

import glob
import re
from collections import Counter
from typing import TextIO

import tomli_w

from fpqcli.results.report import CommandReport
from fpqcli.settings.config import VERSION
from fpqcli.settings.plan_file import PLAN_HEADING, rule_text
from fpqcli.workflows.plan.workflow import PlanReport

_SURROGATE = re.compile("[\ud800-\udfff]")


def write_report(stream: TextIO, report: CommandReport) -> None:
    """Writes a rule for each planned layer, and rules that keep other matrices as they are."""
    assert isinstance(report, PlanReport)
    bits = next(point["bits_per_element"] for point in report.extra["tradeoff"] if point["chosen"])
    stream.write(f"{PLAN_HEADING} {bits:.3f} bits for a weight.\n")
    settings = {"method": report.asked_method} if report.asked_method else {}
    settings["weight_only"] = report.extra["weight_only"]
    stream.write(tomli_w.dumps({"version": VERSION, **settings}))
    rules = {}
    for row in report.rows:
        unstacked = row["name"], row["orientation"] == "columnwise"
        rules[report.stack_of.get(row["name"], unstacked)] = row["format"]
    for (name, columnwise), fmt in rules.items():
        way = {"orientation": "columnwise"} if columnwise else {}
        stream.write(rule_text(match=_literal(name), format=fmt, **way))
    # Without a rule, the other commands would simulate their default formats on the rest.
    for usual, _ in Counter(report.unplanned.values()).most_common(1):
        for name, dtype in report.unplanned.items():
            if dtype != usual:
                stream.write(rule_text(match=_literal(name), format=dtype))
        stream.write(rule_text(match="*", format=usual))


def _literal(name: str) -> str:
    """A pattern for this name only. TOML cannot spell half of a surrogate pair."""
    return _SURROGATE.sub("?", glob.escape(name))
