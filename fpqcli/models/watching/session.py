"""Runs one watch from its start to its end, and keeps its own failures from reaching the job."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.measuring.blocks.choice import BlockChoice
from fpqcli.measuring.watch_log.files import blocks_file
from fpqcli.measuring.watch_log.limits import Limits
from fpqcli.measuring.watch_log.pooling import column_of
from fpqcli.measuring.watch_log.writer import LogWriter
from fpqcli.models.calls import Calls
from fpqcli.models.hooks import Attachment, is_recomputing
from fpqcli.models.job import first_line, rank_and_size
from fpqcli.models.linear_layers import Layers
from fpqcli.models.taps import Tap
from fpqcli.models.watching import compiled
from fpqcli.models.watching.blocks import save_blocks
from fpqcli.models.watching.loggers import Logger, summary_of
from fpqcli.models.watching.notes import Notes
from fpqcli.models.watching.step import Settings, WatchedStep
from fpqcli.results.rows import Row

#: Watched steps that may wait for their backward pass at once. Each holds its samples.
_MAX_WAITING = 16
#: What reading a kind of tensor that fpq does not know raises. Any other error is a fault.
_UNREADABLE = (TypeError, ValueError, NotImplementedError)
_OVERFLOWED = "calls whose gradients overflowed under the loss scaler were left out."


@dataclass(frozen=True)
class Watch:
    """What to watch, and where the figures go. The fields are checked arguments of `watch`."""

    model: nn.Module
    folder: Path
    layers: Layers
    #: The formats of each layer.
    formats: dict[str, tuple[str, ...]]
    limits: Limits
    every: int
    start_step: int
    optimizer: Any
    blocks: BlockChoice | None
    loggers: Sequence[Logger]
    log_each_layer: bool
    #: What the user should hear at the start.
    findings: Sequence[Finding]
    #: Whether the caller says where steps end, as a Trainer's callback does.
    is_driven: bool = False


class Session:
    """One use of a Watcher. `calls.Owner` describes `begin`, `finish`, `guard` and `note`."""

    def __init__(self, watch: Watch) -> None:
        self.watch, self.loggers = watch, list(watch.loggers)
        self.rows: list[Row] = []
        self.notes = Notes(lambda: self.calls.number)
        self.unseen = {tap.layers[0]: tap for tap in watch.layers.taps}
        self.resources, self.step_hooks = ExitStack(), ExitStack()
        self.writer: LogWriter | None = None
        self.is_running = False
        self.by_call = watch.optimizer is None and not watch.is_driven
        self.settings = Settings(
            watch.formats.__getitem__, self._master_of, watch.blocks, self.note
        )
        self.calls = Calls(
            self, watch.formats.__contains__, _MAX_WAITING, watch.start_step, self.by_call
        )

    def start(self) -> None:
        """Opens the log and sets the hooks. Only a folder that cannot be used raises."""
        watch, (self.rank, self.ranks) = self.watch, rank_and_size()
        self.is_running = True
        header = {"rank": self.rank, "every": watch.every, "unattached": watch.layers.unattached}
        try:
            self.writer = LogWriter(watch.folder, self.rank, header)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
                raise FileError(
                    watch.folder, f"cannot write a log there ({error.strerror})."
                ) from None
            self._give_up(error)
            return
        self.resources.callback(self.writer.close)
        self.notes.writer = self.writer
        with self._safely():
            for finding in watch.findings:
                self.notes.add(
                    finding.code, finding.severity, finding.name, finding.message, finding
                )
            hooks = [compiled.TraceableHook(tap, self.calls) for tap in watch.layers.taps]
            self.attachment = Attachment(hooks)
            self.resources.enter_context(compiled.noticing_hooks(hooks))
            self.resources.callback(self.attachment.switch, False)
            self.resources.callback(self.step_hooks.close)
            if self.by_call:
                self._hook_model(self.resources)
            elif not watch.is_driven:
                hook = compiled.never_compiled(self._on_optimizer_step)
                self.resources.enter_context(watch.optimizer.register_step_post_hook(hook))
            self._switch_hooks()

    def stop(self, failed: bool) -> None:
        """Logs the steps that are open and whole, and takes every hook off."""
        with self._safely():
            for opened in list(self.calls.open):
                self.calls.close(opened, self.is_running and (opened.is_whole or not failed))
            if self.is_running and self.unseen and not failed and self.calls.number > self._first:
                count, first = len(self.unseen), next(iter(self.unseen))
                self.note(
                    f"saw no call of {count:,} of the layers, such as {first!r}, in a watched step."
                )
        self.is_running = False
        self.resources.close()

    @property
    def _first(self) -> int:
        """The step before the first that is watched."""
        return self.watch.start_step + -self.watch.start_step % self.watch.every - 1

    def end_step(self, next_number: int | None = None, was_skipped: bool = False) -> None:
        """Ends a step of the optimizer. One that a loss scaler skipped is not logged."""
        with self._safely():
            if was_skipped and (opened := self.calls.latest):
                self.calls.close(opened, False)
                self.notes.add("overflow-skipped", "info", None, _OVERFLOWED)
            self.calls.advance(next_number)
            self._switch_hooks()

    def finish_if_done(self) -> None:
        """Ends the steps that are calls of the model and have had their backward pass."""
        with self._safely():
            for opened in list(self.calls.open) if self.by_call and self.is_running else ():
                is_due = opened.backward_begun or not opened.graphed
                if opened.forward_done and is_due and not opened.waiting:
                    self.calls.close(opened)

    def begin(self, number: int) -> WatchedStep | None:
        is_watched = number % self.watch.every == 0 and "stopped" not in self.notes.topics
        return WatchedStep(number, self.settings) if is_watched else None

    def finish(self, step: WatchedStep) -> None:
        compiled.drop_stale_tickets()
        if not (step.layers and self.is_running and self.writer):
            return
        self.rows, overflowed = step.rows(self.ranks)
        self.writer.add(self.rows)
        self.unseen = {
            n: t for n, t in self.unseen.items() if step.layers.keys().isdisjoint(t.layers)
        }
        if overflowed:
            self.notes.add("overflow-skipped", "info", None, _OVERFLOWED, step=step.number)
        if self.watch.blocks:
            path = blocks_file(self.watch.folder, self.rank, step.number)
            save_blocks(path, self.watch.blocks, step.blocks)
        keys = [(r["name"], r["role"], r["format"], r["orientation"]) for r in self.rows]
        for breach in self.watch.limits.breaches(step.number, keys, column_of(self.rows)):
            code = "nonfinite" if breach.limit.metric == "nonfinite" else "limit"
            self.notes.add(
                code, "error", breach.name, f"{breach.message}.", breach.limit, step.number
            )
        summary = summary_of(self.rows, self.watch.log_each_layer) if self.loggers else {}
        for logger in list(self.loggers):
            try:
                logger(step.number, dict(summary))
            except Exception as error:
                self.loggers.remove(logger)
                message = f"a logger failed ({first_line(error)}), and is no longer called."
                self.notes.add("logger-failed", "warning", None, message, "logger")

    @contextmanager
    def guard(self, tap: Tap) -> Iterator[None]:
        with self._safely():
            try:
                yield
            except _UNREADABLE as error:
                self.unseen.pop(name := tap.layers[0], None)
                if name not in self.notes.topics:
                    self.notes.topics.add(name)
                    message = f"some of its tensors cannot be read ({first_line(error)})."
                    self.notes.add("unwatched", "warning", name, message, "unreadable")

    def note(self, gap: str) -> None:
        if gap not in self.notes.topics:
            self.notes.add("unwatched", "warning", None, f"watch {gap}", gap)

    def _hook_model(self, stack: ExitStack) -> None:
        model = self.watch.model
        start, end = (
            compiled.ModelHook(model, f, self.by_call) for f in (self._on_start, self.calls.on_end)
        )
        stack.enter_context(model.register_forward_pre_hook(start))
        stack.enter_context(model.register_forward_hook(end))

    def _switch_hooks(self) -> None:
        """A step that is not watched runs with no hook on any layer."""
        is_active = self.calls.is_active
        if is_active != self.attachment.is_on and not self.by_call:
            self._hook_model(self.step_hooks) if is_active else self.step_hooks.close()
        self.attachment.switch(is_active)

    def _on_start(self, *_: object) -> None:
        with self._safely(), self.calls.lock:
            self.calls.on_start()
            opened = self.calls.latest
            if self.by_call:
                self._switch_hooks()
            elif (
                opened
                and opened.backward_begun
                and torch.is_grad_enabled()
                and not is_recomputing()
            ):
                opened.step.call += 1
                if all(parameter.grad is None for parameter in self.watch.model.parameters()):
                    opened.step.fresh_calls.add(opened.step.call)

    def _on_optimizer_step(self, optimizer: Any, *_: object) -> None:
        # A loss scaler calls a fused optimizer after an overflow too, and tells it so.
        found_inf = getattr(optimizer, "found_inf", None) if self.calls.latest else None
        self.end_step(was_skipped=isinstance(found_inf, Tensor) and bool(found_inf.any()))

    def _master_of(self, weight: Any) -> Tensor | None:
        """Looks where Transformer Engine's FusedAdam and Megatron's optimizers keep it."""
        state = getattr(self.watch.optimizer, "state", {}).get(weight, {})
        for master in (
            *map(state.get, ("master_param", "master_weight")),
            getattr(weight, "main_param", None),
        ):
            if (
                isinstance(master, Tensor)
                and master.is_floating_point()
                and master.shape == weight.shape
            ):
                return master.detach()
        return None

    @contextmanager
    def _safely(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """Takes no more tensors. The hooks stay until the step ends, as a pass may be running."""
        if "stopped" not in self.notes.topics:
            message = f"watching stopped at step {self.calls.number:,} ({first_line(error)})."
            self.notes.add("watch-stopped", "error", None, f"{message} The job goes on.", "stopped")
        self.is_running = False
        for opened in list(self.calls.open):
            self.calls.close(opened, False)
