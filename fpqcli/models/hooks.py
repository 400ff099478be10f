"""Hooks on modules and on their outputs, which leave the model and its copies as they were."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fpqcli.models.taps import Tap

#: Has a function called with the gradient of a layer's output.
OnGradient = Callable[[Tensor, Callable[[Tensor | None], None]], None]


class OwnHook:
    """Wraps a hook so that it runs only on `owner`, and is pickled as one that does nothing."""

    def __init__(self, owner: nn.Module, hook: Callable[..., None]) -> None:
        self.owner, self.hook = owner, hook

    def __call__(self, module: nn.Module, *rest: Any) -> Any:
        # A shallow copy shares its original's hooks.
        if module is self.owner:
            self.hook(*rest)

    def __reduce__(self) -> tuple[Any, ...]:
        """A method that takes anything and does nothing, and loads where fpq is not installed.

        Loading a handle makes torch number later hooks above it, so none takes this one's place.
        """
        return getattr, (nullcontext(RemovableHandle(OrderedDict())), "__exit__")


class LayerHook(OwnHook):
    """A forward hook that passes on a tap, the arguments that it reads, and the layer's output."""

    def __init__(self, tap: Tap, hook: Callable[[Tap, list[Any], Any], None]) -> None:
        def called(*call: Any) -> None:
            # It gets no keywords if another thread took it off during the call.
            if len(call) == 3:
                hook(tap, *self.unpacked(*call))

        super().__init__(tap.module, called)
        self.output_index = tap.output_index
        self.names = tuple(inspect.signature(tap.module.forward).parameters)[: tap.arity]
        self.arity = tap.arity

    def unpacked(
        self, args: Sequence[Any], kwargs: dict[str, Any], output: Any
    ) -> tuple[list[Any], Any]:
        """The first arguments in the order of the signature, however they were passed."""
        values = [*args, *(kwargs[name] for name in self.names[len(args) :] if name in kwargs)]
        result = output[self.output_index] if isinstance(output, (tuple, list)) else output
        return (values or list(kwargs.values()))[: self.arity], result


class Attachment:
    """Forward hooks that can be put on their modules and taken off again many times.

    They always have the same key, since torch.compile would take a new one for a new hook.
    """

    def __init__(self, hooks: Sequence[LayerHook]) -> None:
        self.hooks, self.key, self.is_on = hooks, RemovableHandle(OrderedDict()).id, False

    def switch(self, on: bool) -> None:
        """Puts them on before any others, so that they see the layer's own output."""
        for hook in self.hooks if on != self.is_on else ():
            registered: Any = hook.owner._forward_hooks
            if on:
                hook.owner._forward_hooks_with_kwargs[self.key] = True
                registered[self.key] = hook
                registered.move_to_end(self.key, last=False)
            else:
                registered.pop(self.key, None)
                hook.owner._forward_hooks_with_kwargs.pop(self.key, None)
        self.is_on = on


def on_gradient(output: Tensor, hook: Callable[[Tensor | None], None]) -> None:
    """Calls `hook` with an output's gradient, after FSDP has gathered the weights for it."""
    held = output if output.is_nested else _holder(output)
    if held.grad_fn is not None:
        index = held.output_nr
        held.grad_fn.register_prehook(lambda gradients: hook(gradients[index]))


def _holder(output: Tensor) -> Tensor:
    """An in-place operation on a view drops the view's hooks, but not those of its base."""
    base = output._base
    if base is None or not base.requires_grad or base.numel() != output.numel():
        return output
    return base if base.is_contiguous() and output.is_contiguous() else output


def is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def is_capturing() -> bool:
    """Whether this thread's kernels are being recorded into a CUDA graph."""
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # This build of torch has no CUDA.
        return False
