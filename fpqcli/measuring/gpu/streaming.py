"""Measures tensors on a GPU at the speed of the bus.

Several threads each take the next tensor, read it into pinned memory, and queue its copy and its
kernels on a stream of their own. A thread waits for results only once for a batch of tensors.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import (
    INPUT_DTYPES,
    Backend,
    Scan,
    Sums,
    ValueSums,
    Window,
    default_threads,
)
from fpq_kernels.transfer import Source, Uploader, free_bytes, own_stream
from fpqcli.checkpoints.containers.archive import KEPT_ARRAYS, dense_extent
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.containers.files import Extent
from fpqcli.checkpoints.pairing import Original
from fpqcli.measuring.cases import Case
from fpqcli.measuring.figures import Measured
from fpqcli.runtime.progress import Advance

if TYPE_CHECKING:
    from fpq_kernels.internal import Queue

#: On an H200, eight threads read 34 GB/s into the GPU and sixteen only 38.
MAX_THREADS = 8
#: A thread waits for its results after this many elements, or this many matrices.
BATCH_ITEMS = 1 << 29
BATCH_MATRICES = 256
#: The most elements at once of a matrix that is copied or converted in main memory first.
_HOST_ITEMS = 1 << 26

#: Gives a matrix's sums, of its values and for each case, once its queue has been waited for.
_Later = Callable[[], tuple[ValueSums, list[Sums]]]


def measure_streamed(
    tensors: Sequence[Sequence[Case]],
    backend: Backend[Any],
    device: str,
    advance: Advance,
    threads: int | None = None,
) -> Generator[Measured, None, None]:
    """Yields the sums of each tensor's cases, in order. They must be plain simulations."""
    # Each thread holds an array that must be decompressed or assembled whole in main memory.
    most = MAX_THREADS if all(_extent(cases[0]) for cases in tensors) else KEPT_ARRAYS
    count = min(most, threads or default_threads(), len(tensors))
    # Each thread may hold two fp32 matrices, and half of the memory is left to others.
    free = free_bytes(device)
    items = backend.max_items if free is None else min(backend.max_items, free // (16 * count))
    pipeline = _Pipeline(tensors, backend, device, items)
    workers = [threading.Thread(target=pipeline.work, name="fpq-stream") for _ in range(count)]
    found: dict[int, Measured] = {}
    try:
        for worker in workers:
            worker.start()
        for index in range(len(tensors)):
            while index not in found:
                news = pipeline.news.get()
                if isinstance(news, BaseException):
                    raise news
                found |= news[0]
                advance(news[1])
            yield found.pop(index)
    finally:
        pipeline.stopped.set()
        for worker in workers:
            if worker.is_alive():
                worker.join()


class _Pipeline:
    """What the threads share."""

    def __init__(
        self, tensors: Sequence[Sequence[Case]], backend: Backend[Any], device: str, items: int
    ) -> None:
        self.backend, self.device, self.items = backend, device, items
        self.waiting = deque(enumerate(tensors))
        #: Finished tensors by index with the count of elements just done, or an error.
        self.news: SimpleQueue[tuple[dict[int, Measured], int] | BaseException] = SimpleQueue()
        self.stopped = threading.Event()

    def work(self) -> None:
        try:
            with own_stream(self.device):
                uploader = Uploader(self.device)
                while self.waiting:
                    self._batch(uploader)
        except BaseException as error:
            self.news.put(error)

    def _batch(self, uploader: Uploader) -> None:
        """Queues tensors until there are enough, waits once, and reports them."""
        queue: Queue | None = getattr(self.backend, "queue", lambda: None)()
        queued: dict[int, list[_Later]] = {}
        elements = matrices = work = 0
        while elements < BATCH_ITEMS and matrices < BATCH_MATRICES:
            try:
                index, cases = self.waiting.popleft()
            except IndexError:
                break
            tensor, parts = cases[0].tensor, range(cases[0].tensor.view.parts)
            if queue and self._can_queue(cases):
                queued[index] = [self._queue(queue, uploader, cases, part) for part in parts]
                work += tensor.numel * len(cases)
            else:
                queued[index] = [self._scan(uploader, cases, part) for part in parts]
            elements, matrices = elements + tensor.numel, matrices + len(parts)
        if queue:
            queue.wait()
        self.news.put(({index: _pooled(parts) for index, parts in queued.items()}, work))

    def _can_queue(self, cases: Sequence[Case]) -> bool:
        fits = math.prod(cases[0].tensor.view.matrix) <= self._most_items(cases[0])
        return fits and all(self.backend.has_kernels(case.format) for case in cases)

    def _most_items(self, case: Case) -> int:
        return self.items if _extent(case) else min(self.items, _HOST_ITEMS)

    def _queue(
        self, queue: "Queue", uploader: Uploader, cases: Sequence[Case], part: int
    ) -> _Later:
        rows, cols = cases[0].tensor.view.matrix
        x = uploader.upload(self._source(cases[0], part, (slice(0, rows), slice(0, cols))))
        values, sums = queue.describe(x), queue.measure_recipes(x, [c.recipe(part) for c in cases])
        return lambda: (values(), [result() for result in sums])

    def _scan(self, uploader: Uploader, cases: Sequence[Case], part: int) -> _Later:
        """A matrix that is too large for the device, or has no kernel, goes a band at a time."""
        case = cases[0]
        scan = Scan(
            self.backend,
            case.tensor.view.matrix,
            lambda window: uploader.upload(self._source(case, part, window)),
            self._most_items(case),
        )
        recipes = [case.recipe(part) for case in cases]
        found = scan.describe(), scan.measure(recipes, lambda count: self.news.put(({}, count)))
        return lambda: found

    def _source(self, case: Case, part: int, window: Window) -> Source:
        """Whole rows are read straight from their file, which is faster than through a mapping."""
        basis, (height, width) = case.basis, case.tensor.view.matrix
        assert isinstance(basis, Original)
        rows, cols = window
        if (extent := _extent(case)) and cols == slice(0, width):
            row_bytes = width * BITS[basis.dtype] // 8
            start = extent.offset + (part * height + rows.start) * row_bytes
            source = Source(
                (rows.stop - rows.start, width),
                basis.dtype,
                lambda buffer, offset: extent.file.read_into(buffer, start + offset),
            )
        else:
            source = Source.of(basis.planes(part).read(window))

        def read_into(buffer: NDArray[np.uint8], offset: int) -> None:
            if self.stopped.is_set():
                raise CancelledError
            source.read_into(buffer, offset)

        return source._replace(read_into=read_into)


def _extent(case: Case) -> Extent | None:
    """The range of a file that holds the values just as the kernels take them, if there is one."""
    basis = case.basis
    assert isinstance(basis, Original)
    return dense_extent(basis.array) if basis.dtype in INPUT_DTYPES and not basis.how else None


def _pooled(parts: Sequence[_Later]) -> Measured:
    values, sums = zip(*(part() for part in parts), strict=True)
    whole = ValueSums.total(values)
    return [(whole, Sums.total(bands)) for bands in zip(*sums, strict=True)]
