"""Sends each watched step to the log, to the limits and to the job's loggers."""

from collections.abc import Mapping, Sequence
from typing import Any

from fpqcli.measuring.blocks.choice import BlockChoice
from fpqcli.measuring.watch_log.files import blocks_file
from fpqcli.measuring.watch_log.limits import Limits
from fpqcli.measuring.watch_log.pooling import column_of
from fpqcli.measuring.watch_log.writer import LogWriter
from fpqcli.models.job import first_line
from fpqcli.models.watching.blocks import save_blocks
from fpqcli.models.watching.loggers import Logger, summary_of
from fpqcli.models.watching.notes import Notes
from fpqcli.models.watching.scalars import Scalars
from fpqcli.models.watching.step import WatchedStep
from fpqcli.results.rows import Row


class Outputs:
    """Where a watch's figures go. It may be used once `writer` is set."""

    writer: LogWriter

    def __init__(
        self,
        limits: Limits,
        blocks: BlockChoice | None,
        loggers: Sequence[Logger],
        log_each_layer: bool,
        notes: Notes,
    ) -> None:
        self.limits, self.blocks, self.notes = limits, blocks, notes
        self.loggers, self.log_each_layer = list(loggers), log_each_layer
        self.rows: list[Row] = []
        self._scalars = Scalars()

    def add_step(self, step: WatchedStep) -> None:
        """Waits for the step's figures, and sends them everywhere."""
        writer, number = self.writer, step.number
        self.rows = step.rows(writer.ranks)
        writer.add(self.rows)
        if self.blocks:
            save_blocks(blocks_file(writer.folder, writer.rank, number), self.blocks, step.blocks)
        keys = [(r["name"], r["role"], r["format"], r["orientation"]) for r in self.rows]
        for breach in self.limits.breaches(number, keys, column_of(self.rows)):
            code = "nonfinite" if breach.limit.metric == "nonfinite" else "limit"
            self.notes.add(code, "error", breach.name, f"{breach.message}.", breach.limit, number)
        summary = summary_of(self.rows, self.log_each_layer) if self.loggers else {}
        for logger in list(self.loggers):
            try:
                logger(number, dict(summary))
            except Exception as error:
                self.loggers.remove(logger)
                message = f"a logger failed ({first_line(error)}), and is no longer called."
                self.notes.add("logger-failed", "warning", None, message, "logger")

    def add_scalars(self, step: int, numbers: Mapping[str, Any]) -> None:
        """Logs the job's own numbers as soon as they have come from their device."""
        self._scalars.add(step, numbers)
        self.flush_scalars()

    def flush_scalars(self, wait: bool = False) -> None:
        """Logs those that have come."""
        self._scalars.flush(lambda rows: self.writer.add_scalars(rows), wait)

    def start_again(self, number: int, step: WatchedStep | None) -> None:
        """Makes one step of all that this run has logged, which was numbered by the calls."""
        self.flush_scalars(wait=True)
        self.writer.rewind(number if step else None)
        if step and step.layers:
            self.add_step(step)
