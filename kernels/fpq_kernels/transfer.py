"""Streams matrices from main memory to a device, one ahead of the work on them."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpq_kernels.host import HostMatrix

Load = Callable[[], HostMatrix]


class Uploader:
    """Copies through two pinned buffers, so that filling one overlaps with sending the other."""

    def __init__(self, device: str, chunk_bytes: int = 1 << 24) -> None:
        self.device = torch.device(device)
        on_gpu = self.device.type == "cuda"
        self.stream = torch.cuda.Stream(self.device) if on_gpu else None  # type: ignore[no-untyped-call]
        self.buffers = [
            torch.empty(chunk_bytes, dtype=torch.uint8, pin_memory=on_gpu) for _ in range(2)
        ]
        self.sent: list[Any] = [None, None]

    def upload(self, x: HostMatrix) -> Tensor:
        """Returns when the copy is complete. One thread at a time."""
        rows, cols = x.shape
        items = x.array.view(f"i{x.array.itemsize}")
        capacity = len(self.buffers[0]) // items.itemsize
        width = max(1, min(cols, capacity))
        height = capacity // width
        dtype = getattr(torch, x.dtype)
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            out = torch.empty(x.shape, dtype=dtype, device=self.device)
            # A piece is whole rows or part of one row, so it is contiguous on the device.
            pieces = ((r, c) for r in range(0, rows, height) for c in range(0, cols, width))
            for n, (r, c) in enumerate(pieces):
                window = slice(r, r + height), slice(c, c + width)
                piece = items[window]
                if self.sent[n % 2] is not None:
                    self.sent[n % 2].synchronize()
                staged = self.buffers[n % 2][: piece.nbytes]
                np.copyto(staged.numpy().view(items.dtype).reshape(piece.shape), piece)
                out[window].copy_(staged.view(dtype).view(piece.shape), non_blocking=True)
                self.sent[n % 2] = self.stream.record_event() if self.stream else None
        if self.stream:
            self.stream.synchronize()
        return out

    def hand_over(self, x: Tensor) -> Tensor:
        """Keeps its memory from being reused for an upload while the caller's stream reads it."""
        if self.stream:
            x.record_stream(torch.cuda.current_stream(self.device))
        return x


class Pipeline:
    """Uploads the next expected matrix in the background. It holds at most that one."""

    def __init__(self, uploader: Uploader, expected: Iterable[tuple[Hashable, Load]]) -> None:
        self.uploader, self.expected = uploader, iter(expected)
        self.worker = ThreadPoolExecutor(1, "fpq-upload")
        self.ahead: tuple[Hashable, Future[Tensor]] | None = None
        self._start_next()

    def get(self, key: Hashable, load: Load) -> Tensor:
        """A matrix that was not the next expected is uploaded now, and the queue stays as it is."""
        if self.ahead is None or self.ahead[0] != key:
            return self.uploader.hand_over(self._submit(load).result())
        x = self.ahead[1].result()
        self._start_next()
        return self.uploader.hand_over(x)

    def close(self) -> None:
        self.ahead = None
        self.worker.shutdown(cancel_futures=True)

    def _start_next(self) -> None:
        upcoming = next(self.expected, None)
        self.ahead = None if upcoming is None else (upcoming[0], self._submit(upcoming[1]))

    def _submit(self, load: Load) -> Future[Tensor]:
        return self.worker.submit(lambda: self.uploader.upload(load()))
