"""A tensor under one format and orientation: the subject of one row of a report."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import Backend, Format, Geometry, Recipe, Scan, StoredMatrix, Window
from fpqcli.checkpoints.pairing import Original
from fpqcli.checkpoints.stored import Stored
from fpqcli.checkpoints.tensors import Plane, TensorInfo, planes_of

#: Elements read at once on the CPU. Small enough that a second format finds them in the cache.
BAND_ITEMS = 1 << 23


@dataclass(frozen=True, eq=False)
class Case:
    """One tensor in one format and orientation, with the values that it is compared with."""

    tensor: TensorInfo
    format: Format
    columnwise: bool
    origin: Literal["simulated", "stored", "requantized"]
    #: The values that are measured: an original, or the decoding of a stored copy.
    basis: Original | Stored
    #: What they are compared with. None: their own simulated quantization.
    stored: Stored | Callable[[int], Plane] | None = None
    column_factors: NDArray[np.float32] | None = None
    amax: float | None = None
    seed: int = 0
    #: For a format that searches its scales: how much each input column's error counts.
    weights: NDArray[np.float32] | None = None

    @property
    def label(self) -> str:
        """How messages name the format, such as "columnwise nvfp4"."""
        return f"{'columnwise ' * self.columnwise}{self.format}"

    @property
    def has_error(self) -> bool:
        """Whether there is an original, without which errors cannot be measured."""
        return self.basis is not self.stored

    @property
    def has_blocks(self) -> bool:
        """False for a comparison of two unquantized tensors, which has no blocks or scales."""
        return not callable(self.stored)

    @property
    def geometry(self) -> Geometry:
        """The grid of blocks of the matrix, or of one expert of a stack."""
        return Geometry(self.format, self.tensor.view.matrix, self.columnwise)

    def scan(self, part: int, backend: Backend[Any], items: int = BAND_ITEMS) -> Scan[Any]:
        """Gives the kernels one expert's values, in windows of about `items` elements."""
        basis, shape, items = self.basis, self.tensor.view.matrix, min(items, backend.max_items)
        if isinstance(basis, Stored):
            return Scan(backend, shape, lambda w: decode(backend, basis, part, w), items)
        plane = basis.planes(part)
        return Scan(backend, shape, lambda w: backend.from_host(plane.read(w)), items)

    def recipe(self, part: int) -> Recipe:
        """Tells the kernels how to quantize one expert, or where its stored bytes are."""
        stored, recipe = (
            self.stored,
            Recipe(self.format, self.columnwise, self.seed, weights=self.weights),
        )
        if callable(stored):
            return replace(recipe, source=stored(part).read)
        if stored is None and self.amax is not None:
            return replace(recipe, amax=np.full(self.geometry.amax_shape, self.amax, np.float32))
        if stored is None:
            return recipe

        def read(window: Window) -> StoredMatrix:
            factors = None if self.column_factors is None else self.column_factors[window[1]]
            return replace(stored.read(part, window), column_factors=factors)

        return replace(recipe, source=read, alone=not self.has_error)


def decode(backend: Backend[Any], copy: Stored, part: int, window: Window) -> Any:
    """Decodes a window of one expert of a stored copy to fp32, as the back end's own matrix."""
    return backend.decode(Recipe(copy.format, copy.columnwise, stored=copy.read(part, window)))


def decoded(backend: Backend[Any], tensor: TensorInfo) -> NDArray[np.float32]:
    """Decodes the whole of a quantized tensor to fp32."""
    parts, (rows, cols) = tensor.view
    whole = slice(0, rows), slice(0, cols)
    arrays = [
        backend.to_host(decode(backend, tensor.copies[0], n, whole)).array for n in range(parts)
    ]
    return np.stack(arrays).reshape(tensor.shape or ())


def own_values(tensor: TensorInfo) -> Original | None:
    """The high-precision values that a tensor holds itself, if it has any."""
    if (values := tensor.values) is None:
        return None
    return Original(planes_of(values, tensor.view), values.dtype, "", values)
