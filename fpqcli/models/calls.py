"""Sorts the calls of a model's layers, and their gradients, into steps.

`capture` and `watch` both build on this. It deals with activation checkpointing, which runs a layer
twice, and with threads, each of which may be in a step of its own.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fpqcli.models.hooks import OnGradient, is_capturing, is_recomputing, on_gradient
from fpqcli.models.local_tensors import autocast_dtype, token_rows
from fpqcli.models.taps import Backward, Seen, Tap

_TRANSFORMED = "skipped the layers that ran under torch.vmap or torch.func."
_RECOMPUTED_LATE = (
    "has no gradients for layers that reentrant checkpointing ran again after the next call of the "
    "model. Use use_reentrant=False."
)


class Step(Protocol):
    """Takes the tensors of one step. Its methods may be called from several threads."""

    def add(self, seen: Seen, again: bool) -> Callable[[Tensor], None]:
        """Takes a layer's call, and returns the function that takes its output gradient.

        With `again`, checkpointing is repeating a call that the step has already taken.
        """


S = TypeVar("S", bound=Step)


class Owner(Protocol[S]):
    """What `capture` and `watch` each do in their own way."""

    def begin(self, number: int) -> S | None:
        """Returns a new step, or None if the step of this number is to be passed over."""

    def finish(self, opened: "OpenStep[S]") -> None:
        """Called once a step can get no more tensors."""

    def guard(self, tap: Tap) -> AbstractContextManager[None]:
        """Deals with any exception from reading a tap."""

    def note(self, gap: str) -> None:
        """Called with the end of a sentence that says what could not be seen."""


@dataclass(eq=False)
class OpenStep(Generic[S]):
    """A step that may still get tensors."""

    step: S
    #: The thread whose call of the model began it, until that thread begins another.
    thread: threading.Thread | None = None
    forward_done: bool = False
    backward_begun: bool = False
    is_closed: bool = False
    #: A hook leaves when it runs, or when the graph that holds it is freed.
    waiting: "weakref.WeakSet[GradientHook]" = field(default_factory=weakref.WeakSet)
    #: The taps that have run with a graph, and those that have run without one.
    graphed: set[Tap] = field(default_factory=set)
    graphless: set[Tap] = field(default_factory=set)

    @property
    def is_whole(self) -> bool:
        """Whether no pass of it was cut short, which would favour the layers that it reached."""
        return self.forward_done and not (self.backward_begun and self.waiting)


@dataclass(eq=False)
class GradientHook:
    """Hands the gradient of a module's output to each of that module's layers."""

    owner: Owner[Any]
    opened: OpenStep[Any]
    tap: Tap
    backward: Backward
    takers: dict[str, Callable[[Tensor], None]]
    #: The last axis of the output on this rank. The gradient may be of a view of it.
    width: int

    def __call__(self, gradient: Tensor | None) -> None:
        self.opened.waiting.discard(self)
        self.opened.backward_begun = True
        if gradient is None or self.opened.is_closed or is_capturing():
            return
        with self.owner.guard(self.tap), _unobserved(gradient):
            rows = token_rows(gradient)
            rows = rows.reshape(-1, self.width) if self.width else rows
            for layer, layer_gradient in self.backward(rows):
                if layer in self.takers:
                    self.takers[layer](layer_gradient)


class _Thread(threading.local):
    """Where one thread is."""

    #: Whether it has ever called the model. If not, it works for the one that did so last.
    has_called = False
    current: OpenStep[Any] | None = None
    #: Whether it is within a call of the model that builds a graph.
    is_training = False
    #: Autograd numbers each thread's nodes. These are the next number as of the latest layer, and
    #: as of the last layer before this step.
    latest_node = first_node = 0
    recomputing_earlier = False


class Calls(Generic[S]):
    """A step is a call of the model if `by_call`, and otherwise lasts until `advance`."""

    def __init__(
        self,
        owner: Owner[S],
        takes: Callable[[str], bool],
        max_waiting: int,
        first: int = 0,
        by_call: bool = True,
    ) -> None:
        """`max_waiting` is how many steps may wait for their backward pass at once."""
        self.owner, self.takes, self.max_waiting, self.by_call = owner, takes, max_waiting, by_call
        self.lock, self.thread = threading.RLock(), _Thread()
        self.open: list[OpenStep[S]] = []
        self.number, self.has_started = first, False
        # Layers that run without a call of the model, as in its own methods, join the latest step.
        self.latest = self._begin()

    @property
    def is_active(self) -> bool:
        """Whether any thread is in a step that takes tensors."""
        return self.latest is not None or any(opened.thread for opened in self.open)

    def on_start(self, *_: object) -> None:
        """The model's forward pre-hook."""
        if is_recomputing() or is_capturing():
            return
        thread = self.thread
        thread.is_training = torch.is_grad_enabled()
        if not self.by_call:
            return
        thread.first_node, thread.recomputing_earlier = thread.latest_node, False
        with self.lock:
            if thread.current:
                thread.current.thread = None
            if self.has_started:
                self.advance()
            self.has_started = thread.has_called = True
            thread.current = self.latest
            if self.latest:
                self.latest.thread = threading.current_thread()

    def on_end(self, *_: object) -> None:
        """The model's forward hook."""
        self.thread.is_training = False
        if opened := self._current():
            opened.forward_done = True

    def advance(self, number: int | None = None) -> None:
        """Finishes the steps that can get no more tensors, and begins the next."""
        with self.lock:
            self.number = self.number + 1 if number is None else number
            for age, opened in reversed(list(enumerate(reversed(self.open)))):
                is_left = not (opened.thread and opened.thread.is_alive())
                if is_left and (not opened.waiting or age >= self.max_waiting or not self.by_call):
                    self.close(opened)
            self.latest = self._begin()

    def close(self, opened: OpenStep[S], keep: bool = True) -> None:
        """Ends a step, and has the owner finish it if it is to be kept."""
        with self.lock:
            if not opened.is_closed:
                opened.is_closed = True
                self.open.remove(opened)
                if keep:
                    self.owner.finish(opened)

    def stop_counting_calls(self) -> None:
        """Ends the open steps. From now on a step lasts until `advance`."""
        with self.lock:
            for opened in list(self.open):
                self.close(opened)
            self.by_call, self.thread, self.latest = False, _Thread(), None

    def on_layer(
        self, tap: Tap, values: list[Any], output: Any, hook_output: OnGradient = on_gradient
    ) -> None:
        """Takes a call of a tap's module in eager code."""
        if torch._C._are_functorch_transforms_active():
            self.owner.note(_TRANSFORMED)
            return
        has_graph = isinstance(output, Tensor) and output.requires_grad
        with self.owner.guard(tap):
            if not is_recomputing():
                self.thread.latest_node = torch._C._autograd._get_sequence_nr()
            elif self._recomputes_earlier_step():
                # Only under reentrant checkpointing does the gradient come to this run.
                if has_graph:
                    on_gradient(output, lambda _: self.owner.note(_RECOMPUTED_LATE))
                return
            elif (
                (opened := self._current())
                and tap in opened.graphed
                and tap not in opened.graphless
            ):
                return  # The gradient goes to the first run.
            width = output.size(-1) if has_graph and not hasattr(output, "device_mesh") else 0
            dtype, builds_graph = (
                autocast_dtype(values[0]) if values else None,
                torch.is_grad_enabled(),
            )
            if hook := self.take(tap, values, dtype, builds_graph, has_graph, width):
                hook_output(output, hook)

    def take(
        self,
        tap: Tap,
        values: Sequence[Any],
        dtype: torch.dtype | None,
        builds_graph: bool,
        gets_gradient: bool,
        width: int = 0,
    ) -> GradientHook | None:
        """Adds a call to its step. Returns the hook for its gradient, if one is to come."""
        opened = self._current()
        is_evaluation = not (self.by_call or builds_graph or self.thread.is_training)
        if opened is None or is_evaluation or is_capturing():
            return None
        if not values:
            raise ValueError("its hook was called with no tensor, as a fused layer's is")
        again = is_recomputing() and (tap in opened.graphed or tap in opened.graphless)
        if again and not gets_gradient:
            return None
        if not is_recomputing():
            (opened.graphed if gets_gradient else opened.graphless).add(tap)
        with _unobserved(values[0]):
            layers, backward = tap.read(values, dtype)
            wanted = (seen for seen in layers if self.takes(seen.layer) and len(seen.inputs))
            takers = {seen.layer: opened.step.add(seen, again) for seen in wanted}
        if not (takers and gets_gradient):
            return None
        opened.waiting.add(hook := GradientHook(self.owner, opened, tap, backward, takers, width))
        return hook

    def _begin(self) -> OpenStep[S] | None:
        if (step := self.owner.begin(self.number)) is None:
            return None
        self.open.append(OpenStep(step))
        return self.open[-1]

    def _current(self) -> OpenStep[S] | None:
        opened = self.thread.current if self.thread.has_called else self.latest
        return None if opened is None or opened.is_closed else opened

    def _recomputes_earlier_step(self) -> bool:
        """It stays so for the step, since a nested checkpoint's node is new whoever it is for."""
        node, thread = torch._C._current_autograd_node(), self.thread
        thread.recomputing_earlier |= node is not None and node._sequence_nr() < thread.first_node
        return thread.recomputing_earlier


@contextmanager
def _unobserved(x: Tensor) -> Iterator[None]:
    """Hides work from autograd and autocast, and from modes such as selective checkpointing's."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if autocast_dtype(x):
            stack.enter_context(torch.autocast(x.device.type, enabled=False))
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        yield
