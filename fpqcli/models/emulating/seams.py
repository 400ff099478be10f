"""Finds where each kind of layer multiplies by its weight, and puts a `Gemm` in that place."""

import sys
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fpqcli.errors import FpqError
from fpqcli.models.emulating.products import product
from fpqcli.models.experts import ExpertsModule
from fpqcli.models.linear_layers import is_conv1d
from fpqcli.models.local_tensors import is_quantized
from fpqcli.models.nvidia_layers import class_names
from fpqcli.models.taps import Tap
from fpqcli.settings.recipes import EXACT, Formats

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


class Gemm:
    """One product by a weight: a layer's own, or one projection of a stack of experts."""

    #: Compiled code does not set `was_called`, so once there is any, that says nothing.
    were_compiled = False

    def __init__(self, layers: Sequence[str]) -> None:
        self.layers, self.formats, self.state = layers, EXACT, torch.empty(0)
        self.is_active = self.was_called = False
        #: A comparison of recipes sets this, which then takes every call.
        self.probe: Callable[[Gemm, Tensor, Tensor, Tensor | None], Tensor] | None = None

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Any = None, ends: Tensor | None = None
    ) -> Tensor:
        if torch.compiler.is_compiling():
            _note_compiling()
        else:
            self.was_called = True
        y = (
            self.under(self.formats, x, weight, ends)
            if self.probe is None
            else self.probe(self, x, weight, ends)
        )
        return y if bias is None else y + bias.to(y.dtype)

    def __deepcopy__(self, _: object) -> "Gemm":
        """A copy of a model that is made within a block is emulated only until that ends."""
        return self

    def under(self, formats: Formats, x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
        """The product under any recipe."""
        return product(x, weight, formats if self.is_active else EXACT, self.state, ends)

    @property
    def name(self) -> str:
        """Its layer's name, with a star for what differs among the experts that it serves."""
        words = zip(*(layer.split(".") for layer in self.layers), strict=True)
        return ".".join(own[0] if len(set(own)) == 1 else "*" for own in words)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_compiling() -> None:
    """Runs as the compiler traces, and is no part of the graph."""
    Gemm.were_compiled = True


class Seam(NamedTuple):
    """A method of a module, and the function that is to take its place."""

    module: nn.Module
    method: str
    replacement: Callable[..., Any]
    gemms: Sequence[Gemm]


def seam_of(tap: Tap) -> Seam:
    """Raises for a layer whose products fpq cannot reach."""
    module: Any = tap.module
    classes, gemms, method = class_names(module), [Gemm(tap.layers)], "forward"
    function: Callable[..., Any] = _intercepted
    if any(map(is_quantized, module.parameters(recurse=False))):
        raise _refusal(tap.layers, "its weight is already quantized")
    if stack := ExpertsModule.of(tap.layers[0].rsplit(".", 2)[0], module):
        roles = len(stack.projections(0)) + 1
        gemms, function = (
            [Gemm(tap.layers[n::roles]) for n in range(roles)],
            partial(_experts, stack),
        )
    elif "GroupedExperts" in classes:
        roles = len(tap.layers) // len({layer.rsplit(".", 2)[-2] for layer in tap.layers})
        gemms = [Gemm(tap.layers[n::roles]) for n in range(roles)]
        if len(tap.weights) < roles:  # Its first two projections are one matrix.
            gemms[:2] = [Gemm([*gemms[0].layers, *gemms[1].layers])]
    elif hasattr(module, "_forward_impl") and not isinstance(module, nn.Linear):
        method, function = "_forward_impl", _megatron
    elif isinstance(module, nn.Linear) and hasattr(module, "num_linears"):
        method, function = "_linear", _titan
    elif "forward" not in vars(module) and type(module).forward is nn.Linear.forward:
        function = _linear
    elif "forward" not in vars(module) and is_conv1d(module):
        function = _conv1d
    elif any(kind.__module__.startswith("transformer_engine") for kind in type(module).__mro__):
        raise _refusal(tap.layers, "Transformer Engine multiplies in kernels of its own")
    own = getattr(module, method)
    replacement = update_wrapper(partial(function, module, own, gemms), own, (), ())
    return Seam(module, method, replacement, gemms)


def _refusal(layers: Sequence[str], why: str) -> FpqError:
    return FpqError(
        f"cannot emulate {layers[0] or 'the model'}: {why}. Leave it out with exclude=."
    )


def _linear(module: Any, _: object, gemms: Sequence[Gemm], input: Tensor) -> Tensor:
    return gemms[0](input, module.weight, module.bias)


def _conv1d(module: Any, _: object, gemms: Sequence[Gemm], x: Tensor) -> Tensor:
    return gemms[0](x, module.weight.T, module.bias)


def _titan(
    _: Any, __: object, gemms: Sequence[Gemm], x: Tensor, weight: Tensor, bias: Any
) -> Tensor:
    return gemms[0](x, weight.flatten(0, -2), None if bias is None else bias.flatten())


def _megatron(
    module: Any,
    own: Any,
    gemms: Sequence[Gemm],
    input: Tensor,
    weight: Tensor,
    bias: Any,
    **how: Any,
) -> Tensor:
    """Megatron's own function also exchanges the input and its gradient between ranks."""
    if how.get("grad_output_buffer") is not None:
        raise _refusal(gemms[0].layers, "Megatron defers its weight's gradient")
    mappings, group = sys.modules.get("megatron.core.tensor_parallel.mappings"), how.get("tp_group")
    if mappings and how.get("sequence_parallel"):
        input = mappings.gather_from_sequence_parallel_region(input, True, group=group)
    elif mappings and how.get("allreduce_dgrad"):
        input = mappings.copy_to_tensor_model_parallel_region(input, group=group)
    return gemms[0](input, weight, bias)


def _experts(
    stack: ExpertsModule,
    module: Any,
    _: object,
    gemms: Sequence[Gemm],
    hidden_states: Tensor,
    *args: Tensor,
    **kwargs: Tensor,
) -> Tensor:
    """Runs transformers' experts as grouped GEMMs, on the tokens sorted by expert."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    first, second = (getattr(module, name) for name in stack.weights)
    first, second = (first.mT, second.mT) if stack.input_first else (first, second)
    numbers = torch.arange(len(first), device=x.device)
    if stack.is_dense:
        # Every expert has a copy of every token, which is zero unless it was routed there.
        owners = numbers.repeat_interleave(len(x) // len(first)).where(x.any(1), len(first))
        choices, shares = owners[:, None], x.new_ones(len(x), 1)
    else:
        choices, shares = (t.reshape(len(x), -1) for t in [*args, *kwargs.values()][:2])
    experts, order = choices.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, numbers, right=True)

    def biased(y: Tensor, name: str) -> Tensor:
        bias = getattr(module, f"{name}_bias", None)
        return y if bias is None else y + bias[experts.clamp(max=len(first) - 1)].to(y.dtype)

    routed, projections = x[order // choices.shape[1]], stack.projections(first.shape[1])
    parts = [
        gemm(routed, first[:, own], None, ends)
        for gemm, (_, own) in zip(gemms, projections, strict=False)
    ]
    is_joined = getattr(module, "is_concatenated", True)
    hidden = torch.cat(parts, 1) if is_joined else torch.stack(parts, 2).flatten(1)
    y = biased(
        gemms[-1](stack.activate(biased(hidden, stack.weights[0])), second, None, ends), "down_proj"
    )
    y = y[order.argsort()].view(*choices.shape, -1) * (shares * (choices < len(first)))[..., None]
    return y.sum(1).to(x.dtype).view(hidden_states.shape)


def _intercepted(
    _: Any, own: Callable[..., Any], gemms: Sequence[Gemm], *args: Any, **kwargs: Any
) -> Any:
    """Runs a module's own code, which must make just the products that fpq expects of it."""
    with (products := _Interception(gemms)):
        result = own(*args, **kwargs)
    if products.count != len(gemms):
        raise _refusal(gemms[0].layers, "it does not multiply as a linear layer does")
    return result


class _Interception(TorchFunctionMode):
    """Gives the matrix products that are made within it to the gemms in turn."""

    def __init__(self, gemms: Sequence[Gemm]) -> None:
        super().__init__()
        self.gemms, self.count, self.has_gradients = gemms, 0, torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear:
            call = (*args, *kwargs.values())
        elif func is torch._grouped_mm:
            call = args[0], args[1].mT, None, kwargs["offs"]
        elif func in _MATMULS and args[1].dim() == 2:
            call = args[0], args[1].T
        elif func is torch.addmm and not kwargs:
            call = args[1], args[2].T, args[0]
        else:
            return func(*args, **kwargs)
        # Within an autograd function of the module's own, the backward pass would stay exact.
        if self.count == len(self.gemms) or torch.is_grad_enabled() != self.has_gradients:
            raise _refusal(self.gemms[0].layers, "it does not multiply as a linear layer does")
        self.count += 1
        return self.gemms[self.count - 1](*call)
