"""Linear layers, experts and embeddings that read their weights as they are called."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fpq_kernels.checked import fake_quantize, measure
from fpq_kernels.internal import parse_format
from fpqcli.models.experts import ExpertsModule, Route
from fpqcli.models.sources import Source
from fpqcli.models.streaming.variants import Scheme

if TYPE_CHECKING:
    from fpqcli.models.streaming.explaining import Halfway

#: A tensor, or anything else that has `nbytes`.
W = TypeVar("W", bound=Any)
#: Called with a layer, its inputs as a matrix, and how many of those rows each sequence has.
Observer = Callable[["StreamedLinear", Tensor, Sequence[int]], None]


class WeightCache:
    """Keeps the weights that are read first, up to a budget. Later ones are read at each use."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes, self.used_bytes = budget_bytes, 0
        self.weights: dict[object, Any] = {}

    def get(self, key: object, read: Callable[[], W]) -> W:
        """Returns the weight with this key, reading it if need be."""
        weight: W = self.weights[key] if key in self.weights else read()
        if key not in self.weights and self.used_bytes + weight.nbytes <= self.budget_bytes:
            self.weights[key], self.used_bytes = weight, self.used_bytes + weight.nbytes
        return weight

    def clear(self) -> None:
        """Frees every weight."""
        self.weights, self.used_bytes = {}, 0


@dataclass
class Context:
    """What the layers of one model share."""

    dtype: torch.dtype
    device: str
    cache: WeightCache
    #: How many sequences the current call has.
    sequences: int = 1
    observer: Observer | None = None
    #: Called with each stack of experts that runs, its input, and the rows that each expert gets.
    on_experts: Callable[["Routing"], None] | None = None
    #: Set while the damage is being split among the layers. It then makes every product.
    halfway: "Halfway | None" = None
    #: The latest input that was quantized, its scheme, and the results. q, k and v share one.
    latest: tuple[Tensor, object, Tensor, Counter[str]] | None = None

    @property
    def gemm_dtype(self) -> torch.dtype:
        """Most CPUs multiply bf16 very slowly. Rounding a product in fp32 gives the same."""
        return torch.float32 if self.device == "cpu" else self.dtype


