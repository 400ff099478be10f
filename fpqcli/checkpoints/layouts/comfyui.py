"""ComfyUI: ModelOpt's names, but with the high nibble first, swizzled scales and padded weights."""

from functools import partial

from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.pool import Pool
from fpqcli.checkpoints.layouts.scaled_weights import could_be_codes, scaled_weight
from fpqcli.checkpoints.stored import TensorScale
from fpqcli.checkpoints.tensors import TensorInfo

_MARKS = (".comfy_quant", ".scale_weight")


def read(pool: Pool) -> None:
    """Claims the weights that the metadata or a `comfy_quant` array marks as ComfyUI's."""
    # ModelOpt's single files carry ComfyUI's marks too, but keep their own nibble order.
    if "modelopt" in str(pool.metadata_json("quantization_config")):
        return
    marked = "_quantization_metadata" in pool.archive.metadata
    if not marked and not any(next(pool.ending(end), None) for end in _MARKS):
        return
    for suffix in ("weight_scale", "scale_weight"):
        for module, scale in pool.ending(f".{suffix}"):
            name = f"{module}.weight"
            codes = pool.array(name)
            ours = marked or suffix == "scale_weight" or f"{module}.comfy_quant" in pool.entries
            if ours and codes and could_be_codes(codes):
                parts = [name, f"{module}.{suffix}", f"{name}_scale_2"]
                pool.claim(name, parts, partial(_build, pool, name, codes, scale), "comfyui")


def _build(pool: Pool, name: str, codes: Array, scale: Array) -> TensorInfo:
    tensor_scale = TensorScale.of(pool.array(f"{name}_scale_2"))
    layout = pool.scale_layout or "swizzled"
    tensor = scaled_weight(
        name, codes, scale, tensor_scale, scale_layout=layout, high_nibble_first=True
    )
    tensor.padded_to = tensor.copies[0].format.block_cols or 1
    return tensor
