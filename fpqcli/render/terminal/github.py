"""Annotations and a step summary, under GitHub Actions."""

import os
from pathlib import Path
from typing import TextIO

from fpqcli.render.files import markdown_report
from fpqcli.render.notes import finding_groups, group_text
from fpqcli.render.text import printable
from fpqcli.results.report import CommandReport

#: GitHub shows no more of each level for a step.
_MAX_ANNOTATIONS = 10


def announce(stream: TextIO, report: CommandReport) -> None:
    """Annotates the run with the errors and warnings, and adds the report to its summary."""
    groups = finding_groups(report.findings)
    notes = {
        level: [(g[0].code, group_text(g)) for g in groups if g[0].severity == level]
        for level in ("error", "warning")
    }
    if any(failure.metric for failure in report.failures):  # Each has figures of its own.
        notes["error"] = [
            (f.code, "\n".join(map(printable, filter(None, (str(f), f.command)))))
            for f in report.failures
        ]
    for level, found in notes.items():
        if (extra := len(found) - _MAX_ANNOTATIONS + 1) > 1:
            found = [*found[:-extra], ("more", f"And {extra:,} more: see the summary.")]
        for code, text in found:
            annotate(stream, level, f"fpq {report.command} ({code})", text)

    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write("\n")
                markdown_report.write_report(file, report)
        except OSError as error:
            problem = f"cannot write the step summary ({error.strerror})."
            annotate(stream, "warning", f"fpq {report.command}", problem)


def annotate(stream: TextIO, level: str, title: str, text: str) -> None:
    """Writes one annotation. `title` must be fpq's own text, with no comma or colon."""
    lines = (printable(line).replace("%", "%25") for line in text.split("\n"))
    stream.write(f"::{level} title={title}::{'%0A'.join(lines)}\n")
