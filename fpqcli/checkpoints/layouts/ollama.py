"""Ollama's blobs: MLX's packed codes in X, with `X.scale` and perhaps `X.global_scale`."""

from functools import partial

from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.mlx import packed_weight
from fpqcli.checkpoints.layouts.pool import Pool, UnreadableError
from fpqcli.checkpoints.stored import TensorScale
from fpqcli.checkpoints.tensors import TensorInfo


def read(pool: Pool) -> None:
    """Claims each uint32 array whose name also occurs with `.scale` after it."""
    for name, scale in pool.ending(".scale"):
        codes = pool.array(name)
        if codes and codes.dtype == "uint32":
            parts = [name, *(f"{name}.{end}" for end in ("scale", "bias", "global_scale"))]
            pool.claim(name, parts, partial(_build, pool, name, codes, scale), "ollama")


def _build(pool: Pool, name: str, codes: Array, scale: Array) -> TensorInfo:
    if f"{name}.bias" in pool.entries or scale.dtype != "uint8":
        raise UnreadableError("Ollama's integer quantization")
    # A blob that mixes formats gives one for each tensor.
    metadata = pool.archive.metadata
    mode = metadata.get(f"{name}.quant_type", metadata.get("quant_type"))
    # Unlike MLX's array of the same name, which is an amax, this one is a multiplier.
    tensor_scale = TensorScale.of(pool.array(f"{name}.global_scale"))
    return packed_weight(name, codes, scale, tensor_scale, str(mode).lower())
