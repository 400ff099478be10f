"""Decides every array, shard and setting of the new checkpoint, before any byte is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from fpq_kernels.internal import Format, parse_format
from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.containers.dtypes import BITS, HIGH_PRECISION
from fpqcli.checkpoints.dumps import Dump
from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, conv1d_weights, model_config
from fpqcli.checkpoints.writing.header import CODES, HeaderEntry
from fpqcli.engines import roles
from fpqcli.engines.fusion import FusedLayers
from fpqcli.engines.loading import loading_notes
from fpqcli.engines.targets import knows_all_unquantized
from fpqcli.errors import FileError, FpqError
from fpqcli.findings import Finding
from fpqcli.results.report import CommandReport
from fpqcli.results.rows import Row, grouped, identity, size_keys, size_totals
from fpqcli.settings.rules import Selection
from fpqcli.workflows.quantize import compressed_tensors
from fpqcli.workflows.quantize.compressed_tensors import Arrays, WrittenScheme
from fpqcli.workflows.quantize.layers import LinearLayers, find_layers

#: A shard's header, which readers hold whole, grows with its tensors.
_SHARD_BYTES, _SHARD_TENSORS = 5 * 10**9, 10_000


@dataclass(frozen=True, slots=True)
class Item:
    """Weights that share a tensor scale, or without a scheme one tensor that is copied."""

    tensors: list[TensorInfo]
    scheme: WrittenScheme | None = None
    input_amax: float = 0.0

    def arrays(self, tensor: TensorInfo) -> Arrays:
        """The arrays that one of the weights is written as."""
        assert self.scheme is not None
        return compressed_tensors.arrays_of(tensor.name, tensor.view.matrix, self.scheme)

    def entries(self) -> Iterator[HeaderEntry]:
        """Every array that the item adds to its shard."""
        for tensor in self.tensors:
            if self.scheme:
                yield from filter(None, self.arrays(tensor))
            else:
                yield HeaderEntry(tensor.name, array_of(tensor).dtype, array_of(tensor).shape)


@dataclass
class Manifest:
    """Everything that will be written: the items of each shard, and the configuration."""

    checkpoint: Checkpoint
    layers: LinearLayers
    shards: list[list[Item]]
    #: The whole of config.json.
    config: dict[str, Any]
    #: Of all the arrays.
    total_bytes: int

    def report(self) -> CommandReport:
        """A report with a row for each quantized layer."""
        items = {
            t: item for shard in self.shards for item in shard if item.scheme for t in item.tensors
        }
        rows = [
            _row(tensor, items[tensor]) for tensor in self.checkpoint.tensors if tensor in items
        ]
        return CommandReport(
            command="quantize",
            source=self.checkpoint.label,
            backend="cpu",
            rows=rows,
            totals=size_totals(rows),
            columns=list(rows[0]),
            skipped=self.layers.skipped,
            findings=self.layers.findings,
        )


def manifest_of(checkpoint: Checkpoint, selection: Selection, dump: Dump | None) -> Manifest:
    """Gives each layer its scheme, and divides all the tensors into shards."""
    if not any(rule.formats for rule in selection.rules):
        raise FpqError("name a format with --format nvfp4, or pass a plan with --config plan.toml.")
    _require_one_plain_model(checkpoint)
    layers = find_layers(checkpoint, selection)
    recordings = dump.recordings(checkpoint) if dump else {}
    format_of = partial(_format_of, selection, checkpoint.label)
    transposed = {tensor for tensor, found in recordings.items() if found.input_first}
    layers.keep_unquantized_if(
        partial(_obstacle, format_of, transposed | conv1d_weights(checkpoint.tensors))
    )
    layers.require_any(checkpoint.label)

    items: dict[TensorInfo, Item] = {}
    for unit in layers.units:
        ranges = layers.fusions.input_ranges(
            unit, lambda t: recordings[t].amax if t in recordings else None
        )
        for tensor in unit if dump and not ranges else ():
            message = "it is not in the dump, so its inputs stay in high precision."
            layers.findings.append(Finding("not-in-dump", "warning", tensor.name, message))
        fmt = format_of(unit)
        assert fmt is not None
        scheme = WrittenScheme(fmt, bool(ranges))
        for tensors in layers.fusions.scale_sets(unit):
            items |= dict.fromkeys(tensors, Item(tensors, scheme, ranges.get(tensors[0], 0.0)))
    _require_free_names(checkpoint, items)
    formats = {tensor: item.scheme.format for tensor, item in items.items() if item.scheme}
    layers.findings += loading_notes(checkpoint, formats)
    ordered = (items.get(tensor) or Item([tensor]) for tensor in checkpoint.tensors)
    shards, total_bytes = _shards(list({id(item): item for item in ordered}.values()))
    config = model_config(checkpoint) | {"quantization_config": _described(checkpoint, items)}
    return Manifest(checkpoint, layers, shards, config, total_bytes)


def array_of(tensor: TensorInfo) -> Array:
    """The array that holds a tensor that is not quantized."""
    return tensor.values or tensor.arrays[0]


def _require_one_plain_model(checkpoint: Checkpoint) -> None:
    label = checkpoint.label
    if prefix := checkpoint.archives[0][0]:
        problem = f"it is a folder of checkpoints, such as {prefix.rstrip('/')}"
        raise FileError(label, f"{problem}. Pass one model's folder or file.")
    if model_config(checkpoint).get("quantization_config"):
        raise FileError(label, "it is already quantized. Start from the high-precision original.")
    for tensor in checkpoint.tensors:
        writable = tensor.dtype in CODES and BITS[tensor.dtype] >= 8
        if tensor.kind == "unsupported" or not (writable or tensor.copies):
            problem = f"{tensor.name} cannot be copied ({tensor.reason or tensor.dtype})"
            raise FileError(label, f"{problem}. Start from a high-precision original.")


def _format_of(selection: Selection, source: str, unit: FusedLayers) -> Format | None:
    asked = grouped(unit, lambda tensor: selection.settings(tensor.name).formats)
    (names, (first, *_)), *others = asked.items()
    if others:
        problem = f"{first.name} and {others[0][1][0].name} have different formats"
        raise FileError(source, f"{problem}, but engines fuse them. Give them the same rule.")
    if names is None:
        return None
    if len(names) > 1:
        problem = f"{first.name} is given {' and '.join(names)}, and can have only one"
        raise FileError(source, f"{problem}. `fpq plan` chooses between formats.")
    if not compressed_tensors.can_hold(fmt := parse_format(names[0])):
        problem = f"compressed-tensors cannot hold {first.name} as {fmt}"
        raise FileError(source, f"{problem}. Use nvfp4, mxfp8 or mxfp4.")
    return fmt


def _obstacle(
    format_of: "partial[Format | None]", transposed: set[TensorInfo], unit: FusedLayers
) -> str | None:
    if (fmt := format_of(unit)) is None:
        return "no rule gives it a format"
    if not transposed.isdisjoint(unit):
        return "a Conv1D layer: compressed-tensors loads only nn.Linear"
    for tensor in unit:
        if (width := tensor.view.matrix[1]) % fmt.block_cols:
            return f"ragged blocks: {width} inputs are no multiple of {fmt}'s {fmt.block_cols}"
    return None


def _require_free_names(checkpoint: Checkpoint, items: dict[TensorInfo, Item]) -> None:
    scales = {t.name for t in checkpoint.tensors if t.name.endswith(("_scale", "_packed"))}
    for tensor, item in items.items() if scales else ():
        for name in scales.intersection(entry.name for entry in filter(None, item.arrays(tensor))):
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
    for group in grouped(items, lambda item: _source(item.tensors[0])).values():
        room = places = 0
        for item in group:
            size = sum(entry.nbytes for entry in item.entries())
            if size > room or places <= 0:
                shards.append([])
                room, places = _SHARD_BYTES, _SHARD_TENSORS
            shards[-1].append(item)
            room, places, total = room - size, places - len(item.tensors), total + size
    return shards, total


def _described(checkpoint: Checkpoint, items: dict[TensorInfo, Item]) -> dict[str, Any]:
    schemes = {tensor.name: item.scheme for tensor, item in items.items() if item.scheme}
    left = [
        t.name
        for t in checkpoint.tensors
        if t not in items
        and t.dtype in HIGH_PRECISION
        and ((len(t.shape or ()) == 2 and t.name.endswith(".weight")) or t.view.parts > 1)
    ]
    every_linear = knows_all_unquantized(checkpoint, left) and not any(
        roles.is_head(name) or roles.is_embedding(name) for name in schemes
    )
    return compressed_tensors.quantization_config(schemes, left, every_linear)


def _row(tensor: TensorInfo, item: Item) -> Row:
    assert item.scheme is not None
    fmt, (codes, scales, tensor_scale, _) = item.scheme.format, item.arrays(tensor)
    size = Size(codes.nbytes, scales.nbytes + (tensor_scale.nbytes if tensor_scale else 0))
    row = identity(tensor, fmt.element.dtype, fmt.name, False, "stored")
    return row | size_keys(size, tensor.numel) | {"weight_only": not item.scheme.activations}
