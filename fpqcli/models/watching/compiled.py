"""Lets code under torch.compile call the watcher, with no graph break.

While the hooks are on, dynamo traces them into a second graph, in which each layer calls two opaque
operators. Steps that are not watched run the graph that they would run without fpq.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn

from fpqcli.models.calls import Calls, GradientHook
from fpqcli.models.hooks import LayerHook, OwnHook, is_recomputing
from fpqcli.models.local_tensors import autocast_dtype
from fpqcli.models.taps import Tap

_numbers = itertools.count(1)
#: What each hook's number stands for, and the gradient that each ticket is waiting for.
_taps: dict[int, tuple[Calls[Any], Tap]] = {}
_tickets: dict[int, GradientHook] = {}


class TraceableHook(LayerHook):
    """A layer's hook that also works when dynamo traces it."""

    def __init__(self, tap: Tap, calls: Calls[Any], on_layer: Callable[..., None]) -> None:
        super().__init__(tap, never_compiled(on_layer))
        _taps[number := next(_numbers)] = calls, tap
        # As a tensor it is an input of the graph, so blocks that share a graph still can.
        self.number = torch.tensor(number, device="cpu")

    def __call__(self, module: nn.Module, *rest: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return super().__call__(module, *rest)
        values, own = self.unpacked(*rest)
        tensors = [_plain_part(x) for x in values if isinstance(x, Tensor)]
        if not (isinstance(own, Tensor) and tensors):
            return None
        how = autocast_dtype(own), torch.is_grad_enabled(), own.requires_grad
        tapped = _Tapped.apply(own, *_see_call(self.number, tensors, *how))  # type: ignore[no-untyped-call]
        if own is (output := rest[2]):
            return tapped
        return (*output[: self.output_index], tapped, *output[self.output_index + 1 :])


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps dynamo out of a function that compiled code may call."""
    kept_out: Callable[..., Any] = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return kept_out


@contextmanager
def noticing_hooks(hooks: Sequence[TraceableHook]) -> Iterator[None]:
    """Within this, a graph is used only with the hooks that it was traced with.

    By default dynamo does not check, so graphs from before are dropped and compiled once more.
    """
    config: Any = torch._dynamo.config
    before, config.skip_nnmodule_hook_guards = config.skip_nnmodule_hook_guards, False
    if before:
        torch._dynamo.reset_code_caches()
    try:
        yield
    finally:
        config.skip_nnmodule_hook_guards = before
        for hook in hooks:
            del _taps[int(hook.number)]
        drop_stale_tickets()


def drop_stale_tickets() -> None:
    """Forgets the gradients that never came to steps that have ended."""
    for ticket, hook in list(_tickets.items()):
        if hook.opened.is_closed:
            _tickets.pop(ticket, None)


def _plain_part(x: Any) -> Tensor:
    """This rank's values. A gradient's placements are only a guess while dynamo traces."""
    values: Tensor = x.detach().to_local() if hasattr(x, "device_mesh") else x.detach()
    return values


@torch.library.custom_op("fpq_watch::see_call", mutates_args=())
def _see_call(
    number: Tensor,
    values: list[Tensor],
    dtype: torch.dtype | None,
    builds_graph: bool,
    gets_gradient: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the number one, and a ticket for the call's gradient."""
    ticket = next(_numbers)
    if int(number) in _taps:
        calls, tap = _taps[int(number)]
        with calls.owner.guard(tap):
            if hook := calls.take(tap, values, dtype, builds_graph, gets_gradient):
                # A call that is repeated gets the gradient in place of the first.
                earlier = (n for n in reversed(list(_tickets)) if _tickets[n].tap is tap)
                if is_recomputing():
                    _tickets.pop(next(earlier, 0), None)
                _tickets[ticket] = hook
    return torch.ones((), dtype=torch.float32, device="cpu"), torch.tensor(ticket, device="cpu")


@torch.library.custom_op("fpq_watch::see_gradient", mutates_args=())
def _see_gradient(ticket: Tensor, gradient: Tensor) -> Tensor:
    """Returns the number one."""
    if hook := _tickets.pop(int(ticket), None):
        hook(gradient)
    return torch.ones((), dtype=torch.float32, device="cpu")


_see_call.register_fake(
    lambda number, *_: (number.new_empty((), dtype=torch.float32), number.clone())
)
_see_gradient.register_fake(lambda ticket, _: ticket.new_empty((), dtype=torch.float32))


class _Tapped(torch.autograd.Function):
    """Multiplies by one in both passes, which changes no bit but keeps the operators alive."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, one: Tensor, ticket: Tensor) -> Tensor:
        ctx.save_for_backward(ticket)
        return output * one

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,), (ticket,) = gradients, ctx.saved_tensors
        return gradient * _see_gradient(ticket, _plain_part(gradient)), None, None


class ModelHook(OwnHook):
    """A hook on the whole model. Where dynamo traces it, it runs only if it counts the steps."""

    def __init__(self, owner: nn.Module, hook: Any, counts_steps: bool) -> None:
        super().__init__(owner, never_compiled(hook))
        self.counts_steps = counts_steps

    def __call__(self, module: nn.Module, *rest: Any) -> None:
        if self.counts_steps or not torch.compiler.is_dynamo_compiling():
            super().__call__(module, *rest)
