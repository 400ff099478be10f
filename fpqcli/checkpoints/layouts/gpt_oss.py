"""gpt-oss's MXFP4 experts: `X_blocks` [E, N, K/32, 16] and `X_scales`."""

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
from fpqcli.checkpoints.layouts.pool import MisfitError, MissingPartError, Pool
from fpqcli.checkpoints.tensors import TensorInfo


def read(pool: Pool) -> None:
    """Claims each pair of `blocks` and `scales`."""
    for joint in "_.":
        for name, blocks in pool.ending(f"{joint}blocks"):
            scale = pool.array(f"{name}{joint}scales")
            if scale and blocks.dtype == "uint8":
                parts = [f"{name}{joint}blocks", f"{name}{joint}scales"]
                # transformers has the weight as [E, K, N]; OpenAI's dotted names, as stored.
                pool.claim(
                    name, parts, partial(_build, name, blocks, scale, joint == "_"), "gpt-oss"
                )
            elif blocks.dtype == "uint8" and len(blocks.shape) > 2 and blocks.shape[-1] == 16:
                missing = MissingPartError("MXFP4 blocks whose scales are")
                pool.refuse(name, [f"{name}{joint}blocks"], missing, "gpt-oss")


def _build(name: str, blocks: Array, scale: Array, columnwise: bool) -> TensorInfo:
    if len(scale.shape) < 2 or blocks.shape != (*scale.shape, 16):
        problem = f"blocks {list(blocks.shape)} do not fit scales {list(scale.shape)}"
        raise MisfitError(problem + how_many_scales(scale, blocks.numel // 16))
    *experts, rows, count = scale.shape
    shape = (*experts, count * 32, rows) if columnwise else (*experts, rows, count * 32)
    view = stacked_view(shape)
    codes = code_rows(blocks, view.parts, rows)
    scales = grid_scales(scale, "e8m0", view.parts, (rows, count))
    copy = stored_copy(parse_format("mxfp4"), view, codes, scales, columnwise=columnwise)
    return quantized_tensor(name, shape, view, copy)
