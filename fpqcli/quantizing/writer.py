"""Quantizes each weight a window at a time, and streams the arrays into their shards."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from fpq_kernels.internal import (
    Recipe,
    Window,
    bands,
    column_weights,
    patches,
    select_backend,
)
from fpqcli.checkpoints.containers.archive import Items
from fpqcli.checkpoints.tensors import ByParts, TensorInfo, planes_of
from fpqcli.checkpoints.writing import model_folder
from fpqcli.checkpoints.writing.header import HeaderEntry, empty_bytes, entry_bytes
from fpqcli.checkpoints.writing.model_folder import Companions
from fpqcli.checkpoints.writing.shard import Shard
from fpqcli.measuring.cases import BAND_ITEMS
from fpqcli.quantizing.assignment import ScaleGroup
from fpqcli.quantizing.encoded import Encoded
from fpqcli.quantizing.layers import weight_range
from fpqcli.quantizing.manifest import Item, Manifest, array_of
from fpqcli.quantizing.stacks import Stack
from fpqcli.runtime.progress import Advance, Progress
from fpqcli.runtime.read_ahead import reading_ahead

if TYPE_CHECKING:
    from fpq_kernels.internal import CpuBackend

_COPY_BYTES = 1 << 24


def needed_bytes(manifest: Manifest, companions: Companions) -> int:
    """An upper bound on the disk space that the new folder takes."""
    entries = (entry for shard in manifest.shards for item in shard for entry in item.entries())
    headers = sum(entry_bytes(entry, manifest.total_bytes) for entry in entries)
    headers += len(manifest.shards) * empty_bytes(model_folder.METADATA)
    described = 2 * headers + len(_config_text(manifest))
    return manifest.total_bytes + described + sum(file.size for file in companions.files.values())


def write_checkpoint(
    manifest: Manifest,
    companions: Companions,
    folder: Path,
    threads: int | None,
    progress: Progress,
) -> None:
    """Writes the shards, their index, the configuration and the model's other files."""
    checkpoint, count = manifest.checkpoint, len(manifest.shards)
    total = sum(tensor.numel for tensor in checkpoint.tensors)
    names = [model_folder.shard_name(n, count) for n in range(count)]

    def advance(done: int) -> None:
        progress(done, total)

    encoder = _Encoder(manifest, threads, advance)
    for name, file in companions.files.items():
        model_folder.copy_file(file, folder / name)
    for name, items in zip(names, manifest.shards, strict=True):
        entries = (entry for item in items for entry in item.entries())
        extents = [[e for t in item.tensors if (e := array_of(t).extent)] for item in items]
        shard = Shard(folder / name, entries, model_folder.METADATA)
        with shard, reading_ahead(extents) as step:
            for item in items:
                if item.stack:
                    encoder.write_stack(item.stack, list(item.entries()), shard)
                elif item.group:
                    encoder.write_group(item.group, shard)
                else:
                    _copy(item, shard, advance)
                step()
    if count > 1 or checkpoint.archive.has_index:
        places = (
            (entry.name, name)
            for name, items in zip(names, manifest.shards, strict=True)
            for item in items
            for entry in item.entries()
        )
        model_folder.write_index(folder, places, manifest.total_bytes)
    (folder / model_folder.CONFIG).write_text(_config_text(manifest), encoding="utf-8")


def _config_text(manifest: Manifest) -> str:
    return json.dumps(manifest.config, indent=2) + "\n"


