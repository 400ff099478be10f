"""NVIDIA ModelOpt, and Quark and others that use its names: `weight` and `weight_scale`."""

from functools import partial

from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.fused_layers import weight_of_layer
from fpqcli.checkpoints.layouts.pool import Pool, UnreadableError
from fpqcli.checkpoints.layouts.scaled_weights import (
    configured_tiles,
    could_be_codes,
    layout_by_shape,
)
from fpqcli.checkpoints.stored import TensorScale
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.findings import Finding


def read(pool: Pool) -> None:
    """Claims each weight that has a `weight_scale`, with its `weight_scale_2` if it has one."""
    # Fused experts are X with X_weight_scale; everything else is X with X_scale.
    weights = [
        (name, name + suffix, codes, scale)
        for suffix in ("_weight_scale", "_scale")
        for name, scale in pool.ending(suffix)
        if (codes := pool.array(name)) and could_be_codes(codes)
    ]
    tiles = configured_tiles(pool)
    two_level_file = pool.method or any(name.endswith("weight_scale_2") for name in pool.entries)

    def build(
        name: str, scale_name: str, codes: Array, scale: Array, layout: str | None
    ) -> TensorInfo:
        if pool.array(f"{name}_g_idx") or _has_zero_point(pool, name):
            raise UnreadableError("it has zero points or reordered groups")
        tensor_scale = TensorScale.of(pool.array(f"{scale_name}_2"))
        one_level = tensor_scale is None and not two_level_file and scale.dtype == "float8_e4m3fn"
        if one_level:
            message = "it has no tensor scale beside it, so that is taken as 1."
            pool.findings.append(Finding("no-scale", "warning", name, message))
        return weight_of_layer(
            pool,
            name,
            codes,
            scale,
            tensor_scale,
            tiles=tiles,
            scale_layout=layout,
            one_level=one_level,
        )

    layout = pool.scale_layout
    if layout is None and (
        pool.method is None or "_quantization_metadata" in pool.archive.metadata
    ):
        shapes = set()
        kinds = {(w[2].dtype, w[2].shape, w[3].dtype, w[3].shape): w for w in weights}
        for weight in kinds.values():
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
