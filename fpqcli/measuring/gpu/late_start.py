"""`--device auto`: work starts on the CPU, and a GPU takes over only if that would pay.

Starting torch and CUDA takes longer than the CPU needs for most checkpoints. So the CPU's rate is
measured first, and the GPU is started in the background while the CPU goes on.
"""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from fpqcli.measuring.cases import Case

T = TypeVar("T")

# Measured on an H200 with PCIe 5 and 16 cores. docs/gpu.md has the figures.
START_SECONDS = 4.5
BYTES_PER_SECOND_PER_THREAD = 5.5e9
BYTES_PER_SECOND = 30e9
#: An estimate of the Python and the launches for each matrix, which threads do not divide.
SECONDS_PER_MATRIX = 0.4e-3
#: The CPU's rate is not trusted before it has worked for this long.
TRIAL_SECONDS = 0.5


class LateGpu(Generic[T]):
    """Watches the progress of a job, and runs `start` in the background once it would pay.

    `start` gives whatever the GPU's work needs, or None if there is no GPU to use after all. It is
    given an event that is set once the job has ended, and should then return soon.
    """

    def __init__(
        self,
        tensors: Sequence[Sequence[Case]],
        threads: int,
        start: Callable[[threading.Event], T | None],
    ) -> None:
        """`tensors` has the cases of each tensor that a GPU could take."""
        self._tensors, self._threads, self._start = tensors, threads, start
        self._began, self._done = time.monotonic(), 0
        #: The GPU's share of the work in elements, and the seconds that it would take for all.
        self._estimate: tuple[int, float] | None = None
        self._thread: threading.Thread | None = None
        self._ready: T | None = None
        self._ended = threading.Event()

    def advance(self, count: int, total: int) -> T | None:
        """Takes the job's progress, and returns the result of `start` once there is one."""
        self._done += count
        if self._thread is None and self._would_pay(total):
            self._thread = threading.Thread(target=self._run, name="fpq-gpu-start", daemon=True)
            self._thread.start()
        return self._ready if self._done < total else None

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, kind: object, *_: object) -> None:
        """A process must not end in the middle of starting CUDA, unless it was told to stop."""
        self._ended.set()
        stopped = isinstance(kind, type) and issubclass(kind, KeyboardInterrupt)
        if self._thread is not None and not stopped:
            self._thread.join()

    def _would_pay(self, total: int) -> bool:
        """Whether the GPU, once started, would at least halve the time of what it could take."""
        elapsed = time.monotonic() - self._began
        if elapsed < TRIAL_SECONDS or not self._done:
            return False
        movable, gpu_seconds = self._estimate = self._estimate or self._estimated()
        cpu_seconds = elapsed * movable / self._done
        left = 1 - self._done / total
        return left * cpu_seconds > 2 * START_SECONDS and gpu_seconds < cpu_seconds / 2

    def _estimated(self) -> tuple[int, float]:
        firsts = [cases[0].tensor for cases in self._tensors]
        rate = min(BYTES_PER_SECOND, self._threads * BYTES_PER_SECOND_PER_THREAD)
        on_bus = sum(tensor.nbytes or 2 * tensor.numel for tensor in firsts) / rate
        in_python = sum(tensor.view.parts for tensor in firsts) * SECONDS_PER_MATRIX
        elements = sum(cases[0].tensor.numel * len(cases) for cases in self._tensors)
        return elements, max(on_bus, in_python)

    def _run(self) -> None:
        # An import holds the interpreter's lock. The CPU's work would wait 5 ms for it after
        # each kernel, which is longer than the kernel takes.
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-4)
        try:
            self._ready = self._start(self._ended)
        finally:
            sys.setswitchinterval(interval)
