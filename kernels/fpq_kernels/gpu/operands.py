"""From tensors to what the kernels take: addresses, and descriptions of memory."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpq_kernels.elements import E4M3
from fpq_kernels.geometry import Geometry, Pair
from fpq_kernels.gpu.parameters import Buffers, Noise
from fpq_kernels.gpu.spec import VECTOR_BYTES
from fpq_kernels.gpu.support import has_kernels
from fpq_kernels.gpu.tiling import Memory, Stored
from fpq_kernels.recipe import Recipe, Seed, random_key
from fpq_kernels.stored import StoredMatrix

NO_NOISE = Noise(0, 0, 0)

_geometry = lru_cache(maxsize=4096)(Geometry)


def geometry_for(matrix: Tensor, recipe: Recipe) -> Geometry:
    """Equal shapes and recipes give the same instance, by whose identity launches are cached."""
    return _geometry(recipe.format, (matrix.shape[0], matrix.shape[1]), recipe.columnwise)


def address(x: Tensor) -> int:
    """On a GPU, a kernel that follows a null address ends every later call too."""
    if (at := x.data_ptr()) or not x.numel():
        return at
    raise ValueError("a tensor has a shape but no memory: its storage was freed")


def memory_of(matrix: Tensor, *others: Tensor) -> Memory:
    """`others` are the codes or results that the same kernel moves in vectors."""
    starts = matrix.data_ptr()
    for other in others:
        starts |= other.data_ptr()
    return Memory(matrix.dtype, _strides(matrix), starts % VECTOR_BYTES == 0)


def noise_of(geometry: Geometry, seed: Seed, origin: Pair = (0, 0)) -> Noise:
    if not geometry.format.stochastic:
        return NO_NOISE
    if isinstance(seed, Tensor):
        return Noise(0, *origin, address(seed))
    key = random_key(seed)
    return Noise(key - (key >> 63 << 64), *origin)  # The launcher takes it as a signed integer.


def has_kernels_for(recipe: Recipe) -> bool:
    """The reference compares plain values, and anything with factors or weights for its columns."""
    stored = recipe.stored
    if stored is None:
        return has_kernels(recipe.format) and recipe.weights is None
    # The scales of a stored matrix are read, not chosen, so their range does not matter.
    known = has_kernels(replace(recipe.format, scale_max=448.0, scale_element=E4M3))
    return known and isinstance(stored, StoredMatrix) and stored.column_factors is None


class StoredOnDevice(NamedTuple):
    """A matrix that is already quantized, where the kernels can read it."""

    matrix: StoredMatrix
    layout: Stored
    buffers: Buffers
    #: What `buffers` points to.
    tensors: tuple[Tensor, ...]

    @classmethod
    def of(cls, stored: StoredMatrix, device: torch.device) -> "StoredOnDevice":
        def on_device(array: Any) -> Tensor:
            # A copy, since torch takes no array that is read-only.
            tensor = array if isinstance(array, Tensor) else torch.from_numpy(np.array(array))
            return tensor.to(device)

        codes, scales = on_device(stored.codes), on_device(stored.scales)
        table = scales if stored.table is None else on_device(stored.table)
        aligned = address(codes) % VECTOR_BYTES == 0
        strides = _strides(codes), _strides(scales)
        layout = Stored(*strides, stored.scale_rows, stored.table is not None, aligned)
        buffers = Buffers(address(codes), address(scales), address(table), 0)
        return cls(stored, layout, buffers, (codes, scales, table))


def _strides(matrix: Tensor) -> Pair:
    return matrix.stride(0), matrix.stride(1)
