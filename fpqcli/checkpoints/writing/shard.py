"""A safetensors file whose arrays are filled in a piece at a time, in any order."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np

from fpqcli.checkpoints.containers.archive import Items
from fpqcli.checkpoints.writing.header import HeaderEntry, lay_out

#: Pieces from this size are written by another thread, while the next is being computed.
_BACKGROUND_BYTES = 1 << 18


class Shard:
    """One safetensors file being written. Leaving its `with` block finishes and syncs it."""

    def __init__(
        self, path: Path, entries: Iterable[HeaderEntry], metadata: Mapping[str, str]
    ) -> None:
        self.header, self.offsets = lay_out(entries, metadata)
        self.file = path.open("xb", buffering=0)
        self.writer = ThreadPoolExecutor(1)
        self.pending: list[Future[None]] = []

    def put(self, entry: HeaderEntry, offset: int, items: Items) -> None:
        """Writes `items` into an array, `offset` bytes from that array's start."""
        data = np.ascontiguousarray(items).reshape(-1).view(np.uint8).data
        if len(data) < _BACKGROUND_BYTES:
            self._write(data, self.offsets[entry.name] + offset)
            return
        while len(self.pending) > 1:
            self.pending.pop(0).result()
        self.pending.append(self.writer.submit(self._send, data, self.offsets[entry.name] + offset))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self._write(memoryview(self.header), 0)
                for write in self.pending:
                    write.result()
                os.fsync(self.file.fileno())
        finally:
            self.writer.shutdown(cancel_futures=True)
            self.file.close()

    def _write(self, data: memoryview, offset: int) -> None:
        while data:
            count = os.pwrite(self.file.fileno(), data, offset)
            data, offset = data[count:], offset + count

    def _send(self, data: memoryview, offset: int) -> None:
        self._write(data, offset)
        # This starts the transfer to the disk, so that the fsync, which no signal ends, is short.
        with suppress(AttributeError):  # not on macOS
            os.posix_fadvise(self.file.fileno(), offset, len(data), os.POSIX_FADV_DONTNEED)
