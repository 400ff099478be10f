"""A tensor-parallel shard would end inside a block, which engines refuse."""

from collections.abc import Iterator

from fpq_kernels.internal import ceil_div, swap_if
from fpqcli.checkpoints.layouts.pool import table
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines.roles import is_router
from fpqcli.engines.sharding import KEY_OR_VALUE, REPLICATED, is_column_parallel, is_row_parallel
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules
from fpqcli.measuring.format_sizes import splits_block


def split_blocks(modules: Modules, degree: int) -> Iterator[Finding]:
    """Reports each layer whose blocks this tensor-parallel degree would split."""
    config = table(modules.archive.configs.get("config.json"))
    heads = table(config.get("text_config", config)).get("num_key_value_heads")
    for tensor in modules.quantized:
        name = tensor.name
        if is_router(name) or REPLICATED.search(name):
            continue
        # With fewer key heads than ranks, engines copy whole heads.
        copied = type(heads) is int and 0 < heads < degree and KEY_OR_VALUE.search(name)
        shards = heads if copied and isinstance(heads, int) else degree
        by_input = is_row_parallel(name) or ".mlp2_" in name
        if cut := _bad_cut(tensor, by_input, shards):
            advice = "Choose another degree; `fpq size --tp` lists those that fit."
            yield Finding("tp-split", "error", name, f"--tp {degree} gives {cut}. {advice}")
        elif not (by_input or is_column_parallel(name)) and _bad_cut(tensor, True, shards):
            message = "its name does not tell how it is sharded. A cut of its inputs splits blocks."
            yield Finding("unchecked", "warning", name, message)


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
