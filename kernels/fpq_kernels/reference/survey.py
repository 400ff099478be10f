"""Maps, rankings and channel sums in torch. Only their small results leave the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fpq_kernels.geometry import Geometry
from fpq_kernels.reference.metrics import finite
from fpq_kernels.survey import BlockSurvey, Cells, ChannelErrors, ChannelValues


def survey_blocks(errors: Tensor, geometry: Geometry, cells: Cells, worst: int) -> BlockSurvey:
    """From the squared error of each block of the oriented matrix."""
    in_order = (errors.T if geometry.upright else errors).flatten()
    ranked = in_order[: None if worst else 0].sort(descending=True, stable=True)
    largest = errors.T if geometry.columnwise else errors
    for axis in (0, 1):
        largest = _by_cell(largest, cells, axis).amax(dim=axis + 1)
    return BlockSurvey(
        largest.cpu().numpy(),
        ranked.indices[:worst].cpu().numpy(),
        ranked.values[:worst].cpu().numpy(),
    )


def channel_values(x: Tensor) -> ChannelValues:
    sizes = finite(x).abs().float()
    squares = sizes.double().square_()
    return ChannelValues(
        (squares.sum(dim=1).cpu().numpy(), squares.sum(dim=0).cpu().numpy()),
        (sizes.amax(dim=1).cpu().numpy(), sizes.amax(dim=0).cpu().numpy()),
    )


def channel_errors(x: Tensor, decoded: Tensor, cells: Cells) -> ChannelErrors:
    squares = finite(decoded).to(torch.float64).sub_(finite(x)).square_()
    bands = _by_cell(squares, cells, 0).sum(dim=1)
    return ChannelErrors(
        (squares.sum(dim=1).cpu().numpy(), bands.sum(dim=0).cpu().numpy()),
        _by_cell(bands, cells, 1).sum(dim=2).cpu().numpy(),
    )


def _by_cell(grid: Tensor, cells: Cells, axis: int) -> Tensor:
    """Splits an axis in two: its cells, and the places within a cell, padded with zeros."""
    length, count = grid.shape[axis], cells.touched((grid.shape[0], grid.shape[1]))[axis]
    size, skipped = cells.size[axis], cells.skipped[axis]
    if size > length:
        # A cell may be far larger than the window. Shorter cells with the same edge pad less.
        size, skipped = length, length - min(length, size - skipped)
    padding = skipped, count * size - skipped - length
    padded = pad(grid, (0, 0, *padding) if axis == 0 else padding)
    return padded.reshape(*grid.shape[:axis], count, size, *grid.shape[axis + 1 :])
