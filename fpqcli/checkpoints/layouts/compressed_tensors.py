"""compressed-tensors' packed FP4. Its FP8 layouts have ModelOpt's names, and are read there."""

from functools import partial

from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.fused_layers import weight_of_layer
from fpqcli.checkpoints.layouts.pool import Pool
from fpqcli.checkpoints.layouts.scaled_weights import could_be_codes
from fpqcli.checkpoints.stored import TensorScale
from fpqcli.checkpoints.tensors import TensorInfo


def read(pool: Pool) -> None:
    """Claims each `weight_packed` with its block scales and its tensor scale."""
    for name, codes in pool.ending("_packed"):
        scale = pool.array(f"{name}_scale")
        if scale and could_be_codes(codes):
            parts = [f"{name}_{suffix}" for suffix in ("packed", "scale", "global_scale")]
            pool.claim(name, parts, partial(_build, pool, name, codes, scale), "compressed-tensors")


def _build(pool: Pool, name: str, codes: Array, scale: Array) -> TensorInfo:
    tensor_scale = TensorScale.of(pool.array(f"{name}_global_scale"), "divisor")
    return weight_of_layer(pool, name, codes, scale, tensor_scale, scale_layout=pool.scale_layout)
