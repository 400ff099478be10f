"""`fpqcli.capture`: hooks that record a model's linear layers into a dump."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from torch import nn

from fpqcli.checkpoints.dumps import rank_folder
from fpqcli.errors import FileError, FpqError, require_count, writing
from fpqcli.models.calls import Calls, OpenStep
from fpqcli.models.hooks import Attachment, LayerHook, OwnHook
from fpqcli.models.job import first_line, rank_and_size
from fpqcli.models.linear_layers import Layers, OwnLayers, find_layers
from fpqcli.models.steps import DumpStep, Sampling
from fpqcli.models.taps import Tap
from fpqcli.runtime.paths import expanded

#: Steps that may wait for their backward pass at once. Each holds a file open.
_MAX_WAITING = 256


def capture(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    every: int = 1,
    max_tokens: int | None = 512,
    layers: OwnLayers | None = None,
) -> AbstractContextManager[None]:
    """Records the inputs and the output gradients of `model`'s linear layers in the folder `path`.

    A step is one call of `model`, and one step in `every` is recorded. `include` and `exclude` are
    globs on the layers' names. Of the tokens that a layer sees in a step, at most `max_tokens` are
    kept. Gradients are recorded for backward passes that run inside the block. `layers` names
    linear layers of your own, as for `fpqcli.watch`.
    """
    if not isinstance(model, nn.Module):
        raise FpqError(f"capture needs a torch.nn.Module, not {type(model).__name__}.")
    require_count("every", every, 1)
    require_count("max_tokens", 1 if max_tokens is None else max_tokens, 1)
    include, exclude = ([p] if isinstance(p, str) else p for p in (include, exclude))
    found = find_layers(model, include, exclude, layers)
    if found.unattached:
        warnings.warn(found.unattached_text("capture"), stacklevel=2)
    return recording(model, expanded(path), found, Sampling(every, max_tokens))


@contextmanager
def recording(model: nn.Module, dump: Path, layers: Layers, sampling: Sampling) -> Iterator[None]:
    """Hooks the layers, and writes a file for each recorded step."""
    recorder = _Recorder(dump, layers, sampling)
    calls, failed = recorder.calls, True
    attachment = Attachment([LayerHook(tap, calls.on_layer) for tap in layers.taps])
    try:
        with ExitStack() as hooks:
            # Compiled code does not see hooks that were added after it was traced.
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
            hooks.callback(attachment.switch, False)
            attachment.switch(True)
            hooks.enter_context(model.register_forward_pre_hook(OwnHook(model, calls.on_start)))
            hooks.enter_context(model.register_forward_hook(OwnHook(model, calls.on_end)))
            yield
        failed = False
    finally:
        recorder.close(failed)


class _Recorder:
    """Owns the steps of a dump. `calls.Owner` describes its first methods."""

    def __init__(self, dump: Path, layers: Layers, sampling: Sampling) -> None:
        self.rank, self.sampling = rank_and_size()[0], sampling
        self.folder = rank_folder(dump, self.rank)
        with writing(dump):
            self.made = [p for p in (self.folder, dump) if not p.exists()]
            self.folder.mkdir(parents=True, exist_ok=True)
            if any(self.folder.iterdir()):
                raise FileError(dump, "it already holds a dump. Remove it, or name a new folder.")
        #: What could not be recorded. It is told at the end, where it cannot upset the model.
        self.gaps: dict[str, str] = {}
        self.calls = Calls(self, layers.takes, _MAX_WAITING)

    def begin(self, number: int) -> DumpStep | None:
        if number % self.sampling.every:
            return None
        return DumpStep(self.folder, self.rank, number, self.sampling)

    def finish(self, opened: OpenStep[DumpStep]) -> None:
        opened.step.write()

    @contextmanager
    def guard(self, tap: Tap) -> Iterator[None]:
        """There is no end to the kinds of tensor, such as sparse, meta and batched ones."""
        try:
            yield
        except (FpqError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            message = f"capture skipped tensors it cannot read ({first_line(error)})."
            self.gaps.setdefault("error", message)

    def note(self, gap: str) -> None:
        self.gaps[gap] = f"capture {gap}"

    def close(self, failed: bool) -> None:
        """Writes the open steps, or after an exception only those that are whole."""
        left = list(self.calls.open)
        try:
            for opened in left:
                # The first exception says more than any from here.
                with suppress(*[FpqError] * failed):
                    self.calls.close(opened, not failed or opened.is_whole)
        finally:
            for opened in left:
                self.calls.close(opened, False)
                opened.step.discard()
        if not any(self.folder.iterdir()):
            for folder in self.made:
                with suppress(OSError):  # another rank's files are in it
                    folder.rmdir()
            self.gaps = self.gaps or {"": "no linear layer ran, so capture wrote nothing."}
        for message in () if failed else self.gaps.values():
            warnings.warn(message, stacklevel=4)
