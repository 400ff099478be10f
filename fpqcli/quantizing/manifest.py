"""Decides every array, shard and setting of the new checkpoint, before any byte is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.rescalings import SMOOTHED_NORMS
from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, model_config, plain_tensor
from fpqcli.checkpoints.writing.header import HeaderEntry
from fpqcli.errors import FileError
from fpqcli.quantizing.assignment import Assignment, ScaleGroup
from fpqcli.quantizing.decoding import PROVENANCE, is_decoded
from fpqcli.quantizing.encoded import CacheScales
from fpqcli.quantizing.provenance import provenance_of
from fpqcli.quantizing.stacks import Stack, with_layers
from fpqcli.quantizing.targets.target import Contents
from fpqcli.results.report import CommandReport, Skipped
from fpqcli.results.rows import Row, grouped, identity, size_keys, size_totals

#: A shard's header, which readers hold whole, grows with its tensors.
_SHARD_BYTES, _SHARD_TENSORS = 5 * 10**9, 10_000


@dataclass(frozen=True, slots=True)
class Item:
    """What is written in one go: a group of weights, or without a group one copied tensor."""

    tensors: list[TensorInfo]
    group: ScaleGroup | None = None
    #: Set if the one tensor is a stack that is written whole.
    stack: Stack | None = None

    def entries(self) -> Iterator[HeaderEntry]:
        """Every array that the item adds to its shard."""
        for tensor in self.tensors:
            if self.stack and self.group and (stack_arrays := self.group.target.stack_arrays):
                yield from stack_arrays(self.stack)
            elif self.group:
                yield from filter(None, self.group.arrays(tensor))
            else:
                yield HeaderEntry(tensor.name, array_of(tensor).dtype, array_of(tensor).shape)


@dataclass
class Manifest:
    """Everything that will be written: the items of each shard, and the configuration."""

    #: The input, with the tensors as they are written: decoded, and split by expert.
    checkpoint: Checkpoint
    assignment: Assignment
    #: The group of each weight that is quantized.
    groups: dict[TensorInfo, ScaleGroup]
    shards: list[list[Item]]
    #: The whole of config.json.
    config: dict[str, Any]
    #: Of all the arrays.
    total_bytes: int

    def report(self) -> CommandReport:
        """A report with a row for each layer that is quantized, or else that is decoded."""
        layers, groups = self.assignment.layers, self.groups
        rows = [_row(t, groups[t]) for t in layers.checkpoint.tensors if t in groups]
        rows = rows or [_decoded_row(t) for t in self.checkpoint.tensors if is_decoded(t)]
        # Experts that stay stacked are listed under the stack's name.
        written = set(self.checkpoint.tensors)
        stack_of = {t: s.tensor for s in layers.stacks if s.tensor in written for t in s.layers}
        reasons = {stack_of.get(item.tensor, item.tensor): item.reason for item in layers.skipped}
        return CommandReport(
            command="quantize",
            source=self.checkpoint.label,
            backend="cpu",
            rows=rows,
            totals=size_totals(rows),
            columns=list(rows[0]),
            skipped=[Skipped(tensor, reason) for tensor, reason in reasons.items()],
            findings=layers.findings,
        )


def manifest_of(assignment: Assignment) -> Manifest:
    """Divides all the tensors into shards, and writes the configuration."""
    cache_scales = assignment.cache_scales
    layers = assignment.layers
    groups = {tensor: group for group in assignment.groups for tensor in group.tensors}
    quantized = [stack for stack in layers.stacks if stack.experts[0][0] in groups]
    config = dict(model_config(layers.checkpoint))
    target, label = layers.target, layers.checkpoint.label
    if cache_scales and not target.holds_activations:
        raise FileError(label, f"{target.label} cannot hold KV-cache scales.")
    if target.stack_arrays:
        if left := next((stack for stack in layers.stacks if stack not in quantized), None):
            problem = f"{left.tensor.name} would stay as it is, which {target.label} cannot say"
            raise FileError(label, f"{problem}. Use {target.formats_text}.")
        checkpoint = layers.stacked
        items = {s.tensor: Item([s.tensor], groups[s.experts[0][0]], s) for s in quantized}
    else:
        is_always_split = (stacks := layers.stacked.family.stacks) and stacks.is_always_split
        checkpoint = with_layers(layers.stacked, layers.stacks if is_always_split else quantized)
        items = {t: i for g in assignment.groups for i in [Item(g.tensors, g)] for t in g.tensors}
        _require_free_names(checkpoint, groups)
    if schemes := {tensor.name: group.scheme for tensor, group in groups.items()}:
        contents = Contents(checkpoint, schemes, layers.stacks, layers.fusions, bool(cache_scales))
        config["quantization_config"] = target.quantization_config(contents)
        config[PROVENANCE] = provenance_of(assignment)
    if assignment.norms:
        config[SMOOTHED_NORMS] = list(assignment.norms)
    tensors = [*assignment.with_norms(checkpoint).tensors, *_cache_tensors(cache_scales)]
    ordered = (items.get(tensor) or Item([tensor]) for tensor in tensors)
    shards, total_bytes = _shards(list({id(item): item for item in ordered}.values()))
    return Manifest(checkpoint, assignment, groups, shards, config, total_bytes)


def array_of(tensor: TensorInfo) -> Array:
    """The array that holds a tensor that is not quantized."""
    return tensor.values or tensor.arrays[0]


def _cache_tensors(cache_scales: list[CacheScales]) -> Iterator[TensorInfo]:
    for scales in cache_scales:
        for name, scale in (("k_scale", scales.key), ("v_scale", scales.value)):
            array = Array("float32", (1,), partial(np.full, 1, scale, np.float32))
            yield plain_tensor(f"{scales.module}.{name}", array)


def _require_free_names(checkpoint: Checkpoint, groups: dict[TensorInfo, ScaleGroup]) -> None:
    scales = {t.name for t in checkpoint.tensors if t.name.endswith(("_scale", "_packed"))}
    for tensor, group in groups.items() if scales else ():
        for name in scales.intersection(e.name for e in filter(None, group.arrays(tensor))):
            problem = f"quantizing {tensor.name} would replace {name}"
            raise FileError(checkpoint.label, f"{problem}. Leave it as it is with --exclude.")


def most_shards(checkpoint: Checkpoint, total_bytes: int) -> int:
    """An upper bound on the number of shards that `total_bytes` will be written in."""
    cuts = 2 * total_bytes // _SHARD_BYTES + len(checkpoint.tensors) // _SHARD_TENSORS
    sources = {_source(tensor) for tensor in checkpoint.tensors if tensor.values or tensor.arrays}
    return len(sources) + cuts


def _source(tensor: TensorInfo) -> object:
    return extent.file if (extent := array_of(tensor).extent) else None


def _shards(items: list[Item]) -> tuple[list[list[Item]], int]:
    """Those of the input, cut further where they are too large. Also counts the bytes."""
    shards: list[list[Item]] = []
    total = 0
    sources, last = {}, None
    for item in items:
        # What has no place in a file of its own, such as one expert, goes with its neighbour.
        sources[id(item)] = last = _source(item.tensors[0]) or last
    first = next(filter(None, sources.values()), None)
    for group in grouped(items, lambda item: sources[id(item)] or first).values():
        room = places = 0
        for item in group:
            size = sum(entry.nbytes for entry in item.entries())
            if size > room or places <= 0:
                shards.append([])
                room, places = _SHARD_BYTES, _SHARD_TENSORS
            shards[-1].append(item)
            room, places, total = room - size, places - len(item.tensors), total + size
    return shards, total


def _row(tensor: TensorInfo, group: ScaleGroup) -> Row:
    fmt, (codes, scales, tensor_scale, _) = group.named, group.arrays(tensor)
    size = Size(codes.nbytes, scales.nbytes + (tensor_scale.nbytes if tensor_scale else 0))
    row = identity(tensor, fmt.element.dtype, fmt.name, False, "stored")
    return (
        row
        | size_keys(size, tensor.numel)
        | {"weight_only": not group.scheme.activations, "method": group.method.name}
    )


def _decoded_row(tensor: TensorInfo) -> Row:
    row = identity(tensor, tensor.dtype, tensor.dtype, False, "stored")
    return (
        row | size_keys(Size(tensor.nbytes), tensor.numel) | {"weight_only": True, "method": None}
    )
