"""Queues measurements on a GPU, and fetches all of their results with one wait."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpq_kernels.geometry import Geometry, Pair, ceil_div
from fpq_kernels.gpu import plans, totals
from fpq_kernels.gpu.launch import Launch, cached
from fpq_kernels.gpu.operands import (
    NO_NOISE,
    StoredOnDevice,
    address,
    geometry_for,
    memory_of,
    noise_of,
)
from fpq_kernels.gpu.parameters import Buffers, Noise
from fpq_kernels.gpu.spec import TILE_COLS
from fpq_kernels.gpu.tiling import Memory, Stored
from fpq_kernels.recipe import Recipe
from fpq_kernels.stored import StoredMatrix
from fpq_kernels.sums import Sums, ValueSums

_WORD = 8
#: The words of the first chunk of results. It holds those of any one measurement.
_FIRST_CHUNK = 2048


class Request(NamedTuple):
    """One way to measure a matrix."""

    geometry: Geometry
    #: Fixes the tensor scale. It is contiguous fp32 on the device.
    amax: Tensor | None = None
    noise: Noise = NO_NOISE
    stored: StoredOnDevice | None = None
    #: Whether the matrix is only the decoding of `stored`, and no original.
    alone: bool = False

    @classmethod
    def of(cls, x: Tensor, recipe: Recipe) -> "Request":
        """Sends what the recipe holds in main memory to x's device."""
        geometry, stored = geometry_for(x, recipe), recipe.stored
        if isinstance(stored, StoredMatrix):
            return cls(geometry, stored=StoredOnDevice.of(stored, x.device), alone=recipe.alone)
        amax = None
        if recipe.amax is not None and recipe.format.has_tensor_scale:
            amax = torch.tensor(recipe.amax).to(x.device, non_blocking=True)
        return cls(geometry, amax, noise_of(geometry, recipe.seed, recipe.origin))


