"""Lines and tables on a terminal or in a pipe. No text given to it is ever read as markup."""

import os
import re
import shutil
from collections.abc import Sequence
from typing import TextIO

from fpqcli.render.text import cells, elided, printable, wrapped

#: The lines that a default view keeps within, leaving one of 24 for the prompt.
SCREEN_LINES = 23
_GAP = "  "
#: GitHub's runner obeys a line of a log that starts with :: or has ##[ in it.
_RUNNER_COMMAND = re.compile(r"^\s*:(?=:)|#(?=#\[)")


def in_github_actions() -> bool:
    """Whether GitHub's runner is reading the output."""
    return os.environ.get("GITHUB_ACTIONS") == "true"


def is_styled(stream: TextIO) -> bool:
    """Whether the stream is a terminal whose user has not turned colour off."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class Screen:
    """Writes lines and tables to fit a stream's width, and counts the lines written."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.width = max(40, shutil.get_terminal_size().columns)
        self.lines = 0
        self.in_actions = in_github_actions()
        self.console = None
        if is_styled(stream):
            from rich.console import Console

            self.console = Console(file=stream, soft_wrap=True)
        self.draws = self.console is not None and "utf" in (stream.encoding or "").lower()

    def line(self, text: str = "", style: str = "") -> None:
        """Writes one line, without wrapping it."""
        self.spans([(text, style)])

    def spans(self, spans: Sequence[tuple[str, str]]) -> None:
        """Writes one line from pieces that each have a style."""
        self.lines += 1
        if self.in_actions:
            spans = [(_RUNNER_COMMAND.sub(_spelt_out, text), style) for text, style in spans]
        if self.console is None or not any(style for _, style in spans):
            self.stream.write("".join(printable(text) for text, _ in spans).rstrip() + "\n")
            return
        from rich.text import Text

        self.console.print(Text.assemble(*((printable(text), style) for text, style in spans)))

    def wrapped(self, text: str, indent: str = "") -> list[str]:
        """Breaks text into lines that fit, indenting all but the first."""
        return wrapped(text, self.width, indent)

    def paragraph(self, text: str, style: str = "", indent: str = "") -> None:
        """Writes wrapped text, or nothing if the text is empty."""
        for line in self.wrapped(text, indent):
            self.line(line, style)

    def title(self, subject: str, rest: str) -> None:
        """Writes "subject: rest", shortening the subject to fit one line."""
        room = max(24, self.width - cells(rest) - 2)
        self.spans([(elided(printable(subject), room), "bold"), (f": {rest}", "")])

    def table(
        self,
        headings: Sequence[Sequence[str]],
        rows: Sequence[Sequence[str]],
        *,
        left: int = 1,
        drop: bool = True,
        whole_names: bool = False,
        narrow: bool = False,
    ) -> None:
        """The first `left` columns are text, and the rest numbers, which are never cut.

        Columns that do not fit are dropped, or else continued in another table. A long first cell
        is elided, or with `whole_names` given a line of its own. With `narrow` it gives way to
        the other columns.
        """
        grid = [[printable(cell) for cell in row] for row in (*headings, *rows)]
        widths = [max(map(cells, column)) for column in zip(*grid, strict=True)]
        wanted = min(widths[0], 20 if narrow else 48)
        fixed = max(1, left)
        remaining = list(range(fixed, len(widths)))
        while True:
            chosen = list(range(1, fixed))
            while remaining and (
                len(chosen) < fixed
                or self._span(widths, [*chosen, remaining[0]]) + wanted <= self.width
            ):
                chosen.append(remaining.pop(0))
            first = min(widths[0], max(8, self.width - self._span(widths, chosen)))
            for n, row in enumerate(grid):
                style, label = "bold" if n < len(headings) else "", row[0]
                if whole_names and cells(label) > first:
                    self.line(label, style)
                    label = ""
                texts = [_padded(row[c], widths[c], c < left) for c in chosen]
                self.line(
                    _GAP.join([_padded(elided(label, first), first, left > 0), *texts]), style
                )
            if drop or not remaining:
                return
            self.line()

    @staticmethod
    def _span(widths: list[int], columns: list[int]) -> int:
        return sum(widths[column] + len(_GAP) for column in columns)


def _spelt_out(found: re.Match[str]) -> str:
    return f"{found[0][:-1]}\\x{ord(found[0][-1]):02x}"


def _padded(text: str, width: int, left: bool) -> str:
    space = " " * (width - cells(text))
    return text + space if left else space + text