@dataclass(eq=False)
class StreamedLinear:
    """One linear layer under its scheme."""

    #: The name of its module, and the number of its block if it is in one.
    name: str
    block: int | None
    source: Source
    scheme: Scheme
    context: Context
    bias: Callable[[], Tensor | None] = lambda: None
    #: How many quantized inputs it has had, and how many of them clipped or flushed.
    counts: Counter[str] = field(default_factory=Counter)

    def __call__(self, x: Tensor, lengths: Sequence[int] | None = None) -> Tensor:
        dtype, bands = self.context.gemm_dtype, self.source.bands
        x, bias = self.inputs(x, lengths).to(dtype), self.bias()
        if self.context.halfway:
            y = self.context.halfway.product(self, x)
            return (y if bias is None else y + bias).to(self.context.dtype)
        biases = [None if bias is None else bias[band].to(dtype) for band in bands]
        if len(bands) == 1:
            return nn.functional.linear(x, self.weight(bands[0]), biases[0]).to(self.context.dtype)
        y = x.new_empty(*x.shape[:-1], self.source.shape[0], dtype=self.context.dtype)
        for band, band_bias in zip(bands, biases, strict=True):
            y[..., band] = nn.functional.linear(x, self.weight(band), band_bias)
        return y

    def weight(self, band: slice) -> Tensor:
        """Some rows of the weight, as the GEMM takes them."""
        # A head is shared with its embedding, and with the other variants that leave it plain.
        key = self.source.tensor, self.source.name, band.start, self.scheme, self.context.dtype
        return self.context.cache.get(key, lambda: self.read(band))

    def read(self, band: slice) -> Tensor:
        """The same, without the cache."""
        context, scheme = self.context, self.scheme
        values = self.source.read(band).to(context.device)
        if scheme.round_weight:
            values = scheme.round_weight(band, values.float())
        values = values if scheme.gain == 1 else values * scheme.gain
        return values.to(context.dtype).to(context.gemm_dtype)

    def inputs(self, x: Tensor, lengths: Sequence[int] | None = None) -> Tensor:
        """The inputs as the GEMM gets them. `lengths` says how many rows each sequence has."""
        context, scheme, rows = self.context, self.scheme, x.reshape(-1, x.shape[-1])
        lengths = lengths or [len(rows) // context.sequences] * context.sequences
        if context.observer:
            context.observer(self, rows, lengths)
        if scheme.input_factors is not None:
            x = x * torch.from_numpy(scheme.input_factors).to(x)
        if scheme.input_format is None:
            return x
        how = scheme.input_format, scheme.input_amax
        if not (context.latest and context.latest[0] is x and context.latest[1] == how):
            context.latest = None
            context.latest = x, how, *_quantized(x.detach(), *how, lengths, not context.halfway)
        if context.halfway:
            return context.halfway.between(self.name, "input", x, context.latest[2])
        self.counts += context.latest[3]
        return context.latest[2]


def _quantized(
    x: Tensor, spelling: str, amax: float | None, lengths: Sequence[int], is_counted: bool
) -> tuple[Tensor, Counter[str]]:
    rows, counts = x.reshape(-1, x.shape[-1]).float(), Counter[str]()
    fmt = parse_format(spelling)
    is_dynamic = amax is None and fmt.has_one_amax
    parts = (
        [part for part in torch.split(rows, list(lengths)) if len(part)] if is_dynamic else [rows]
    )
    for found in (measure(part, fmt, amax) for part in parts if is_counted):
        # FP4 has no code for NaN, which would otherwise vanish here.
        counts.update(inputs=found.numel, nonfinite=found.nonfinite)
        counts.update(overflow=round((found.overflow_pct or 0) * found.numel / 100))
        counts.update(underflow=round((found.underflow_pct or 0) * found.numel / 100))
    values = [fake_quantize(part, fmt, amax) for part in parts]
    return (values[0] if len(values) == 1 else torch.cat(values)).view(x.shape).to(x.dtype), counts


class Routing(NamedTuple):
    """One call of a stack of experts."""

    stack: ExpertsModule
    experts: Sequence[dict[str, StreamedLinear]]
    x: Tensor
    routes: list[Route]

    def activations(self, number: int, routed: Tensor, lengths: Sequence[int]) -> Tensor:
        """The inputs of an expert's second matrix, given those of its first."""
        layers = self.experts[number]
        width = sum(layers[role].source.shape[0] for role in layers if role != "down_proj")
        hidden = routed.new_empty(len(routed), width)
        for role, channels in self.stack.projections(width):
            hidden[:, channels] = layers[role](routed, lengths)
        return self.stack.activate(hidden)


def run_experts(
    stack: ExpertsModule,
    experts: Sequence[dict[str, StreamedLinear]],
    hidden_states: Tensor,
    *args: Tensor,
    **kwargs: Tensor,
) -> Tensor:
    """Takes the place of a stack's `forward`. Only the experts that get a token are read."""
    x, context = hidden_states.reshape(-1, hidden_states.shape[-1]), experts[0]["down_proj"].context
    tokens = len(x) // len(experts) if stack.is_dense else len(x)
    routing = Routing(stack, experts, x, stack.routes(x, [*args, *kwargs.values()], len(experts)))
    if context.on_experts:
        context.on_experts(routing)
    y = torch.zeros_like(x)
    for number, rows, shares in routing.routes:
        owners = rows % tokens // (tokens // context.sequences)
        lengths = torch.bincount(owners, minlength=context.sequences).tolist()
        found = experts[number]["down_proj"](routing.activations(number, x[rows], lengths), lengths)
        y.index_add_(0, rows, (found if shares is None else found * shares).to(y.dtype))
    return y.view(hidden_states.shape)


def run_embedding(module: Any, table: StreamedLinear, ids: Tensor) -> Tensor:
    """Runs the module's own `forward`, which may scale its result, on only the rows it needs."""
    wanted, places = torch.unique(ids, return_inverse=True)
    picks = (
        (b, wanted[(wanted >= b.start) & (wanted < b.stop)] - b.start) for b in table.source.bands
    )
    rows = torch.cat([table.weight(band)[picked] for band, picked in picks if len(picked)])
    embedded: Tensor = _with_weight(module, rows.to(table.context.dtype), places)
    return embedded


def run_subclass(module: Any, layer: StreamedLinear, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs a linear layer that has a `forward` of its own."""
    weight = torch.cat([layer.weight(band) for band in layer.source.bands])
    if halfway := layer.context.halfway:
        exact = halfway.exact_weight(layer, slice(0, len(weight)))
        weight = halfway.between(layer.name, "weight", exact, weight)
    return _with_weight(module, weight.to(layer.context.dtype), layer.inputs(x), *args, **kwargs)


def _with_weight(module: Any, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    empty, module._parameters["weight"] = module._parameters["weight"], weight
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        module._parameters["weight"] = empty
