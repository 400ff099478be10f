"""Writes large safetensors checkpoints quickly, from one pool of Gaussian weights."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import numpy as np

#: A name's dtype and shape.
Arrays = Mapping[str, tuple[str, tuple[int, ...]]]

_ITEM_BYTES = {"BF16": 2, "F32": 4, "U8": 1, "F8_E4M3": 1}
_SHARD_BYTES = 4 << 30
_SHARD_ARRAYS = 5000
_HIDDEN, _INTERMEDIATE = 4096, 14336


def dense(layers: int) -> Arrays:
    """As in Llama 3 8B: 436 MB for each layer."""
    shapes = {
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (_HIDDEN, _HIDDEN)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (_HIDDEN // 4, _HIDDEN)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (_INTERMEDIATE, _HIDDEN)),
        "mlp.down_proj": (_HIDDEN, _INTERMEDIATE),
        "input_layernorm": (_HIDDEN,),
    }
    return {
        f"model.layers.{n}.{role}.weight": ("BF16", shape)
        for n in range(layers)
        for role, shape in shapes.items()
    }


def experts(count: int, shape: tuple[int, int]) -> Arrays:
    return {f"{module}.weight": ("BF16", shape) for module in _expert_modules(count)}


def nvfp4_experts(count: int, shape: tuple[int, int]) -> Arrays:
    """Four arrays for each, as ModelOpt writes them."""
    rows, cols = shape
    parts = {
        "weight": ("U8", (rows, cols // 2)),
        "weight_scale": ("F8_E4M3", (rows, cols // 16)),
        "weight_scale_2": ("F32", ()),
        "input_scale": ("F32", ()),
    }
    return {f"{m}.{name}": part for m in _expert_modules(count) for name, part in parts.items()}


def write(folder: Path, arrays: Arrays, hollow: bool = False) -> Path:
    """Shards and an index. A hollow checkpoint has headers, and holes for its data."""
    if (index := folder / "model.safetensors.index.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    shards, files = list(_shards(arrays)), {}
    for n, header in enumerate(shards, 1):
        name = f"model-{n:05}-of-{len(shards):05}.safetensors"
        files |= dict.fromkeys(header, name)
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for entry in () if hollow else header.values():
                file.writelines(_data(entry["dtype"], *entry["data_offsets"]))
            file.truncate(8 + len(text) + max(e["data_offsets"][1] for e in header.values()))
            os.fsync(file.fileno())
    index.write_text(json.dumps({"weight_map": files}))
    return folder


def _expert_modules(count: int) -> Iterator[str]:
    roles = ("gate_proj", "up_proj", "down_proj")
    for n in range(count):
        yield f"model.layers.{n // 768}.mlp.experts.{n // 3 % 256}.{roles[n % 3]}"


def _shards(arrays: Arrays) -> Iterator[dict[str, dict]]:
    header, end = {}, 0
    for name, (dtype, shape) in arrays.items():
        size = math.prod(shape) * _ITEM_BYTES[dtype]
        if header and (end + size > _SHARD_BYTES or len(header) == _SHARD_ARRAYS):
            yield header
            header, end = {}, 0
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    yield header


def _data(dtype: str, start: int, stop: int) -> Iterator[memoryview]:
    pool = _pool(dtype)
    at = start % len(pool) // 4 * 4
    while start < stop:
        piece = pool[at : at + stop - start]
        yield piece
        start, at = start + len(piece), 0


@cache
def _pool(dtype: str) -> memoryview:
    random, count = np.random.default_rng(0), 30_000_004
    if dtype == "BF16":
        weights = random.standard_normal(count, np.float32) * np.float32(0.02)
        items = (weights.view(np.uint32) >> 16).astype(np.uint16)
    elif dtype == "F32":
        items = np.full(16, 1e-4, np.float32)
    else:
        items = random.integers(*((0, 256) if dtype == "U8" else (96, 127)), count, np.uint8)
    return memoryview(items.view(np.uint8))
