"""The object that `fpqcli.watch` returns."""

from typing import Self

from fpqcli.findings import Finding
from fpqcli.models.watching.session import Session, Watch
from fpqcli.results.rows import Row


class Watcher:
    """Watches a model inside a `with` block."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self._session = watch, Session(watch)

    def __enter__(self) -> Self:
        self._session = Session(self._watch)
        self._session.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._session.stop(failed=kind is not None)

    @property
    def rows(self) -> list[Row]:
        """This rank's rows of the last watched step, with the keys that they have in the log."""
        self._session.finish_if_done()
        return self._session.rows

    def _end_step(self, next_number: int, was_skipped: bool) -> None:
        """For `WatchCallback`, which knows the Trainer's steps better than its optimizer does."""
        self._session.end_step(next_number, was_skipped)

    @property
    def findings(self) -> list[Finding]:
        """The broken limits, and what could not be watched."""
        self._session.finish_if_done()
        return list(self._session.notes.findings)
