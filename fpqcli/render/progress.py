"""Progress on standard error, once a run has gone on long enough to need it."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, TextIO

from fpqcli.render.screen import is_styled
from fpqcli.render.text import large_count

if TYPE_CHECKING:
    import rich.progress

_BAR_DELAY_SECONDS = 1.0
_LINE_INTERVAL_SECONDS = 5.0


class ProgressBar:
    """Shows progress as a bar on a terminal, and in a log as a line now and then."""

    def __init__(
        self,
        stream: TextIO | None,
        verb: str = "measured",
        noun: str = "elements",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.verb, self.noun = verb, noun
        self.stream, self.clock, self.styled = stream, clock, stream and is_styled(stream)
        self.start, self.done = clock(), 0
        self.due = _BAR_DELAY_SECONDS if self.styled else _LINE_INTERVAL_SECONDS
        self.bar: rich.progress.Progress | None = None

    def __call__(self, count: int, total: int) -> None:
        self.done += count
        elapsed = self.clock() - self.start
        if elapsed < self.due or self.stream is None:
            return
        if self.styled:
            bar = self.bar = self.bar or self._start_bar(total)
            bar.update(bar.task_ids[0], completed=self.done)
        else:
            self.due = elapsed + min(60.0, max(_LINE_INTERVAL_SECONDS, elapsed / 2))
            share = f"{100 * self.done // total}% of {large_count(total)} {self.noun}"
            print(f"{self.verb} {share} in {elapsed:.0f} s", file=self.stream, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self.bar.stop()

    def _start_bar(self, total: int) -> "rich.progress.Progress":
        import rich.console
        import rich.progress

        bar = rich.progress.Progress(
            console=rich.console.Console(file=self.stream), transient=True, redirect_stdout=False
        )
        bar.add_task(self.verb, total=total)
        bar.start()
        return bar
