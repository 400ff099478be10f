"""The object that `fpqcli.watch` returns."""

from typing import Any, Self

from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.models.watching.scalars import require_numbers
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

    def step(self) -> None:
        """Ends a step, in a job whose optimizer fpq cannot see. Call it after each update."""
        if self._watch.optimizer is not None or self._watch.is_driven:
            raise FpqError("this watch already follows an optimizer, so step() would count twice.")
        self._session.end_step_by_hand()

    def record(self, **numbers: Any) -> None:
        """Logs numbers, such as `loss=loss`, with the step in which the model last ran.

        It does nothing unless that step is watched, and never waits for a GPU.
        """
        require_numbers(numbers)
        self._session.record(numbers)

    @property
    def rows(self) -> list[Row]:
        """This rank's rows of the last watched step, with the keys that they have in the log."""
        self._session.finish_if_done()
        return self._session.rows

    @property
    def findings(self) -> list[Finding]:
        """The broken limits, and what could not be watched."""
        self._session.finish_if_done()
        return list(self._session.notes.findings)

    def _end_step(self, next_number: int, was_skipped: bool = False) -> None:
        """For the callbacks, which know their trainer's steps better than its optimizer does."""
        self._session.end_step(was_skipped, next_number)
