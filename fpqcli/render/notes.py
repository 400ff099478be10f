"""Findings and skipped tensors, as a few lines of text."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from fpqcli.checkpoints.numbering import folded
from fpqcli.findings import Finding
from fpqcli.render.screen import Screen
from fpqcli.render.text import counted
from fpqcli.results.report import Skipped
from fpqcli.results.rows import grouped

_FIGURES = re.compile(r"(?<![A-Za-z0-9])[-+]?(0x[0-9a-fA-F]+|[0-9][0-9,.]*(e[-+]?[0-9]+)?)")
_LABELS = {
    "error": ("failed", "bold red"),
    "warning": ("warning", "yellow"),
    "info": ("note", "dim"),
}


def finding_groups(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups findings that differ only in their tensor and their figures, errors first."""
    groups = grouped(findings, lambda f: (f.severity, f.code, _FIGURES.sub("", f.message)))
    return sorted(groups.values(), key=lambda group: list(_LABELS).index(group[0].severity))


def group_text(group: Sequence[Finding]) -> str:
    """The first finding of a group, followed by a count of the others and their names."""
    first, names = group[0], list(dict.fromkeys(f.name for f in group if f.name))
    more = f" Also {len(group) - 1:,} more like it." * (len(group) > 1)
    if len(names) > 1:
        patterns = list(dict.fromkeys(map(folded, names)))
        listed = ", ".join(patterns[:2]) + ", ..." * (len(patterns) > 2)
        more = f" {len(names):,} tensors in all: {listed}"
    return f"{first.name}: {first.message}{more}" if first.name else f"{first.message}{more}"


def finding_lines(
    screen: Screen, findings: Sequence[Finding], everything: bool
) -> list[tuple[str, str]]:
    """Lines of text with their styles. Unless `everything`, one of a kind stands for all."""
    lines = []
    for group in grouped(
        findings, lambda f: (f.code, f.severity, f.name is None and f.message)
    ).values():
        others = len({finding.name for finding in group}) - 1
        for finding in group if everything else group[:1]:
            label, style = _LABELS[finding.severity]
            subject = f"{finding.name}: " if finding.name else ""
            more = f" Also {counted(others, 'other tensor')}." if others and not everything else ""
            text = f"{label}: {subject}{finding.message}{more}"
            lines += [(line, style) for line in screen.wrapped(text, "  ")]
    return lines


def skipped_summary(skipped: Sequence[Skipped]) -> str:
    """One sentence that counts the skipped tensors by reason, or "" if there are none."""
    if not skipped:
        return ""
    kinds = Counter(item.summary for item in skipped).most_common()
    reasons = [f"{count:,} {kind}" for kind, count in kinds] if len(kinds) > 1 else [kinds[0][0]]
    return f"Skipped {len({item.name for item in skipped}):,}: {', '.join(reasons)}."


def show_skipped(screen: Screen, skipped: Sequence[Skipped]) -> None:
    """Lists every skipped tensor under its reason."""
    for reason, group in grouped(skipped, lambda item: item.reason).items():
        screen.line()
        screen.paragraph(f"Skipped ({reason})", "bold", "  ")
        for item in group:
            screen.line(f"  {item.name}")
