"""What engines do to layers as they load them: fuse some, and cut most into shards."""

import re
from collections.abc import Callable, Iterator
from statistics import median

from fpq_kernels.internal import ceil_div, swap_if
from fpqcli.checkpoints.layouts.pool import table
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines.roles import (
    fused_set,
    is_embedding,
    is_head,
    is_router,
    is_row_parallel,
    module_of,
)
from fpqcli.findings import Finding
from fpqcli.measuring.format_sizes import splits_block
from fpqcli.results.rows import grouped
from fpqcli.workflows.lint.parts import Modules

#: Their own runtimes keep the projections apart, though another engine may not.
_SELDOM_FUSED = ("torchao", "comfyui")
_NEVER_FUSED = ("mlx", "gguf", "transformer-engine")
#: In cross-attention the query has another input than the key and the value.
_CROSS_QUERY = re.compile(r"(attn2|cross_?att\w+|encoder_attn)\.(self\.)?(q_proj|to_q|wq|query)\b")
#: More than rounding to fp32 can explain.
_SAME = 1 + 1e-5

_REPLICATED = re.compile(r"\.(indexer|q_a_proj|kv_a_proj_with_mqa|attn_q_a|attn_kv_a_mqa)\b")
_COLUMN_PARALLEL = re.compile(
    r"qkv|query_key_value|gate_up|[._](q|kv)_b|fc1|h_to_4h|mlp1|attn_[qkv]\b|ffn_(gate|up)"
)
_KEY_OR_VALUE = re.compile(r"\.([kv]_proj|w[kv]|attn_[kv])\.")


def fused_mismatches(
    layers: Modules,
    scale_of: Callable[[TensorInfo], float],
    is_chosen: Callable[[TensorInfo], bool],
) -> Iterator[Finding]:
    """`scale_of` gives an NVFP4 tensor's stored tensor scale, or 0 if it is unusable."""
    fusable = (
        tensor
        for tensor in layers.quantized
        if tensor.copies[0].format.rule == "two_level"
        and tensor.producer not in _NEVER_FUSED
        and tensor.view.parts == 1
    )
    for key, group in grouped(fusable, lambda t: (fused_set(t.name), t.view.matrix[1])).items():
        scales = {t: scale for t in group if key[0] and (scale := scale_of(t))}
        if len(scales) < 2 or max(scales.values()) <= min(scales.values()) * _SAME:
            continue
        scales = {t: scale for t, scale in scales.items() if not _CROSS_QUERY.search(t.name)}
        ratio = max(scales.values()) / min(scales.values())
        if ratio <= _SAME or not any(map(is_chosen, scales)):
            continue
        middle = median(scales.values())
        odd = max(
            filter(is_chosen, scales), key=lambda t: max(scales[t] / middle, middle / scales[t])
        )
        *first, last = (module_of(tensor.name).rpartition(".")[2] for tensor in scales)
        message = (
            f"the tensor scales of {', '.join(first)} and {last} differ by {ratio:.6g}x. An engine "
            "that fuses them keeps only one. Export them again with a shared scale."
        )
        seldom = odd.producer in _SELDOM_FUSED
        yield Finding("fused-scale-mismatch", "warning" if seldom else "error", odd.name, message)


def split_blocks(layers: Modules, degree: int) -> Iterator[Finding]:
    config = table(layers.archive.configs.get("config.json"))
    heads = table(config.get("text_config", config)).get("num_key_value_heads")
    for tensor in layers.quantized:
        name = tensor.name
        if is_router(name) or _REPLICATED.search(name):
            continue
        # With fewer key heads than ranks, engines copy whole heads.
        copied = type(heads) is int and 0 < heads < degree and _KEY_OR_VALUE.search(name)
        shards = heads if copied and isinstance(heads, int) else degree
        by_input = is_row_parallel(name) or ".mlp2_" in name
        if cut := _bad_cut(tensor, by_input, shards):
            advice = "Choose another degree; `fpq size --tp` lists those that fit."
            yield Finding("tp-split", "error", name, f"--tp {degree} gives {cut}. {advice}")
        elif not (by_input or _is_column_parallel(name)) and _bad_cut(tensor, True, shards):
            message = "its name does not tell how it is sharded. A cut of its inputs splits blocks."
            yield Finding("unchecked", "warning", name, message)


def _is_column_parallel(name: str) -> bool:
    tests = (fused_set, _COLUMN_PARALLEL.search, is_head, is_embedding)
    return any(test(name) for test in tests)


def _bad_cut(tensor: TensorInfo, by_input: bool, shards: int) -> str | None:
    axis, copy = int(by_input) ^ tensor.input_first, tensor.copies[0]
    length = tensor.view.matrix[axis]
    if not by_input and "gate_up" in tensor.name:
        length //= 2  # each half is cut by itself
    shard = ceil_div(length, shards)
    if shard >= length or not splits_block(copy.format, copy.columnwise, axis, shard):
        return None
    side = swap_if(copy.columnwise, (copy.format.block_rows, copy.format.block_cols))[axis]
    return f"shards of {shard} {'inputs' if by_input else 'outputs'}, inside blocks of {side}"
