"""`fpqcli.LightningWatch` watches a job that Lightning's Trainer runs."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from fpqcli.errors import FpqError
from fpqcli.models.watching.watcher import Watcher
from fpqcli.workflows.from_python import request_from
from fpqcli.workflows.watch.request import WatchRequest
from fpqcli.workflows.watch.workflow import make_watcher

# Lightning has two names. Its Trainer takes only callbacks of the one that it was imported by.
_IMPORTED = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
_INSTALLED = ["lightning.pytorch"] * bool(find_spec("lightning")) or ["pytorch_lightning"]
try:
    _Callback: Any = import_module((_IMPORTED or _INSTALLED)[0]).Callback
except ImportError:
    raise FpqError("LightningWatch needs Lightning. Run: pip install lightning") from None


class LightningWatch(_Callback):  # type: ignore[misc]
    """Does what `fpqcli.watch` does, with the Trainer's own module and step numbers.

    It also records the loss that `training_step` returns.
    """

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._request = request_from(WatchRequest, "LightningWatch", dict(options, path=path))
        self._running, self._step = ExitStack(), 0
        #: It has `rows`, `findings` and `record`, once training has begun.
        self.watcher: Watcher | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Starts watching."""
        self._running.close()
        self._step = trainer.global_step
        request = replace(self._request, start_step=self._step)
        self.watcher = self._running.enter_context(make_watcher(request, module, None, True))

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        """Ends a step, unless gradients are still being accumulated."""
        if not self.watcher:
            return
        if isinstance(outputs, Mapping) and "loss" in outputs and module.automatic_optimization:
            # Lightning has divided it by the number of batches in a step.
            self.watcher.record(loss=outputs["loss"] * trainer.accumulate_grad_batches)
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self.watcher._end_step(self._step)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        """Stops watching."""
        self._running.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """Stops watching, and logs no step that was cut short."""
        self._running.__exit__(type(exception), exception, None)
