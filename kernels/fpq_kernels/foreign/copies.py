"""The one form that another library's quantized tensor is read into."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.formats import WHOLE, Format
from fpq_kernels.geometry import Geometry, Window, ceil_div
from fpq_kernels.reference.layouts import load_scales
from fpq_kernels.stored import StoredMatrix


@dataclass(frozen=True)
class Part:
    """One oriented matrix of codes with its scales. `StoredMatrix` describes the fields."""

    codes: Tensor
    scales: Tensor
    table: NDArray[np.float32] | None = None
    tensor_scale: float | None = None


@dataclass(frozen=True)
class Copy:
    """A quantized tensor in one orientation: one matrix, or a matrix for each expert."""

    format: Format
    columnwise: bool
    #: Of the tensor that was quantized.
    shape: tuple[int, ...]
    parts: list[Part]
    #: How many rows of codes share a row of scales.
    scale_rows: int = 1

    def read(self, part: Part, window: Window, as_numpy: bool) -> StoredMatrix:
        """A window of the untransposed matrix. Its arrays are tensors unless `as_numpy`."""
        rows, cols = window[::-1] if self.columnwise else window
        fmt = self.format
        scale_rows = WHOLE if fmt.is_one_block else self.scale_rows
        codes: Any = part.codes[rows, _covering(cols, fmt.element.codes_per_byte)]
        scales: Any = part.scales[_covering(rows, scale_rows), _covering(cols, fmt.block_cols)]
        if as_numpy:
            codes, scales = np.from_dlpack(codes), np.from_dlpack(scales.detach())
        width = cols.stop - cols.start
        return StoredMatrix(codes, width, scales, part.table, self.scale_rows, part.tensor_scale)


def as_bytes(x: Tensor, what: str) -> Tensor:
    if x.itemsize != 1:
        raise ValueError(f"{what} must take one byte each, but are {x.dtype}")
    return x.detach().view(torch.uint8)


def unpadded(scales: Tensor, geometry: Geometry, owner: str) -> Tensor:
    """The oriented scales of a buffer in the geometry's layout, whatever its padding holds."""
    if scales.numel() != math.prod(geometry.scale_shape):
        raise ValueError(
            f"the scales of this {owner} have shape {list(scales.shape)}, but {geometry.format} "
            f"of shape {list(geometry.shape)} with {geometry.scale_layout} scales has "
            f"{list(geometry.scale_shape)}"
        )
    return load_scales(scales.reshape(geometry.scale_shape), geometry)


def _covering(span: slice, step: int) -> slice:
    """The entries, one for every `step` items or for all of them, that cover a span of items."""
    return slice(span.start // step, ceil_div(span.stop, step)) if step else slice(0, 1)