class Queue:
    """Work for the current stream of one device. One thread at a time may use it.

    The methods launch kernels and return functions, which give the results once `wait` has been
    called. A matrix may be freed as soon as a method returns, as with any torch operator.
    """

    def __init__(self, device: torch.device, arch: int) -> None:
        self.device, self.arch = device, arch
        #: Zeroed memory for results, each chunk twice the size of the last.
        self._chunks: list[Tensor] = []
        self._used = self._room = self._origin = 0
        self._fetched: NDArray[np.int64] | None = None
        self._scratch: Tensor | None = None
        #: The tensors given to `fetch`, as words, and how many words they have in all.
        self._extras: list[Tensor] = []
        self._extra_words = 0

    def describe(self, x: Tensor) -> Callable[[], ValueSums]:
        """Queues the sums and extremes of a matrix's values."""
        count, fields = x.numel(), len(totals.VALUE_FIELDS)
        shape = x.shape[0], x.shape[1]
        describe, finish, capacity = _describing(shape, memory_of(x), self.arch, x.get_device())
        at, read = self._reserve(fields)
        partials = self._scratch_of(fields * capacity)
        describe(address(x), partials)
        finish(partials, at)
        return lambda: totals.value_sums(read().view(np.float64), count)

    def measure(self, x: Tensor, requests: Sequence[Request]) -> list[Callable[[], Sums]]:
        """Queues a measurement for each request. Those that need the same amax share its pass."""
        found: dict[object, tuple[int, object]] = {}
        results = []
        for request in requests:
            geometry, fmt = request.geometry, request.geometry.format
            if request.stored is not None:
                buffers = request.stored.buffers
            elif request.amax is not None:
                buffers = Buffers(0, 0, address(request.amax), 0)
            elif fmt.needs_amax_pass:
                oriented = (fmt.rht or fmt.needs_whole_rows) and geometry.columnwise
                kind = fmt.needs_whole_rows, fmt.rht and fmt.hadamard_signs + 1, oriented
                if kind not in found:
                    found[kind] = self._find_amax(x, geometry)
                buffers = Buffers(0, 0, found[kind][0], 0)
            else:
                buffers = Buffers(0, 0, 0, 0)
            results.append(self._measure(x, request, buffers))
        return results

    def measure_recipes(self, x: Tensor, recipes: Sequence[Recipe]) -> list[Callable[[], Sums]]:
        """Queues a measurement for each recipe."""
        return self.measure(x, [Request.of(x, recipe) for recipe in recipes])

    def fetch(self, x: Tensor) -> Callable[[], NDArray[np.float64]]:
        """Has the wait bring along a vector of fp64 values that other code computed."""
        start = self._extra_words
        self._extras.append(x.view(torch.int64))
        self._extra_words = stop = start + len(x)

        def read() -> NDArray[np.float64]:
            assert self._fetched is not None, "a result was read before the wait"
            return self._fetched[self._room + start : self._room + stop].view(np.float64)

        return read

    def wait(self) -> None:
        """Copies every result to the host. Nothing can be queued afterwards."""
        if pieces := [*self._chunks, *self._extras]:
            self._fetched = (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).cpu().numpy()
        self._scratch = None

    def _find_amax(self, x: Tensor, geometry: Geometry) -> tuple[int, object]:
        """Its address, and what keeps that memory from being reused."""
        if geometry.format.needs_whole_rows:
            held = x.new_zeros(geometry.oriented[0], dtype=torch.float32)
            at = address(held)
        else:
            held, (at, _) = None, self._reserve(1)
        launch = cached(plans.find_amax, x.get_device(), geometry, memory_of(x), self.arch, True)
        launch(address(x), at)
        return at, held

    def _measure(self, x: Tensor, request: Request, buffers: Buffers) -> Callable[[], Sums]:
        geometry, fields = request.geometry, len(totals.ERROR_FIELDS)
        layout, stored = (
            (request.stored.layout, request.stored.matrix) if request.stored else (None, None)
        )
        plan = _measuring(geometry, memory_of(x), self.arch, x.get_device(), layout)
        # After the bins come the count of flushed blocks and the flag of any tile that needs care.
        at, read = self._reserve(fields + plan.bins + 2)
        histogram, partials = at + fields * _WORD, self._scratch_of(plan.scratch_words)
        flags, table = partials + plan.flags_at * _WORD, partials + plan.table_at * _WORD
        for launch in plan.over_tiles:
            launch(
                address(x), buffers, partials, histogram, flags, table, request.noise, request.alone
            )
        if plan.close_rows:
            plan.close_rows(table, partials, histogram)
        plan.finish(partials, at)

        def sums() -> Sums:
            words = read()
            found = words[:fields].view(np.float64)
            whole = totals.error_sums(found, words[fields:-1], geometry, stored)
            return whole.as_one_block() if geometry.format.is_one_block else whole

        return sums

    def _reserve(self, words: int) -> tuple[int, Callable[[], NDArray[np.int64]]]:
        """The address of zeroed words, and a function that gives them after `wait`."""
        if self._used + words > self._room:
            size = _FIRST_CHUNK << len(self._chunks)
            self._chunks.append(torch.zeros(size, dtype=torch.int64, device=self.device))
            self._origin = address(self._chunks[-1]) - self._room * _WORD
            self._used, self._room = self._room, self._room + size
        span = slice(self._used, self._used + words)
        self._used = span.stop

        def read() -> NDArray[np.int64]:
            assert self._fetched is not None, "a result was read before the wait"
            return self._fetched[span]

        return self._origin + span.start * _WORD, read

    def _scratch_of(self, words: int) -> int:
        """Kernels of one stream run in order, so every measurement can use the same memory."""
        if self._scratch is None or len(self._scratch) < words:
            self._scratch = torch.empty(words, dtype=torch.int64, device=self.device)
        return address(self._scratch)


class _Measuring(NamedTuple):
    """The launches of one measurement, and the layout of its scratch memory in words."""

    over_tiles: list[Launch]
    close_rows: Launch | None
    finish: Launch
    bins: int
    flags_at: int
    table_at: int
    scratch_words: int


@lru_cache(maxsize=4096)
def _describing(shape: Pair, memory: Memory, arch: int, device: int) -> tuple[Launch, Launch, int]:
    (job,), capacity, _ = plans.describe(shape, memory, arch)
    finish = plans.finish(len(totals.VALUE_FIELDS), totals.VALUES_ADDED, capacity, arch)
    return job.on(device), finish.on(device), capacity


@lru_cache(maxsize=4096)
def _measuring(
    geometry: Geometry, memory: Memory, arch: int, device: int, stored: Stored | None
) -> _Measuring:
    jobs, capacity, tile_count = plans.measure(geometry, memory, arch, stored)
    spec, fields, (rows, cols) = jobs[0].spec, len(totals.ERROR_FIELDS), geometry.oriented
    launches = [job.on(device) for job in jobs]
    close_rows = launches.pop() if spec.spans_tiles else None
    finish = plans.finish(fields, totals.ERRORS_ADDED, capacity, arch).on(device)
    table_at = fields * capacity + ceil_div(tile_count, 2)
    table = spec.spans_tiles * len(totals.BLOCK_FIELDS) * rows * ceil_div(cols, TILE_COLS)
    return _Measuring(
        launches, close_rows, finish, spec.bins, fields * capacity, table_at, table_at + table
    )
