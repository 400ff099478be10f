"""A model whose weights stay in its checkpoint until they are used."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.engines.roles import is_tower
from fpqcli.errors import FileError
from fpqcli.models.experts import ExpertsModule
from fpqcli.models.job import chosen_device
from fpqcli.models.linear_layers import is_conv1d
from fpqcli.models.sources import Source, whole_tensor
from fpqcli.models.streaming import layers
from fpqcli.models.streaming.attention import attend_in_bands
from fpqcli.models.streaming.kv_cache import Change, KvTap, tap_attention, through_cache
from fpqcli.models.streaming.layers import Context, StreamedLinear, WeightCache
from fpqcli.models.streaming.placement import Placement
from fpqcli.models.streaming.skeleton import (
    AbsentWeight,
    build_skeleton,
    decoder_and_blocks,
    stored_tensors,
)
from fpqcli.models.streaming.variants import PLAIN, KvCache, Variant

_CACHE_BYTES = 1 << 28


class StreamedModel:
    """Places every tensor of a variant in the architecture, or raises. It reads no weight yet."""

    def __init__(
        self, variant: Variant, dtype: torch.dtype, device: str, weights: WeightCache
    ) -> None:
        self.variant, self.label = variant, variant.checkpoint.label
        self.context = Context(dtype, device, weights)
        self.module = build_skeleton(variant.config, self.label, dtype, device)
        self.decoder, self.blocks = decoder_and_blocks(self.module, self.label)
        self.text_config = self.module.config.get_text_config()
        attend_in_bands(self.module)
        self.linears: list[StreamedLinear] = []
        self.embedding: StreamedLinear
        #: By the name of each attention module.
        self.kv_taps: dict[str, KvTap] = {}
        #: The parameters that are loaded whole, such as norms, by the number of their block.
        self._small: dict[int | None, list[tuple[Any, str, TensorInfo]]] = {}
        self._placement = Placement(variant.checkpoint, self.module)
        numbers = {part: n for n, block in enumerate(self.blocks) for part in block.modules()}
        for name, module in self.module.named_modules():
            if is_tower(f"{name}."):
                module._parameters.clear()
            else:
                self._place(name, module, numbers.get(module))
        self._placement.require_all_placed()
        self._load(None)
        if variant.kv_cache:
            self.tap_kv_cache(partial(self._through_cache, variant.kv_cache))

    @cached_property
    def widest(self) -> int:
        """The most inputs or outputs that a layer of a block has."""
        return max(max(layer.source.shape) for layer in self.linears if layer.block is not None)

    @property
    def hidden_size(self) -> int:
        """The width of what passes from block to block."""
        width: int = self.module.get_input_embeddings().embedding_dim
        return width

    @contextmanager
    def loaded(self, *blocks: int) -> Iterator[None]:
        """Holds what these blocks need, and afterwards frees it with every cached weight."""
        try:
            for number in blocks:
                self._load(number)
            yield
        finally:
            for module, key, _ in (small for n in blocks for small in self._small.get(n, ())):
                _set(module, key, getattr(module, key).to("meta"))
            self.context.latest = None
            self.context.cache.clear()

    def with_variant(self, variant: Variant) -> "StreamedModel":
        """Another model with this one's arithmetic, device and cache of weights."""
        return StreamedModel(variant, self.context.dtype, self.context.device, self.context.cache)

    def tap_kv_cache(self, change: Change) -> None:
        """Passes each attention's keys and values through `change`."""
        names = {module: name for name, module in self.module.named_modules()}
        for number, block in enumerate(self.blocks):
            if found := tap_attention(block, number, change):
                self.kv_taps[f"{names[block]}.{found[0]}"] = found[1]
        if not self.kv_taps:
            raise FileError(
                self.label, f"fpq cannot reach the KV cache of {type(self.module).__name__}."
            )

    def attention_name(self, block: int) -> str:
        """What the checkpoint calls the attention of a block whose cache is tapped."""
        name = next(name for name, tap in self.kv_taps.items() if tap.block == block)
        layer = next(layer for layer in self.linears if layer.name.startswith(f"{name}."))
        return layer.source.name.removesuffix(f"{layer.name.removeprefix(name)}.weight")

    def require_cache_reached(self) -> None:
        """Raises if the model has run, and no attention used the cache that it was given."""
        if self.kv_taps and not any(tap.was_called for tap in self.kv_taps.values()):
            raise FileError(
                self.label, f"fpq cannot reach the KV cache of {type(self.module).__name__}."
            )

    def _through_cache(self, cache: KvCache, block: int, *exact: Tensor) -> tuple[Tensor, Tensor]:
        scales = map(torch.tensor, cache.scales.get(block, (1.0, 1.0)))
        found = list(map(partial(through_cache, cache.format), exact, scales))
        if halfway := self.context.halfway:
            name = next(name for name, tap in self.kv_taps.items() if tap.block == block)
            found = list(map(partial(halfway.between, name, "kv_cache"), exact, found))
        return found[0], found[1]

    def _place(self, name: str, module: Any, block: int | None) -> None:
        streamed: tuple[str, ...] = ("weight",)
        if stack := ExpertsModule.of(name, module):
            streamed = (*stack.weights, *(f"{attribute}_bias" for attribute in stack.weights))
            experts = [self._expert(stack, n, block) for n in range(len(module.down_proj))]
            module.forward = partial(layers.run_experts, stack, experts)
        elif module is self.module.get_input_embeddings():
            table = StreamedLinear(name, None, self._source(name, module), PLAIN, self.context)
            self.embedding = table
            # Some models ask which device this is on. It takes the memory of one value.
            stand_in = torch.full(
                (1,), torch.nan, dtype=self.context.dtype, device=self.context.device
            )
            _set(module, "weight", stand_in.expand(table.source.shape))
            module.padding_idx, module.forward = None, partial(layers.run_embedding, module, table)
        elif isinstance(module, nn.Linear) or is_conv1d(module):
            layer = self._linear(name, block, self._source(name, module))
            layer.bias = lambda: module.bias
            _set(module, "weight", module.weight.as_subclass(AbsentWeight))
            is_usual = is_conv1d(module) or type(module).forward is nn.Linear.forward
            module.forward = layer if is_usual else partial(layers.run_subclass, module, layer)
        else:
            streamed = ()
        for key, empty in stored_tensors(module):
            if key not in streamed:
                tensor = self._placement.require(self._untied(f"{name}.{key}"), tuple(empty.shape))
                self._small.setdefault(block, []).append((module, key, tensor))

    def _source(self, name: str, module: Any) -> Source:
        rows, cols = module.weight.shape
        shape = (cols, rows) if is_conv1d(module) else (rows, cols)
        return self._placement.matrix(self._untied(f"{name}.weight"), shape, is_conv1d(module))

    def _untied(self, name: str) -> str:
        """A tied parameter is in the file under either of its names."""
        ties: dict[str, str] = self.module.all_tied_weights_keys
        others = [b if a == name else a for a, b in ties.items() if name in (a, b)]
        return next(filter(self._placement.find, (name, *others)), name)

    def _linear(self, name: str, block: int | None, source: Source) -> StreamedLinear:
        self.linears.append(
            StreamedLinear(name, block, source, self.variant.scheme_of(source), self.context)
        )
        return self.linears[-1]

    def _expert(
        self, stack: ExpertsModule, number: int, block: int | None
    ) -> dict[str, StreamedLinear]:
        hidden, inner = stack.module.down_proj.shape[1:][:: -1 if stack.input_first else 1]
        roles = [
            (role, stack.weights[0], stored_bias)
            for role, stored_bias in stack.projections(2 * inner)
        ]
        found = {}
        for role, stacked, channels in (*roles, ("down_proj", "down_proj", slice(None))):
            shape = (hidden, inner) if role == "down_proj" else (inner, hidden)
            name = f"{stack.name}.{number}.{role}"
            layer = found[role] = self._linear(
                name, block, self._placement.expert(stack, number, role, shape)
            )
            if (biases := getattr(stack.module, f"{stacked}_bias", None)) is not None:
                stored_bias = self._placement.find(f"{name}.bias")
                tensor = stored_bias or self._placement.require(
                    f"{stack.name}.{stacked}_bias", tuple(biases.shape)
                )
                layer.bias = cache(
                    partial(self._bias, tensor, () if stored_bias else (number, channels))
                )
        return found

    def _bias(self, tensor: TensorInfo, place: tuple[Any, ...]) -> Tensor:
        return whole_tensor(tensor)[place].to(self.context.device, self.context.dtype, copy=True)

    def _load(self, block: int | None) -> None:
        for module, key, tensor in self._small.get(block, ()):
            empty = getattr(module, key)
            _set(
                module,
                key,
                whole_tensor(tensor).to(self.context.device, empty.dtype).view(empty.shape),
            )


def _set(module: Any, key: str, values: Tensor) -> None:
    (module._parameters if key in module._parameters else module._buffers)[key] = values


def streamed_models(variants: Sequence[tuple[Variant, str]], device: str) -> list[StreamedModel]:
    """Builds a model for each variant and name of a dtype. They share one cache of weights."""
    device = chosen_device(device)
    weights = WeightCache(
        _CACHE_BYTES if device == "cpu" else torch.cuda.mem_get_info(device)[0] // 3
    )
    return [StreamedModel(v, getattr(torch, dtype), device, weights) for v, dtype in variants]


def plain_model(checkpoint: Checkpoint, device: str) -> StreamedModel:
    """A checkpoint's model in fp32, with any quantized weight decoded and no input quantized."""
    return streamed_models([(Variant.plain(checkpoint), "float32")], device)[0]
