"""MLX: codes packed in uint32 `weight`, with uint8 `scales`."""

from functools import partial

from fpq_kernels.internal import parse_format
from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.form import (
    code_rows,
    grid_scales,
    quantized_tensor,
    stacked_view,
    stored_copy,
)
from fpqcli.checkpoints.layouts.pool import (
    MisfitError,
    MissingPartError,
    Pool,
    UnreadableError,
    table,
)
from fpqcli.checkpoints.stored import TensorScale
from fpqcli.checkpoints.tensors import TensorInfo

#: How many words of codes go with one scale.
_WORDS = {"nvfp4": 2, "mxfp4": 4, "mxfp8": 8}


def read(pool: Pool) -> None:
    """Claims each uint32 `weight` that has `scales` beside it."""
    for module, scale in pool.ending(".scales"):
        name = f"{module}.weight"
        codes = pool.array(name)
        if codes and codes.dtype == "uint32":
            parts = [name, *(f"{module}.{end}" for end in ("scales", "biases", "global_scale"))]
            pool.claim(name, parts, partial(_build, pool, module, codes, scale), "mlx")


def _build(pool: Pool, module: str, codes: Array, scale: Array) -> TensorInfo:
    if f"{module}.biases" in pool.entries or scale.dtype != "uint8":
        raise UnreadableError("MLX integer quantization")
    parts, (rows, blocks) = stacked_view(scale.shape)
    modes = [m for m, n in _WORDS.items() if codes.shape == (*scale.shape[:-1], blocks * n)]
    settings = table(pool.config.get("quantization"))
    configured = table(settings.get(module)).get("mode", settings.get("mode"))
    if not modes or (str(configured) in _WORDS and configured not in modes):
        raise MisfitError(f"MLX data {list(codes.shape)} does not fit its scales or its mode")
    fmt = parse_format(modes[0])
    shape = (*scale.shape[:-1], blocks * fmt.block_cols)
    view = stacked_view(shape)
    scales = grid_scales(
        scale, "e4m3" if fmt.rule == "two_level" else "e8m0", parts, (rows, blocks)
    )
    amax = pool.array(f"{module}.global_scale")
    if amax is None and table(settings.get(module)).get("global_scale") is True:
        raise MissingPartError("NVFP4 whose tensor scale is")
    if amax and fmt.rule != "two_level":
        raise UnreadableError(f"{fmt} with a global scale")
    copy = stored_copy(
        fmt, view, code_rows(codes, parts, rows), scales, TensorScale.of(amax, "amax")
    )
    return quantized_tensor(f"{module}.weight", shape, view, copy)
