"""MLX: codes packed in uint32 `weight`, with uint8 `scales`."""

from functools import partial

from fpq_kernels.internal import parse_format
from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.layouts.form import (
    code_rows,
    grid_scales,
    how_many_scales,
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
    settings = table(pool.config.get("quantization"))
    entry = table(settings.get(module))
    amax = TensorScale.of(pool.array(f"{module}.global_scale"), "amax")
    if amax is None and entry.get("global_scale") is True:
        raise MissingPartError("NVFP4 whose tensor scale is")
    mode = str(entry.get("mode", settings.get("mode")))
    return packed_weight(f"{module}.weight", codes, scale, amax, mode)


def packed_weight(
    name: str, codes: Array, scale: Array, tensor_scale: TensorScale | None, mode: str
) -> TensorInfo:
    """Reads codes packed in uint32. The shapes give the format, and must agree with `mode`."""
    parts, (rows, blocks) = stacked_view(scale.shape)
    modes = [m for m, n in _WORDS.items() if codes.shape == (*scale.shape[:-1], blocks * n)]
    if not modes or (mode in _WORDS and mode not in modes):
        problem = f"MLX data {list(codes.shape)} does not fit its scales or its mode"
        needed = codes.numel // _WORDS[mode] if mode in _WORDS else 0
        raise MisfitError(problem + how_many_scales(scale, needed))
    fmt = parse_format(modes[0])
    shape = (*scale.shape[:-1], blocks * fmt.block_cols)
    view = stacked_view(shape)
    scales = grid_scales(
        scale, "e4m3" if fmt.rule == "two_level" else "e8m0", parts, (rows, blocks)
    )
    if tensor_scale and fmt.rule != "two_level":
        raise UnreadableError(f"{fmt} with a global scale")
    copy = stored_copy(fmt, view, code_rows(codes, parts, rows), scales, tensor_scale)
    return quantized_tensor(name, shape, view, copy)
