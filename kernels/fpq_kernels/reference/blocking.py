"""An oriented matrix as runs: [rows, blocks, block width], padded with zeros."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fpq_kernels.formats import WHOLE, Format
from fpq_kernels.geometry import ceil_div


def to_runs(x: Tensor, fmt: Format, fill: float = 0.0) -> Tensor:
    rows, cols = x.shape
    width = fmt.block_cols or max(cols, 1)
    count = 1 if fmt.block_cols == WHOLE else ceil_div(cols, width)
    return pad(x, (0, count * width - cols), value=fill).reshape(rows, count, width)


def from_runs(runs: Tensor, cols: int) -> Tensor:
    return runs.flatten(1)[:, :cols]


def tile_height(fmt: Format) -> int:
    return fmt.block_rows or 1


def by_tile(per_run: Tensor, fmt: Format, fill: float = 0.0) -> Tensor:
    """[rows, blocks] as [tiles down, tile height, blocks]."""
    rows, blocks = per_run.shape
    height = tile_height(fmt)
    padded = pad(per_run, (0, 0, 0, -rows % height), value=fill)
    return padded.reshape(ceil_div(rows, height), height, blocks)


def for_each_row(per_tile: Tensor, fmt: Format, rows: int) -> Tensor:
    """[tiles down, blocks] as [rows, blocks]."""
    return per_tile[torch.arange(rows, device=per_tile.device) // tile_height(fmt)]
