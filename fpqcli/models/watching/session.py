"""Runs one watch from its start to its end, and keeps its own failures from reaching the job."""

import errno
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fpqcli.errors import FileError, FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.blocks.choice import BlockChoice
from fpqcli.measuring.watch_log.limits import Limits
from fpqcli.measuring.watch_log.writer import LogWriter
from fpqcli.models.calls import Calls, OpenStep
from fpqcli.models.hooks import Attachment, is_capturing, is_recomputing
from fpqcli.models.job import first_line, rank_and_size
from fpqcli.models.linear_layers import Layers
from fpqcli.models.nvidia_layers import class_names
from fpqcli.models.taps import Tap
from fpqcli.models.watching import compiled, step_ends
from fpqcli.models.watching.coverage import Coverage
from fpqcli.models.watching.loggers import Logger
from fpqcli.models.watching.notes import Notes
from fpqcli.models.watching.outputs import Outputs
from fpqcli.models.watching.stalls import StallCounter
from fpqcli.models.watching.step import UNREADABLE, Settings, WatchedStep
from fpqcli.models.watching.token_gathering import TokenGatherer
from fpqcli.models.watching.weights import nonfinite_weight, versions_of
from fpqcli.results.rows import Row
from fpqcli.settings.recipes import Formats

#: Watched steps that may wait for their backward pass at once. Each holds its samples.
_MAX_WAITING = 16
#: The most calls that are measured in case `Watcher.step` turns out to make one step of them.
_MAX_EARLY_CALLS = 64
#: How often another optimizer may update the model before the one that was given has to.
_MOST_OTHER_STEPS = 20
_OVERFLOWED = "calls whose gradients overflowed under the loss scaler were left out."
_STALLED = "the optimizer has stopped stepping, as under a loss scaler when the loss stays NaN."
_WRONG_OPTIMIZER = "the model is trained by another optimizer than the one that watch was given."
_CAPTURED = (
    "a CUDA graph has captured what ends a step, so watch cannot count the steps that replay it. "
    "Call watcher.step() after each step, and run the watched steps without the graph."
)


@dataclass(frozen=True)
class Watch:
    """What to watch, and where the figures go. The fields are checked arguments of `watch`."""

    #: The model, or this rank's stages of it.
    stages: Sequence[nn.Module]
    folder: Path
    layers: Layers
    #: The recipes of each layer, by their names.
    formats: Mapping[str, Mapping[str, Formats]]
    limits: Limits
    every: int
    start_step: int
    optimizer: Any
    blocks: BlockChoice | None
    loggers: Sequence[Logger]
    log_each_layer: bool
    #: What the user should hear at the start.
    findings: Sequence[Finding]
    #: Whether a trainer's callback says where steps end.
    is_driven: bool = False


