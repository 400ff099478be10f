"""Sends matrices from files or main memory to a device, without waiting for them to arrive."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.geometry import Pair
from fpq_kernels.host import HostMatrix

#: On an H200, much smaller pieces did not fill the bus, and pinning takes 2 ms for each MiB.
PIECE_BYTES = 1 << 22


class Source(NamedTuple):
    """A row-major matrix whose bytes can be read piece by piece."""

    shape: Pair
    dtype: str
    #: Fills a buffer with the bytes from an offset on. Both are whole items.
    read_into: Callable[[NDArray[np.uint8], int], None]

    @classmethod
    def of(cls, x: HostMatrix) -> "Source":
        """Wraps a matrix in main memory, which may have any strides."""
        items = x.array.view(f"u{x.array.itemsize}")
        cols = x.shape[1]

        def read_into(buffer: NDArray[np.uint8], offset: int) -> None:
            out, at = buffer.view(items.dtype), offset // items.itemsize
            # The end of one row, whole rows, and the start of another.
            while len(out):
                row, col = divmod(at, cols)
                rows = 1 if col else max(1, len(out) // cols)
                piece = items[row : row + rows, col : col + len(out)]
                np.copyto(out[: piece.size].reshape(piece.shape), piece)
                out, at = out[piece.size :], at + piece.size

        return cls(x.shape, x.dtype, read_into)


class Uploader:
    """Copies through two pinned buffers, so that filling one overlaps with sending the other.

    Small matrices follow each other in a buffer. The only wait is for a buffer that is still being
    sent when its turn comes again. An uploader belongs to one thread and one stream.
    """

    def __init__(self, device: str, piece_bytes: int = PIECE_BYTES) -> None:
        self.device = torch.device(device)
        self.on_gpu = self.device.type == "cuda"
        self._buffers = torch.empty((2, piece_bytes), dtype=torch.uint8, pin_memory=self.on_gpu)
        self._current, self._used = 0, 0
        #: For each buffer, an event that follows the last copy from it.
        self._sent: list[Any] = [None, None]

    def upload(self, source: Source) -> Tensor:
        """Queues a copy to the device on the current stream, and returns the tensor it fills."""
        out = torch.empty(source.shape, dtype=getattr(torch, source.dtype), device=self.device)
        target, capacity = out.view(-1).view(torch.uint8), self._buffers.shape[1]
        for offset in range(0, len(target), capacity):
            piece = self._room_for(min(capacity, len(target) - offset))
            source.read_into(piece.numpy(), offset)
            target[offset : offset + len(piece)].copy_(piece, non_blocking=True)
        return out

    def _room_for(self, count: int) -> Tensor:
        if self._used + count > self._buffers.shape[1]:
            self._sent[self._current] = self._mark()
            self._current, self._used = 1 - self._current, 0
            if (sent := self._sent[self._current]) is not None:
                sent.synchronize()
        start, self._used = self._used, self._used + count + -count % 64
        return self._buffers[self._current, start : start + count]

    def _mark(self) -> Any:
        return torch.cuda.current_stream(self.device).record_event() if self.on_gpu else None


def indexed(device: str) -> str:
    """Gives "cuda" the index of the calling thread's current GPU, which a new thread would lose."""
    is_open = device == "cuda" and torch.cuda.is_available()
    return f"cuda:{torch.cuda.current_device()}" if is_open else device


@contextmanager
def own_stream(device: str) -> Iterator[None]:
    """Gives the calling thread a stream of its own, so that its work overlaps with the others'.

    It also makes `device` the thread's current GPU. A new thread's is GPU 0, on which entering a
    stream or pinning memory would otherwise start a context that takes hundreds of megabytes.
    """
    if torch.device(device).type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):  # type: ignore[no-untyped-call]
        yield


def free_bytes(device: str) -> int | None:
    """Returns the free memory of a GPU, or None for any other device."""
    return torch.cuda.mem_get_info(device)[0] if torch.device(device).type == "cuda" else None
