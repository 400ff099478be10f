"""Fused layers, such as `qkv_proj`, whose parts have tensor scales or FP8 tiles of their own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fpq_kernels.internal import Pair, parse_format
from fpqcli.checkpoints.containers.archive import Array, is_count
from fpqcli.checkpoints.layouts.pool import MisfitError, Pool, UnreadableError, table
from fpqcli.checkpoints.layouts.scaled_weights import FP8_OPTIONS, scaled_weight
from fpqcli.checkpoints.stored import Size, TensorScale
from fpqcli.checkpoints.tensors import TensorInfo

#: Returns a number from the model's configuration, or 0 if it is not there.
_Setting = Callable[[str], int]


def _attention(get: _Setting, rows: int) -> tuple[int, ...]:
    heads = get("num_attention_heads")
    shared = get("num_key_value_heads") or heads
    size = get("head_dim") or get("hidden_size") // max(heads, 1)
    return heads * size, shared * size, shared * (get("v_head_dim") or size)


def _linear_attention(get: _Setting, rows: int) -> tuple[int, ...]:
    keys = get("linear_num_key_heads") * get("linear_key_head_dim")
    return keys, keys, get("linear_num_value_heads") * get("linear_value_head_dim")


def _latent_attention(get: _Setting, rows: int) -> tuple[int, ...]:
    return get("q_lora_rank"), get("kv_lora_rank") + get("qk_rope_head_dim")


def _halves(get: _Setting, rows: int) -> tuple[int, ...]:
    return rows // 2, rows // 2


#: The rows of each part, for the layers whose parts lie one after another.
_PARTS: Mapping[str, Callable[[_Setting, int], tuple[int, ...]]] = {
    "qkv_proj": _attention,
    "W_pack": _attention,
    "in_proj_qkv": _linear_attention,
    "fused_qkv_a_proj_with_mqa": _latent_attention,
    "gate_up_proj": _halves,
}
#: Some models interleave the parts of these by head, and the file does not say whether.
_UNKNOWN_ORDER = ("in_proj_qkvz", "in_proj_ba", "query_key_value", "wqkv", "Wqkv", "qkv", "c_attn")
_MAX_PARTS = 4


def weight_of_layer(
    pool: Pool,
    name: str,
    codes: Array,
    scale: Array,
    tensor_scale: TensorScale | None = None,
    **options: Any,
) -> TensorInfo:
    """Like `scaled_weight`, but also takes a tensor scale for each part of a fused layer.

    Such a weight is described as having a scale for each row, which decodes to the same values.
    """
    whole = tensor_scale.array if tensor_scale else scale
    is_tensor_scale = tensor_scale is not None or codes.dtype in FP8_OPTIONS
    heights = _part_rows(pool, name, codes, whole) if is_tensor_scale else None
    if heights is None:
        try:
            return scaled_weight(name, codes, scale, tensor_scale, **options)
        except MisfitError:
            if tensor_scale or not (
                tiled := _tiled_by_chunk(pool, name, codes, scale, options.get("tiles", ()))
            ):
                raise
            return tiled

    by_row = Array(whole.dtype, (sum(heights),), lambda: np.repeat(whole.load(), heights))
    if tensor_scale is None:
        tensor = scaled_weight(name, codes, by_row)
        (copy,) = tensor.copies
        copy.scales = replace(
            copy.scales, array=None, file_bytes=whole.nbytes, used_bytes=whole.nbytes
        )
    else:
        per_row = TensorScale(by_row, tensor_scale.meaning, per_row=True)
        tensor = scaled_weight(name, codes, scale, per_row, **options)
        (copy,) = tensor.copies
        if copy.format.rule != "two_level":
            raise UnreadableError(f"{copy.format} with {len(heights)} tensor scales")
        copy.format = parse_format(f"{copy.format}:rowscaled")
    copy.size += Size(scale_bytes=whole.nbytes - by_row.nbytes)
    tensor.fused_rows = heights
    return tensor


def _tiled_by_chunk(
    pool: Pool, name: str, codes: Array, scale: Array, tiles: Sequence[Pair]
) -> TensorInfo | None:
    """Reads FP8 whose tiles start again at each part, or at each head of keys, as scales by row."""
    layer, get = name.removesuffix(".weight").rpartition(".")[2], _settings(pool)
    is_fp8_matrix = codes.dtype in FP8_OPTIONS and len(codes.shape) == len(scale.shape) == 2
    if not (is_fp8_matrix and layer in _PARTS):
        return None
    rows, heads = codes.shape[0], get("num_key_value_heads") * (_PARTS[layer] is _attention)
    cuts = [_PARTS[layer](get, rows), (rows // max(heads, 1),) * min(heads, rows)]
    fits = {
        (tuple(min(height, chunk - at) for chunk in cut for at in range(0, chunk, height)), width)
        for cut in cuts
        for height, width in tiles
        if sum(cut) == rows
    }
    fits = {(heights, width) for heights, width in fits if len(heights) == scale.shape[0]}
    if len(fits) != 1:  # With two ways to read it, either could be wrong.
        return None
    ((heights, width),) = fits
    by_row = Array(scale.dtype, (rows, scale.shape[1]), lambda: np.repeat(scale.load(), heights, 0))
    tensor = scaled_weight(name, codes, by_row, tiles=[(1, width)])
    (copy,) = tensor.copies
    copy.scales = replace(copy.scales, array=None, file_bytes=scale.nbytes, used_bytes=scale.nbytes)
    copy.size += Size(scale_bytes=scale.nbytes - by_row.nbytes)
    return tensor


def _settings(pool: Pool) -> _Setting:
    config = pool.config | table(pool.config.get("text_config"))
    return lambda key: config[key] if is_count(config.get(key)) else 0


def _part_rows(pool: Pool, name: str, codes: Array, scale: Array) -> tuple[int, ...] | None:
    """Returns the rows that each scale covers, or None if these are not scales of parts."""
    if len(scale.shape) != 1 or len(codes.shape) != 2:
        return None
    (count,), rows = scale.shape, codes.shape[0]
    layer = name.removesuffix(".weight").rpartition(".")[2]
    if not 1 < count <= _MAX_PARTS or count == rows or layer not in (*_PARTS, *_UNKNOWN_ORDER):
        return None
    heights = _PARTS[layer](_settings(pool), rows) if layer in _PARTS else ()
    if heights and len(heights) != count:
        return None
    if sum(heights) != rows or 0 in heights:
        raise UnreadableError(
            f"a fused layer with {count} scales, and no configuration that gives the rows of each"
        )
    return heights
