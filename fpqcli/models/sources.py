"""Reads a layer's weight from a checkpoint as a torch matrix, a band of rows at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.internal import Pair, Window, bands, select_backend, swap_if
from fpqcli.checkpoints.tensors import TensorInfo, planes_of
from fpqcli.errors import FpqError
from fpqcli.measuring.cases import decode, decoded

_BAND_ITEMS = 1 << 24


@dataclass(frozen=True, eq=False)
class Source:
    """Where a weight of [out, in] lies in a tensor that may be transposed, stacked or fused."""

    tensor: TensorInfo
    #: The name that the weight has, or would have if it were a tensor of its own.
    name: str
    shape: Pair
    part: int = 0
    is_transposed: bool = False
    #: Which of the stored output channels are its own, in order. None means the first ones.
    rows: slice | NDArray[np.intp] | None = None

    @property
    def bands(self) -> list[slice]:
        """The ranges of rows in which to read it."""
        if self.rows is not None:
            return [slice(0, self.shape[0])]
        return [rows for rows, _ in bands(self.shape, _BAND_ITEMS)]

    def read(self, band: slice) -> Tensor:
        """A copy of some of its rows, decoded if it is quantized."""
        stored_rows = swap_if(self.is_transposed, self.tensor.view.matrix)[0]
        rows = band if self.rows is None else slice(0, stored_rows)
        cols = slice(0, self.shape[1])
        values = self._window((cols, rows)).T if self.is_transposed else self._window((rows, cols))
        return (values if self.rows is None else values[self.rows][band]).contiguous()

    def _window(self, window: Window) -> Tensor:
        tensor = self.tensor
        if tensor.copies:
            backend = select_backend(None)
            return torch.from_numpy(
                backend.to_host(decode(backend, tensor.copies[0], self.part, window)).array
            )
        if blocks := tensor.ggml_blocks:
            rows = blocks.load().reshape(tensor.view.parts, tensor.view.matrix[0], -1)[self.part]
            return _from_ggml(tensor, rows[window[0]])[:, window[1]]
        assert tensor.values is not None
        host = planes_of(tensor.values, tensor.view)(self.part).read(window)
        return torch.from_numpy(np.array(host.array)).view(getattr(torch, host.dtype))


def whole_tensor(tensor: TensorInfo) -> Tensor:
    """All of a tensor that is small enough to hold."""
    if tensor.copies:
        return torch.from_numpy(decoded(select_backend(None), tensor))
    if tensor.ggml_blocks:
        return _from_ggml(tensor, tensor.ggml_blocks.load())
    array = tensor.values or tensor.arrays[0]
    return torch.from_numpy(np.array(array.floats() if "float" in array.dtype else array.load()))


def _from_ggml(tensor: TensorInfo, rows: NDArray[np.uint8]) -> Tensor:
    try:
        import gguf
    except ImportError:
        raise FpqError(
            f"decoding {tensor.dtype} needs the gguf package. Run: pip install gguf"
        ) from None
    try:
        kind = gguf.GGMLQuantizationType[tensor.dtype.removeprefix("GGUF ")]
        return torch.from_numpy(gguf.dequantize(np.array(rows), kind))
    except (KeyError, NotImplementedError):
        raise FpqError(
            f"{tensor.name} is {tensor.dtype}, which the gguf package cannot decode."
        ) from None
