"""`fpqcli.capture`: hooks that record a model's linear layers into a dump."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fpqcli.checkpoints.dumps import member_name, rank_folder
from fpqcli.errors import FileError, FpqError, writing
from fpqcli.models.hooks import OwnHook
from fpqcli.models.linear_layers import (
    Backward,
    Seen,
    Tap,
    arguments,
    find_taps,
    layer_names,
    picked,
    token_rows,
)
from fpqcli.models.steps import LayerCall, Sampling, Step
from fpqcli.settings.globs import matches

#: Steps that may wait for their backward pass at once. Each holds a file open.
_MAX_WAITING = 256
_TRANSFORMED = "capture skipped the layers that ran under torch.vmap or torch.func."
_RECOMPUTED_LATE = (
    "capture has no gradients for layers that reentrant checkpointing ran again after the next "
    "call of the model. Use use_reentrant=False."
)


def capture(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    every: int = 1,
    max_tokens: int | None = 512,
) -> AbstractContextManager[None]:
    """Records the inputs and the output gradients of `model`'s linear layers in the folder `path`.

    A step is one call of `model`, and one step in `every` is recorded. `include` and `exclude` are
    globs on the layers' names. Of the tokens that a layer sees in a step, at most `max_tokens` are
    kept. Gradients are recorded for backward passes that run inside the block.
    """
    if not isinstance(model, nn.Module):
        raise FpqError(f"capture needs a torch.nn.Module, not {type(model).__name__}.")
    for name, value in (("every", every), ("max_tokens", 1 if max_tokens is None else max_tokens)):
        if type(value) is not int or value < 1:
            raise FpqError(f"{name} must be a whole number above zero, not {value!r}.")
    takes = name_filter(model, *([p] if isinstance(p, str) else p for p in (include, exclude)))
    return recording(model, Path(path).expanduser(), takes, Sampling(every, max_tokens))


@contextmanager
def recording(
    model: nn.Module, dump: Path, takes: Callable[[str], bool], sampling: Sampling
) -> Iterator[None]:
    """Hooks the layers that `takes` accepts, and writes a file for each recorded step."""
    recorder = _Recorder(dump, sampling)
    failed = True
    try:
        with ExitStack() as hooks:
            # Compiled code does not see hooks that were added after it was traced.
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
            for module, tap in find_taps(model, takes):
                hook = OwnHook(module, partial(recorder.on_layer, tap))
                hooks.enter_context(
                    module.register_forward_hook(hook, with_kwargs=True, prepend=True)
                )
            hooks.enter_context(model.register_forward_pre_hook(OwnHook(model, recorder.on_start)))
            hooks.enter_context(model.register_forward_hook(OwnHook(model, recorder.on_end)))
            yield
        failed = False
    finally:
        recorder.close(failed)


def name_filter(
    model: nn.Module, include: Sequence[str], exclude: Sequence[str]
) -> Callable[[str], bool]:
    """Returns a test of a layer's name. Raises if the patterns match no layer of the model."""

    def named(pattern: str, layer: str) -> bool:
        return matches(pattern, layer) or matches(pattern, member_name(layer, "weight"))

    @cache
    def takes(layer: str) -> bool:
        included = not include or any(named(pattern, layer) for pattern in include)
        return included and not any(named(pattern, layer) for pattern in exclude)

    layers = list(layer_names(model))
    if not layers:
        raise FpqError(f"{type(model).__name__} has no linear layer to record.")
    for pattern in include:
        if not any(named(pattern, layer) for layer in layers):
            hint = f"A pattern must match a whole name, such as {layers[0]!r}."
            raise FpqError(f"the pattern {pattern!r} matches no linear layer. {hint}")
    if not any(map(takes, layers)):
        raise FpqError("the patterns to exclude leave no linear layer to record.")
    return takes


@dataclass(eq=False)
class _Open:
    """A step that may still get tensors."""

    step: Step
    forward_done: bool = False
    backward_begun: bool = False
    #: A hook leaves when it runs, or when the graph that holds it is freed.
    waiting: "weakref.WeakSet[_GradientHook]" = field(default_factory=weakref.WeakSet)


