"""Quantizes each weight a window at a time, and streams the arrays into their shards."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from fpq_kernels.internal import Recipe, Window, patches, select_backend
from fpqcli.checkpoints.containers.archive import Items
from fpqcli.checkpoints.tensors import TensorInfo, planes_of
from fpqcli.checkpoints.writing import model_folder
from fpqcli.checkpoints.writing.header import HeaderEntry, empty_bytes, entry_bytes
from fpqcli.checkpoints.writing.model_folder import Companions
from fpqcli.checkpoints.writing.shard import Shard
from fpqcli.measuring.cases import BAND_ITEMS
from fpqcli.runtime.progress import Progress
from fpqcli.runtime.read_ahead import reading_ahead
from fpqcli.workflows.quantize.compressed_tensors import global_scale
from fpqcli.workflows.quantize.layers import weight_range
from fpqcli.workflows.quantize.manifest import Item, Manifest, array_of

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
    backend = cast("CpuBackend", select_backend("cpu", threads=threads))
    checkpoint, count = manifest.checkpoint, len(manifest.shards)
    total = sum(tensor.numel for tensor in checkpoint.tensors)
    names = [model_folder.shard_name(n, count) for n in range(count)]

    def advance(done: int) -> None:
        progress(done, total)

    for name, file in companions.files.items():
        model_folder.copy_file(file, folder / name)
    for name, items in zip(names, manifest.shards, strict=True):
        entries = (entry for item in items for entry in item.entries())
        extents = [[e for t in item.tensors if (e := array_of(t).extent)] for item in items]
        shard = Shard(folder / name, entries, model_folder.METADATA)
        with shard, reading_ahead(extents) as step:
            for item in items:
                if item.scheme:
                    amax = weight_range(item.tensors, backend, checkpoint.label)
                    for tensor in item.tensors:
                        _quantize(tensor, item, amax, backend, shard, advance)
                else:
                    _copy(item, shard, advance)
                step()
    if count > 1 or checkpoint.archives[0][1].has_index:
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


def _quantize(
    tensor: TensorInfo,
    item: Item,
    amax: float,
    backend: "CpuBackend",
    shard: Shard,
    advance: Callable[[int], None],
) -> None:
    assert item.scheme is not None
    fmt, arrays, shape = item.scheme.format, item.arrays(tensor), tensor.view.matrix
    recipe = Recipe(fmt, amax=np.array([amax], np.float32) if fmt.has_tensor_scale else None)
    plane = planes_of(array_of(tensor), tensor.view)(0)
    for window in patches(shape, BAND_ITEMS):
        x = plane.read(window)
        codes, scales, _ = backend.encode(x, recipe.for_window(*window))
        _put_window(shard, arrays.codes, window, shape[1], codes)
        _put_window(shard, arrays.scales, window, shape[1], scales)
        advance(x.array.size)
    if arrays.tensor_scale:
        shard.put(arrays.tensor_scale, 0, global_scale(amax, fmt.scale_max))
    if arrays.input_scale:
        shard.put(arrays.input_scale, 0, global_scale(item.input_amax))


def _put_window(shard: Shard, entry: HeaderEntry, window: Window, width: int, data: Items) -> None:
    """`window` and `width` are in the weight's elements, of which each byte stands for several."""
    rows, cols = window
    row_bytes = entry.shape[1]
    start = rows.start * row_bytes + cols.start * row_bytes // width
    for n, part in enumerate([data] if cols.stop - cols.start == width else data):
        shard.put(entry, start + n * row_bytes, part)


def _copy(item: Item, shard: Shard, advance: Callable[[int], None]) -> None:
    (entry,), array = item.entries(), array_of(item.tensors[0])
    if not array.numel:
        return
    itemsize = array.nbytes // array.numel
    for start in range(0, array.numel, _COPY_BYTES // itemsize):
        # Each load maps afresh, so the pages of one piece are let go before the next.
        items, span = array.load(), slice(start, start + _COPY_BYTES // itemsize)
        part = items.reshape(-1)[span] if items.flags.c_contiguous else items.flat[span]
        shard.put(entry, start * itemsize, part)
        advance(part.size)
