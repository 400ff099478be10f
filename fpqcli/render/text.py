"""Names and numbers as text."""

import math
import re
import textwrap
from collections.abc import Sequence

from fpqcli.results.metrics import METRICS

#: Not the whole model: tensors that were skipped or excluded are in no total.
OVERALL = "all measured"
#: Explains the short words of a training run's reports.
LOG_WORDS = (
    "fprop, dgrad and wgrad are the products that give a layer's output, its input's gradient and "
    "its weight's gradient. col means columnwise blocks."
)
_STEP = re.compile(r"(step|iter)[_-]?[0-9]+")


def printable(text: str) -> str:
    """Spells out control and other invisible characters, so that a name cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Breaks text into lines of at most `width`, but never in the middle of a name."""
    return textwrap.wrap(
        printable(text),
        width,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def cells(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def elided(text: str, width: int) -> str:
    """Shortens text by cutting its middle. More of the end is kept, since it says the most."""
    keep = width - 3
    shortened = text
    # A step's number is never cut, since it is all that tells a dump's tensors apart.
    if cells(text) > width and (step := _STEP.search(text)) and (room := keep - len(step[0])) >= 0:
        rest = text[step.end() :]
        if len(rest) <= room:
            return f"...{text[-keep:]}"
        shortened = f"{step[0]}...{rest[len(rest) - room :]}"
    while cells(shortened) > width and keep > 1:
        shortened = f"{text[: keep // 4]}...{text[-(keep - keep // 4) :]}"
        keep -= 1
    return shortened


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 tensor" or "1,024 tensors"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shape_text(shape: Sequence[int] | None) -> str:
    """A shape such as "4096x14336", or "?" if it is unknown."""
    return "?" if shape is None else "x".join(map(str, shape)) or "scalar"


def large_count(count: int) -> str:
    """A count such as "134.5M", or in full if it is under a million."""
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return f"{count:,}"


def byte_size(count: float) -> str:
    """A size in binary units, such as "72.65 MiB"."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power * (10 if power == 1 else 1):
            return f"{count / 1024**power:.2f} {unit}"
    return f"{count:,.0f} B"


def number(value: float | None, digits: int = 3) -> str:
    """A number to `digits` significant digits, or "-" for None."""
    if value is None:
        return "-"
    if value == 0 or not math.isfinite(value) or 0.01 <= abs(value) < 10**digits:
        return f"{value:.{digits}g}"
    return f"{value:.{digits - 1}e}".replace("e-0", "e-").replace("e+0", "e+")


def metric_text(name: str, row: dict[str, object]) -> str:
    """One metric of a row, in the style of its unit."""
    value = row.get(name)
    unit = METRICS[name].unit if name in METRICS else "count"
    if not isinstance(value, int | float):
        return "exact" if name == "sqnr_db" and row.get("mse") == 0 else "-"
    if unit == "bytes":
        return byte_size(value)
    if unit == "count":
        return f"{value:,}"
    if unit == "ratio" and name != "kurtosis":
        return f"{value:.6f}"
    return number(value) if unit in ("value", "percent") else f"{value:.2f}"


def heading(name: str) -> str:
    """The short title of a metric's column."""
    return METRICS[name].heading if name in METRICS else name


def case_label(row: dict[str, object]) -> str:
    """A row's format, followed by "col" if it is columnwise."""
    return f"{row['format']}{' col' * (row['orientation'] == 'columnwise')}"