class _Gaps:
    """What could not be recorded. It is told once, at the end, where it cannot upset the model."""

    def __init__(self) -> None:
        self.messages: dict[str, str] = {}

    def note(self, message: str) -> None:
        self.messages[message] = message

    @contextmanager
    def guard(self) -> Iterator[None]:
        """There is no end to the kinds of tensor, such as sparse, meta and batched ones."""
        try:
            yield
        except (FpqError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            why = f"{type(error).__name__}: {error}".partition("\n")[0]
            self.messages.setdefault("error", f"capture skipped tensors it cannot read ({why}).")


class _GradientHook:
    def __init__(
        self, owner: _Open, seen: list[Seen], backward: Backward, width: int, gaps: _Gaps
    ) -> None:
        self.owner, self.seen, self.backward, self.width = owner, seen, backward, width
        self.gaps = gaps
        self.calls: list[LayerCall | None] = []

    def record_inputs(self) -> None:
        self.calls += map(self.owner.step.add_inputs, self.seen)
        self.seen = []

    def __call__(self, gradient: Tensor | None) -> None:
        self.owner.waiting.discard(self)
        self.owner.backward_begun = True
        if gradient is None or self.owner.step.spool.closed:
            return
        with self.gaps.guard(), torch.no_grad():
            self.record_inputs()
            gradients = self.backward(token_rows(gradient).reshape(-1, self.width))
            for call, rows in zip(self.calls, gradients, strict=True):
                if call is not None:
                    self.owner.step.add_gradients(call, rows)


class _Recorder:
    def __init__(self, dump: Path, sampling: Sampling) -> None:
        self.rank, self.sampling = _rank(), sampling
        self.folder = rank_folder(dump, self.rank)
        with writing(dump):
            self.made = [p for p in (self.folder, dump) if not p.exists()]
            self.folder.mkdir(parents=True, exist_ok=True)
            if any(self.folder.iterdir()):
                raise FileError(dump, "it already holds a dump. Remove it, or name a new folder.")
        self.started = 0
        self.gaps = _Gaps()
        #: Autograd numbers its nodes. These are the next number as of the latest layer, and as of
        #: the last layer before this step.
        self.latest_node = self.first_node = _next_node()
        self.recomputing_earlier = False
        self.open: list[_Open] = []
        # Layers that run without a call of the model, as in its own methods, join the latest step.
        self.current: _Open | None = self._begin(0)

    def on_start(self, *_: object) -> None:
        if _is_recomputing():
            return
        number, self.started = self.started, self.started + 1
        self.first_node, self.recomputing_earlier = self.latest_node, False
        if number == 0:
            return
        for n, earlier in reversed(list(enumerate(reversed(self.open)))):
            if not earlier.waiting or n >= _MAX_WAITING:
                self.open.remove(earlier)
                earlier.step.write()
        self.current = None if number % self.sampling.every else self._begin(number)

    def on_end(self, *_: object) -> None:
        if self.current:
            self.current.forward_done = True

    def on_layer(
        self, tap: Tap, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any
    ) -> None:
        if torch._C._are_functorch_transforms_active():
            self.gaps.note(_TRANSFORMED)
            return
        with self.gaps.guard():
            if not _is_recomputing():
                self.latest_node = _next_node()
            elif self._recomputes_earlier_step():
                # Only under reentrant checkpointing does the gradient come to this run.
                if isinstance(output, Tensor) and output.requires_grad:
                    _on_gradient(output, lambda _: self.gaps.note(_RECOMPUTED_LATE))
                return
            if self.current:
                self._record(self.current, tap, arguments(module, args, kwargs), output)

    def _recomputes_earlier_step(self) -> bool:
        """It stays so for the step, since a nested checkpoint's node is new whoever it is for."""
        node = torch._C._current_autograd_node()
        self.recomputing_earlier |= node is not None and node._sequence_nr() < self.first_node
        return self.recomputing_earlier

    def _record(self, owner: _Open, tap: Tap, values: list[Any], output: Any) -> None:
        with torch.no_grad():
            seen, backward = tap(values, partial(self._pick, owner))
        if not seen:
            return
        traced = isinstance(output, Tensor) and output.requires_grad
        hook = _GradientHook(owner, seen, backward, output.size(-1) if traced else 0, self.gaps)
        # Activation checkpointing runs a layer again, and the gradient goes to only one of the two
        # runs. So the second counts only once it has got one.
        if not _is_recomputing():
            hook.record_inputs()
        if traced:
            owner.waiting.add(hook)
            _on_gradient(output, hook)

    def close(self, failed: bool) -> None:
        """A step that an exception cut short would favour the layers that it had reached."""
        self.current = None
        try:
            for item in self.open:
                if not failed:
                    item.step.write()
                elif item.forward_done and not (item.backward_begun and item.waiting):
                    with suppress(FpqError):  # the first exception says more
                        item.step.write()
        finally:
            for item in self.open:
                item.step.discard()
        if not any(self.folder.iterdir()):
            for folder in self.made:
                with suppress(OSError):  # another rank's files are in it
                    folder.rmdir()
            if not self.gaps.messages:
                self.gaps.note("no linear layer ran, so capture wrote nothing.")
        for message in () if failed else self.gaps.messages.values():
            warnings.warn(message, stacklevel=4)

    def _begin(self, number: int) -> _Open:
        self.open.append(_Open(Step(self.folder, number, self.sampling)))
        return self.open[-1]

    def _pick(self, owner: _Open, tokens: int, share: float) -> Tensor:
        cap = self.sampling.max_tokens
        keep = tokens if cap is None else math.ceil(cap * share)
        return picked(tokens, keep, (self.rank, owner.step.number, tokens))


def _on_gradient(output: Tensor, hook: Callable[[Tensor | None], None]) -> None:
    (output if output.is_nested else _holder(output)).register_hook(hook)  # type: ignore[no-untyped-call]


def _holder(output: Tensor) -> Tensor:
    """An in-place operation on a view drops the view's hooks, but not those of its base."""
    base = output._base
    if base is None or not base.requires_grad or base.numel() != output.numel():
        return output
    return base if base.is_contiguous() and output.is_contiguous() else output


def _is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def _next_node() -> int:
    return torch._C._autograd._get_sequence_nr()


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    setting = os.environ.get("RANK") or "0"
    if not setting.isdecimal():
        raise FpqError(f"RANK must be a whole number, not {setting!r}.")
    return int(setting)