class _Encoder:
    """Gives each weight the bytes that a calibration chose, or else those of its format."""

    def __init__(self, manifest: Manifest, threads: int | None, advance: Advance) -> None:
        self.manifest, self.advance = manifest, advance
        self.backend = cast("CpuBackend", select_backend("cpu", threads=threads))

    def write_group(self, group: ScaleGroup, shard: Shard) -> None:
        (ready, amax), stored = self._prepared(group), group.target.tensor_scale
        for tensor in group.tensors:
            arrays, width, fmt = group.arrays(tensor), tensor.view.matrix[1], group.scheme.format
            for window, codes, scales in self._pieces(tensor, ready.get(tensor), amax):
                _put_window(shard, arrays.codes, window, width, codes)
                if fmt.scale_bytes == 1:
                    _put_window(shard, arrays.scales, window, width, scales)
                else:  # These windows are whole rows of tiles.
                    first = 0 if fmt.is_one_block else window[0].start // fmt.block_rows
                    shard.put(
                        arrays.scales,
                        first * arrays.scales.nbytes // arrays.scales.shape[0],
                        scales,
                    )
            if arrays.tensor_scale:
                shard.put(arrays.tensor_scale, 0, stored(amax, fmt.scale_max))
            if arrays.input_scale and group.target.input_scale:
                shard.put(arrays.input_scale, 0, group.target.input_scale(group.input_amax, fmt))

    def write_stack(self, stack: Stack, entries: list[HeaderEntry], shard: Shard) -> None:
        """Writes each expert with the rows of its layers alternating."""
        block = self.manifest.groups[stack.experts[0][0]].scheme.format.block_cols
        for expert, layers in enumerate(stack.experts):
            ready, amax = self._prepared(self.manifest.groups[layers[0]])
            rows = layers[0].view.matrix[0]
            wholes = [np.empty((rows, len(layers), *e.shape[2:]), np.uint8) for e in entries]
            for n, layer in enumerate(layers):
                for (down, along), *parts in self._pieces(layer, ready.get(layer), amax):
                    span = slice(along.start // block, along.stop // block)
                    for whole, part in zip(wholes, parts, strict=True):
                        whole[down, n, span] = part.reshape(whole[down, n, span].shape)
            for entry, whole in zip(entries, wholes, strict=True):
                shard.put(entry, expert * whole.nbytes, whole)

    def _prepared(self, group: ScaleGroup) -> tuple[dict[TensorInfo, Encoded], float]:
        """The weights whose bytes are chosen, and the amax that the group's tensor scale is for."""
        provider = self.manifest.assignment.provider
        ready = {t: chosen for t in group.tensors if (chosen := provider(t.name))}
        if ready:  # The group's other weights, if any, are rounded under the same amax.
            return ready, next(iter(ready.values())).amax
        return ready, weight_range(group.tensors, self.backend, self.manifest.checkpoint.label)

    def _pieces(
        self, tensor: TensorInfo, ready: Encoded | None, amax: float
    ) -> Iterator[tuple[Window, Items, Items]]:
        """Yields windows that cover a weight, each with its codes and its scales."""
        rows, cols = shape = tensor.view.matrix
        if ready:
            yield (slice(0, rows), slice(0, cols)), ready.codes, ready.scales
            self.advance(tensor.numel)
            return
        group = self.manifest.groups[tensor]
        fmt, importance = (
            group.scheme.format,
            self.manifest.assignment.column_importance(tensor, group),
        )
        weights = None if importance is None else column_weights(importance)
        fixed = np.array([amax], np.float32) if fmt.has_tensor_scale else None
        recipe = Recipe(fmt, amax=fixed, weights=weights)
        plane = planes_of(array_of(tensor), tensor.view)(0)
        for window in (patches if fmt.scale_bytes == 1 else bands)(shape, BAND_ITEMS):
            x = plane.read(window)
            yield window, *self.backend.encode(x, recipe.for_window(*window))[:2]
            self.advance(x.array.size)


def _put_window(shard: Shard, entry: HeaderEntry, window: Window, width: int, data: Items) -> None:
    """`window` and `width` are in the weight's elements, of which each byte stands for several."""
    rows, cols = window
    row_bytes = entry.shape[1]
    start = rows.start * row_bytes + cols.start * row_bytes // width
    for n, part in enumerate([data] if cols.stop - cols.start == width else data):
        shard.put(entry, start + n * row_bytes, part)


def _copy(item: Item, shard: Shard, advance: Advance) -> None:
    (entry,), array = item.entries(), array_of(item.tensors[0])
    if not array.numel:
        return
    if isinstance(parts := array.load, ByParts):
        for n in range(parts.count):
            shard.put(entry, n * array.nbytes // parts.count, parts.matrix(n)())
            advance(array.numel // parts.count)
        return
    itemsize = array.nbytes // array.numel
    for start in range(0, array.numel, _COPY_BYTES // itemsize):
        # Each load maps afresh, so the pages of one piece are let go before the next.
        items, span = array.load(), slice(start, start + _COPY_BYTES // itemsize)
        part = items.reshape(-1)[span] if items.flags.c_contiguous else items.flat[span]
        shard.put(entry, start * itemsize, part)
        advance(part.size)
