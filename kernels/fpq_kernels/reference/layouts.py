"""Oriented scales to and from the stored layouts."""

from torch import Tensor
from torch.nn.functional import pad

from fpq_kernels.geometry import Geometry


def store_scales(scales: Tensor, geometry: Geometry) -> Tensor:
    if geometry.scale_layout != "compact":
        rows, blocks = geometry.padded_scales
        scales = pad(scales, (0, blocks - scales.shape[1], 0, rows - scales.shape[0]))
    if geometry.scale_layout == "swizzled":
        # In a tile of 128 rows by 4 blocks, rows r, r + 32, r + 64 and r + 96 lie side by side.
        scales = scales.reshape(rows // 128, 4, 32, blocks // 4, 4).transpose(1, 3)
    return (scales.T if geometry.scales_flipped else scales).reshape(geometry.scale_shape)


def load_scales(stored: Tensor, geometry: Geometry) -> Tensor:
    """Drops padding by shape: it can hold anything, and a zero scale can be real."""
    if geometry.scale_layout == "swizzled":
        rows, blocks = geometry.padded_scales
        tiles = stored.reshape(rows // 128, blocks // 4, 32, 4, 4)
        stored = tiles.transpose(1, 3).reshape(rows, blocks)
    elif geometry.format.is_one_block:
        stored = stored.reshape(1, 1)
    rows, blocks = geometry.oriented_scales
    return (stored.T if geometry.scales_flipped else stored)[:rows, :blocks]