class Session:
    """One use of a Watcher. `calls.Owner` describes `begin`, `finish`, `guard` and `note`."""

    def __init__(self, watch: Watch) -> None:
        self.watch, self.is_running = watch, False
        self.notes = Notes(lambda: self.calls.number)
        self.coverage, self.stalls = Coverage(watch.layers, self.notes), StallCounter()
        self.resources = ExitStack()
        self.outputs = Outputs(
            watch.limits, watch.blocks, watch.loggers, watch.log_each_layer, self.notes
        )
        master_of = partial(step_ends.master_of, watch.optimizer)
        self.settings = Settings(
            watch.formats.__getitem__, master_of, self._are_weights_finite, watch.blocks, self.note
        )
        is_told = watch.optimizer is not None or watch.is_driven
        # A call of one stage is no step, and Lightning never calls its module.
        by_call = (
            not is_told
            and len(watch.stages) == 1
            and "LightningModule" not in class_names(watch.stages[0])
        )
        #: Whether the steps of any optimizer that is found to update the model end the watch's.
        self._follows_any_optimizer = not is_told
        self._other_steps, self._has_stepped, self._has_run = 0, False, False
        #: Pools the first calls for as long as they may prove to be the microbatches of one step.
        self._early: WatchedStep | None = None
        if by_call and self._is_watched(watch.start_step):
            self._early = WatchedStep(watch.start_step, self.settings)
        #: The step in which the model last ran, and the numbers that were recorded before it ended.
        self._last_run, self._recorded_early = watch.start_step, set[str]()
        self.calls = Calls(
            self, watch.formats.__contains__, _MAX_WAITING, watch.start_step, by_call
        )

    @property
    def rows(self) -> list[Row]:
        """The rows of the last step that was logged."""
        return self.outputs.rows

    def start(self) -> None:
        """Opens the log and sets the hooks. Only a folder that cannot be used raises."""
        watch, (rank, ranks) = self.watch, rank_and_size()
        header = {"rank": rank, "every": watch.every, "unattached": watch.layers.unattached}
        try:
            writer = LogWriter(watch.folder, rank, ranks, watch.start_step, header)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
                problem = f"cannot write a log there ({error.strerror})."
                raise FileError(watch.folder, problem) from None
            self._give_up(error)
            return
        self.resources.callback(writer.close)
        self.is_running, self.notes.writer, self.outputs.writer = True, writer, writer
        with self._safely():
            for finding in (*watch.findings, *writer.findings):
                topic = finding if finding.severity != "info" else None
                self.notes.add(finding.code, finding.severity, finding.name, finding.message, topic)
            self.coverage.start()
            self._versions = versions_of(watch.stages)
            self._set_hooks()

    def stop(self, failed: bool) -> None:
        """Logs the steps that are open and whole, and takes every hook off."""
        with self._safely():
            for opened in list(self.calls.open):
                opened.step.is_unstepped = not self.calls.by_call
                self.calls.close(opened, opened.is_whole or not failed)
            if self.is_running:
                self.outputs.flush_scalars(wait=not failed)
            if self.is_running and not failed:
                self.coverage.end()
                if name := nonfinite_weight(self.watch.stages):
                    message = f"{name} holds NaN or Inf at the end of the watch."
                    self.notes.add("nonfinite-weights", "error", None, message, "weights")
        self.is_running = False
        self.resources.close()

    def end_step(
        self, was_skipped: step_ends.WasSkipped | bool = False, next_number: int | None = None
    ) -> None:
        """Ends a step of the optimizer. One that a loss scaler skipped is not logged."""
        with self._safely():
            if is_capturing():
                self.notes.add("no-calls", "error", None, _CAPTURED, "captured")
                return
            opened, is_first, self._has_stepped = self.calls.latest, not self._has_stepped, True
            if opened and is_first and next_number is None and not self._has_been_used(opened):
                return  # Loading a checkpoint steps the optimizer once, to make its state.
            try:
                self._judge_skip(opened, was_skipped)
            finally:
                self.calls.advance(next_number)
            self.outputs.flush_scalars()
        self._switch_hooks()

    def end_step_by_hand(self) -> None:
        """The first call shows that the calls of the model so far were all of one step."""
        if self._follows_any_optimizer and self._has_stepped:
            self._follows_any_optimizer = False  # That optimizer has just ended this step.
            return
        self._follows_any_optimizer = False
        if not self.calls.by_call:
            self.end_step()
            return
        with self._safely():
            self.calls.stop_counting_calls()
            early, self._early, self._has_stepped = self._early, None, True
            if self.is_running:
                self.outputs.start_again(self.watch.start_step, early)
        self._last_run = self.watch.start_step
        self.calls.advance(self.watch.start_step + 1)
        self._switch_hooks()

    def record(self, numbers: Mapping[str, Any]) -> None:
        """Logs numbers with the step in which the model last ran, if that is watched."""
        with self._safely():
            opened, step = self.calls.latest, self._last_run
            if opened and (opened.graphed or opened.graphless):
                step = self.calls.number
            if not (self.is_running and self._is_watched(step)) or is_capturing():
                return
            if step == self.calls.number:
                self._recorded_early.update(numbers)
            # Compiled code may run unseen. What a job records before its step ends is then told
            # from what it records afterwards by its name.
            late = step < self.calls.number
            if kept := {
                k: v for k, v in numbers.items() if not (late and k in self._recorded_early)
            }:
                self.outputs.add_scalars(step, kept)

    def finish_if_done(self) -> None:
        """Ends the steps that are calls of the model and have had their backward pass."""
        with self._safely():
            for opened in list(self.calls.open) if self.calls.by_call and self.is_running else ():
                is_due = opened.backward_begun or not opened.graphed
                if opened.forward_done and is_due and not opened.waiting:
                    self.calls.close(opened)

    def begin(self, number: int) -> WatchedStep | None:
        is_wanted = self._is_watched(number) or self._early is not None
        if not is_wanted or "stopped" in self.notes.topics:
            return None
        return WatchedStep(number, self.settings)

    def finish(self, opened: OpenStep[WatchedStep]) -> None:
        compiled.drop_stale_tickets()
        step, called = opened.step, opened.graphed | opened.graphless
        if not self.is_running:
            return
        if called or not (step.is_unstepped or self.calls.by_call):
            self.coverage.add_step(step.number, called, not self.calls.by_call)
        if step.layers and self._is_watched(step.number):
            self._last_run = max(self._last_run, step.number)
            if step.drop_overflows():
                self.notes.add("overflow-skipped", "info", None, _OVERFLOWED, step=step.number)
            self.outputs.add_step(step)
        if self._early is not None:
            self._early.absorb(step)

    @contextmanager
    def guard(self, tap: Tap) -> Iterator[None]:
        with self._safely():
            try:
                yield
            except UNREADABLE as error:
                self.coverage.add_unreadable(tap, first_line(error))

    def note(self, gap: str) -> None:
        if gap not in self.notes.topics:
            self.notes.add("unwatched", "warning", None, f"watch {gap}", gap)

    def _is_watched(self, number: int) -> bool:
        return number % self.watch.every == 0

    def _has_been_used(self, opened: OpenStep[WatchedStep]) -> bool:
        return self._has_run or bool(opened.graphed or opened.graphless)

    def _judge_skip(
        self, opened: OpenStep[WatchedStep] | None, was_skipped: step_ends.WasSkipped | bool
    ) -> None:
        """Only a watched step waits for the device to learn whether it was skipped."""
        known = was_skipped if isinstance(was_skipped, bool) else was_skipped() if opened else None
        if opened and opened.step.has_fp16_gradients and (known or opened.step.ends_in_overflow()):
            known = True
            self.calls.close(opened, False)
            self.notes.add("overflow-skipped", "info", None, _OVERFLOWED)
        if self.stalls.add_step(self.calls.number, known):
            self._note_stall()

    def _set_hooks(self) -> None:
        watch, enter, by_call = self.watch, self.resources.enter_context, self.calls.by_call
        taps, schedule = watch.layers.taps, (watch.every, watch.start_step, by_call)
        self._gatherer = TokenGatherer(self.calls, taps, schedule)
        if self._gatherer.is_needed:
            self._early = None  # Ranks might not agree on how long it lasts.
        hooks = [compiled.TraceableHook(tap, self.calls, self._gatherer.on_layer) for tap in taps]
        self._attachment = Attachment(hooks)
        enter(compiled.noticing_hooks(hooks))
        self.resources.callback(self._attachment.switch, False)
        for stage in watch.stages:
            start, end = (
                compiled.ModelHook(stage, f, by_call) for f in (self._on_start, self.calls.on_end)
            )
            enter(stage.register_forward_pre_hook(start))
            enter(stage.register_forward_hook(end))
        if watch.optimizer is not None and not watch.is_driven:
            enter(
                step_ends.after_each_step(watch.optimizer, compiled.never_compiled(self.end_step))
            )
        if not watch.is_driven:
            enter(step_ends.after_any_optimizer(watch.stages, self._on_any_optimizer))
        self._switch_hooks()

    def _switch_hooks(self) -> None:
        """A step that is not watched runs with no hook on any layer."""
        if hasattr(self, "_attachment"):
            gathers = self._gatherer.is_needed and self._is_watched(self.calls.number)
            self._attachment.switch(self.calls.is_active or gathers)

    def _on_start(self, *_: object) -> None:
        with self._safely(), self.calls.lock:
            if is_capturing():
                if self.calls.by_call:
                    self.notes.add("no-calls", "error", None, _CAPTURED, "captured")
                return
            if is_recomputing():
                return
            if self._early is not None and self.calls.has_started and not self._may_be_microbatch():
                self._early = None
            self.calls.on_start()
            is_training = torch.is_grad_enabled() and self.watch.stages[0].training
            if self.calls.by_call or torch.is_grad_enabled():
                self._last_run, self._has_run = self.calls.number, True
            if self.calls.by_call:
                self._switch_hooks()
            elif is_training and self.stalls.add_call():
                self._note_stall()

    def _may_be_microbatch(self) -> bool:
        is_early = self.calls.number - self.watch.start_step < _MAX_EARLY_CALLS
        is_unchanged = versions_of(self.watch.stages) == self._versions
        return is_early and is_unchanged and torch.is_grad_enabled()

    def _on_any_optimizer(self, was_skipped: step_ends.WasSkipped | bool) -> None:
        """Calls of the model are the steps only if the model is called as a whole."""
        if self._follows_any_optimizer and not self.calls.has_started:
            self.calls.by_call, self._early = False, None
            self.end_step(was_skipped)
        elif self.watch.optimizer is not None and not self._has_stepped:
            self._other_steps += 1
            if self._other_steps == _MOST_OTHER_STEPS:
                self._give_up(FpqError(_WRONG_OPTIMIZER))

    def _note_stall(self) -> None:
        if (topic := ("stalled", self.stalls.first_skipped)) not in self.notes.topics:
            self.notes.add("stalled", "error", None, _STALLED, topic)

    def _are_weights_finite(self) -> bool:
        return nonfinite_weight(self.watch.stages) is None

    @contextmanager
    def _safely(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """Takes no more tensors. The hooks stay until the step ends, as a pass may be running."""
        if "stopped" not in self.notes.topics:
            step = min((opened.step.number for opened in self.calls.open), default=self._last_run)
            message = f"watching stopped at step {step:,} ({first_line(error)})."
            self.notes.add("watch-stopped", "error", None, f"{message} The job goes on.", "stopped")
        self.is_running = False
        for opened in list(self.calls.open):
            self.calls.close(opened, False)
