"""NVIDIA ModelOpt, and Quark and others that use its names: `weight` and `weight_scale`."""

import re
from functools import partial

from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.form import TensorScale
from fpqcli.checkpoints.layouts.pool import Pool, UnreadableError, table
from fpqcli.checkpoints.layouts.scaled_weights import (
    configured_tiles,
    could_be_codes,
    layout_by_shape,
    scaled_weight,
)
from fpqcli.checkpoints.tensors import Rescaling, Tensor
from fpqcli.findings import Finding

_PROJECTION = re.compile(r"(.*\.)(self_attn|mlp)\.(q|k|v|o|gate|up|down)_proj\.weight")
_NORMS = {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}
#: A layer whose input factor is not stored had it folded into the rows of this earlier one.
_FOLDED_INTO = {"o": "v", "down": "up"}
#: Families whose norms multiply by their weight itself, not by one plus it.
_PLAIN_NORMS = ("llama", "mistral", "qwen2", "qwen3", "phi3", "granite")


def read(pool: Pool) -> None:
    # Fused experts are X with X_weight_scale; everything else is X with X_scale.
    weights = [
        (name, name + suffix, codes, scale)
        for suffix in ("_weight_scale", "_scale")
        for name, scale in pool.ending(suffix)
        if (codes := pool.array(name)) and could_be_codes(codes)
    ]
    tiles = configured_tiles(pool)

    def build(name: str, scale_name: str, codes: Array, scale: Array, layout: str | None) -> Tensor:
        if pool.array(f"{name}_g_idx") or _has_zero_point(pool, name):
            raise UnreadableError("it has zero points or reordered groups")
        tensor_scale = TensorScale.of(pool.array(f"{scale_name}_2"))
        tensor = scaled_weight(name, codes, scale, tensor_scale, tiles=tiles, scale_layout=layout)
        tensor.rescaling = _rescaling(pool, name)
        return tensor

    layout = pool.scale_layout
    if layout is None and (
        pool.method is None or "_quantization_metadata" in pool.archive.metadata
    ):
        shapes = set()
        for weight in {
            (w[2].dtype, w[2].shape, w[3].dtype, w[3].shape): w for w in weights
        }.values():
            try:
                shapes.add(layout_by_shape(build(*weight, None), weight[3]))
            except UnreadableError:
                continue
        layout = _guess_layout(pool, shapes)
    for weight in weights:
        name, scale_name, *_ = weight
        parts = [name, scale_name, f"{scale_name}_2"]
        if name in pool.entries:
            pool.claim(name, parts, partial(build, *weight, layout), pool.method)


def _has_zero_point(pool: Pool, name: str) -> bool:
    # Symmetric FP8 exports may carry a zero point of their own dtype, which is always zero.
    zero_point = pool.array(f"{name}_zero_point")
    return zero_point is not None and "int" in zero_point.dtype


def _guess_layout(pool: Pool, shapes: set[str | None]) -> str | None:
    """Single-file exports may be swizzled, and do not say. Only padding can give it away."""
    for_comfyui = "_quantization_metadata" in pool.archive.metadata
    if "padded" in shapes:
        layout, why = "swizzled", "some are padded to 128x4 tiles"
    elif None not in shapes or "compact" in shapes:
        return None
    elif for_comfyui:
        layout, why = "swizzled", "ComfyUI expects that"
    else:
        layout, why = "compact", "most exporters write them so"
    message = (
        f"the file does not say whether its scales are swizzled. They are read as {layout}, "
        f"since {why}; --stored-scale-layout overrides this."
    )
    sure = "padded" in shapes
    pool.findings.append(
        Finding("scale-layout-guess", "info" if sure else "warning", None, message)
    )
    return layout


def _rescaling(pool: Pool, name: str) -> Rescaling | None:
    """AWQ multiplies a weight's columns by a factor, and divides the layer's input by it."""
    if table(pool.quantization.get("transform_config")):
        return Rescaling("a rotation")
    module = name.removesuffix(".weight")
    layer = table(table(pool.quantization.get("quantized_layers")).get(module))
    algorithm = str(layer.get("quant_algo", pool.quantization.get("quant_algo")))
    entries = pool.archive.entries
    factors = entries.get(f"{module}.pre_quant_scale")
    own = Rescaling("an AWQ factor", factors if isinstance(factors, Array) else None)
    if "AWQ" not in algorithm and "_SQ" not in algorithm:
        return own if own.factors else None
    found = _PROJECTION.fullmatch(name)
    if not found:
        return own
    prefix, block, role = found.groups()
    for later, earlier in _FOLDED_INTO.items():
        if role == earlier and f"{prefix}{block}.{later}_proj.pre_quant_scale" not in entries:
            return Rescaling("an AWQ factor")
    if own.factors or role in _FOLDED_INTO or pool.config.get("model_type") not in _PLAIN_NORMS:
        return own
    return Rescaling("an AWQ factor", norm=f"{prefix}{_NORMS[block]}.weight")
