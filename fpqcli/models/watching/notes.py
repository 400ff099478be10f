"""The findings of a running watch: kept, written beside the log, and warned of once."""

import logging
import warnings
from collections.abc import Callable
from contextlib import suppress

from fpqcli.findings import Finding, Severity
from fpqcli.measuring.watch_log.files import Note
from fpqcli.measuring.watch_log.writer import LogWriter

#: A limit that every layer breaks in every step must not fill the job's memory.
_MAX_BREACHES = 10_000


class Notes:
    """Collects findings. `current_step` gives the step of one that names none."""

    def __init__(self, current_step: Callable[[], int]) -> None:
        self.current_step = current_step
        self.findings: list[Finding] = []
        #: What has been warned of.
        self.topics: set[object] = set()
        self.writer: LogWriter | None = None

    def add(
        self,
        code: str,
        severity: Severity,
        name: str | None,
        message: str,
        topic: object = None,
        step: int | None = None,
        gap: str = "",
    ) -> None:
        """Keeps a finding, and warns of it if it is the first on its `topic`."""
        step = self.current_step() if step is None else step
        note = Note(step, code, severity, name, message, gap)
        if len(self.findings) < _MAX_BREACHES or code not in ("limit", "nonfinite"):
            self.findings.append(note.finding)
            with suppress(OSError):
                if self.writer and not self.writer.file.closed:
                    self.writer.note(note)
        if topic is not None and topic not in self.topics:
            self.topics.add(topic)
            text = f"fpqcli.watch: {f'{name}: ' if name else ''}{message}"
            try:
                warnings.warn(text, RuntimeWarning, stacklevel=2)
            except RuntimeWarning:  # The job has made warnings errors.
                logging.getLogger("fpqcli").warning(text)
