"""`fpqcli.WatchCallback` watches a job that transformers' Trainer runs."""

import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from fpqcli.errors import FpqError
from fpqcli.models.watching.watcher import Watcher
from fpqcli.workflows.from_python import request_from
from fpqcli.workflows.watch.request import WatchRequest
from fpqcli.workflows.watch.workflow import make_watcher

try:
    from transformers import TrainerCallback
except ImportError:
    raise FpqError("WatchCallback needs transformers. Run: pip install transformers") from None


class WatchCallback(TrainerCallback):  # type: ignore[misc]
    """Does what `fpqcli.watch` does, with the Trainer's own model, optimizer and step numbers."""

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._request = request_from(WatchRequest, "WatchCallback", dict(options, path=path))
        self._running = ExitStack()
        #: It has `rows` and `findings`, once training has begun.
        self.watcher: Watcher | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Starts watching. A run that raised never ended, so its hooks are taken off first."""
        self._running.close()
        request = replace(self._request, start_step=state.global_step)
        watcher = make_watcher(request, parts["model"], parts.get("optimizer"), is_driven=True)
        self.watcher = self._running.enter_context(watcher)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Ends a step, whose number is that of the updates before it."""
        if self.watcher:
            was_skipped = bool(getattr(parts.get("optimizer"), "step_was_skipped", False))
            self.watcher._end_step(state.global_step, was_skipped)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Stops watching."""
        self._running.close()
