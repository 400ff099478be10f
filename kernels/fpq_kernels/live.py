"""Measures the tensors of a running job as they come, and waits for their device only at the end.

`measure_many` needs all of its tensors at once, which would keep a whole step's activations alive.
This is the same queue, held open. It is internal: `fpqcli.watch` is its only user.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fpq_kernels.arguments import checked_call, plain_tensor
from fpq_kernels.backend import Backend
from fpq_kernels.checked import require_checked, require_no, runs_triton
from fpq_kernels.foreign import measuring
from fpq_kernels.foreign.copies import Copy
from fpq_kernels.foreign.measuring import StoredPart, copies_of
from fpq_kernels.host import HostMatrix
from fpq_kernels.measurement import summarize
from fpq_kernels.recipe import Recipe
from fpq_kernels.scan import Scan
from fpq_kernels.selfcheck import differences, shape_like
from fpq_kernels.sums import Sums, ValueSums
from fpq_kernels.survey import Floats

__all__ = ["DeviceWork", "Pending", "StoredPart", "copies_of", "decoded", "stored_parts"]

T = TypeVar("T")
#: The kinds of stored tensor whose Triton kernels have agreed with the reference.
_checked_kinds: set[object] = set()


class Pending(NamedTuple):
    """The results for one matrix. The functions may be called once the work has been waited for."""

    values: Callable[[], ValueSums]
    #: For each recipe: its sums, and the amax of its tensor scale if it has a single one.
    sums: list[Callable[[], Sums]]
    amaxes: list[Tensor | float | None]
    #: The sum of squares of each row, and of each column, in fp64 on the matrix's device.
    energy: tuple[Tensor, Tensor]


class DeviceWork:
    """Queues measurements on a GPU, or else takes them at once. It is for one thread at a time."""

    def __init__(self, backend: str | None = None) -> None:
        self.backend = backend
        #: A queue for each device and stream that has had work.
        self._queues: dict[tuple[torch.device, Any], Any] = {}

    def scan_for_blocks(self, x: Tensor, recipe: Recipe) -> Scan[Any]:
        """A scan that ranks and reads a matrix's blocks. Each of its calls waits for the device."""
        require_checked("surveying", recipe.format, x, recipe.columnwise, self.backend)
        require_checked("quantizing", recipe.format, x, recipe.columnwise, self.backend)
        return self._scan(x)

    def _scan(self, x: Tensor) -> Scan[Any]:
        kernels, shape = self._kernels(plain_tensor(x, "x")), (x.shape[0], x.shape[1])
        return Scan(
            kernels, shape, lambda window: kernels.from_tensor(x[window]), kernels.max_items
        )

    def measure(self, x: Tensor, recipes: Sequence[Recipe]) -> Pending:
        """Measures a matrix that is not empty. It may be freed as soon as this returns."""
        scan = self._scan(x)
        for recipe in recipes:
            require_checked("measuring", recipe.format, x, recipe.columnwise, self.backend)
        if all(scan.backend.has_kernels(r.format) for r in recipes) and (queue := self._queue(x)):
            return _queued(queue, x, recipes)
        values = scan.describe()
        recipes = [scan.with_amax(recipe) for recipe in recipes]
        amaxes: list[Tensor | float | None] = [
            None if recipe.amax is None else float(recipe.amax[0]) for recipe in recipes
        ]
        lines = scan.backend.channel_values(scan.backend.from_tensor(x)).energy
        rows, cols = (torch.from_numpy(energy).to(x.device) for energy in lines)
        return Pending(
            _known(values), list(map(_known, scan.measure(recipes))), amaxes, (rows, cols)
        )

    def fetch(self, x: Tensor) -> Callable[[], Floats]:
        """Returns a function that gives a vector of fp64 values on the host, after the wait."""
        queue = self._queue(x)
        read: Callable[[], Floats] = queue.fetch(x) if queue else _known(x.cpu().numpy())
        return read

    def wait(self) -> None:
        """Waits once for each stream that was given work."""
        for (_, stream), queue in self._queues.items():
            with torch.cuda.stream(stream) if stream else nullcontext():
                if queue:
                    queue.wait()

    def _kernels(self, x: Tensor) -> Backend[Any]:
        # Any format and dtype give the same back end.
        return checked_call(
            "fp8", (), torch.float32, x.device, False, "compact", self.backend
        ).backend

    def _queue(self, x: Tensor) -> Any:
        """The queue of x's device and current stream, or None if that has no Triton kernels."""
        place = x.device, torch.cuda.current_stream(x.device) if x.is_cuda else None
        if place not in self._queues:
            new_queue = getattr(self._kernels(x), "queue", None)
            self._queues[place] = new_queue and new_queue()
        return self._queues[place]


def stored_parts(copy: Copy, original: Tensor | None) -> list[StoredPart]:
    """Each matrix of a quantized tensor, beside its original if that is known.

    The kernels for it depend on how its library lays it out. So on a GPU, the first tensor of each
    kind is itself the input of the self-check.
    """
    if not (parts := measuring.stored_parts(copy, original, None)):
        return parts
    part, codes = parts[0], copy.parts[0].codes
    dtype = None if original is None else original.dtype
    kind = copy.format, copy.columnwise, dtype, shape_like(part.scan.shape), codes.device
    if runs_triton(codes, None) and kind not in _checked_kinds:
        trusted = measuring.stored_parts(copy, original, "reference")[0]
        found, expected = (
            asdict(summarize(own.scan.measure([own.recipe])[0]))
            | {"values": decoded(own).nan_to_num().cpu().numpy().tobytes()}
            for own in (part, trusted)
        )
        require_no(differences(f"stored {copy.format}", found, expected), codes.device)
        _checked_kinds.add(kind)
    return parts


def decoded(part: StoredPart) -> Tensor:
    """The values of a stored matrix, in fp32 on its own device."""
    (rows, cols), kernels = part.scan.shape, part.scan.backend
    values = kernels.decode(part.recipe.for_window(slice(0, rows), slice(0, cols)))
    return torch.from_numpy(values.array) if isinstance(values, HostMatrix) else values


def _queued(queue: Any, x: Tensor, recipes: Sequence[Recipe]) -> Pending:
    from fpq_kernels.gpu.quantizing import find_amax
    from fpq_kernels.gpu.queue import Request

    requests, found = [], dict[object, Tensor | None]()
    for recipe in recipes:
        request, fmt = Request.of(x, recipe), recipe.format
        if fmt.has_one_amax:
            # Only the Hadamard transform gives a recipe an amax of its own.
            if (kind := fmt.rht and (fmt.hadamard_signs, recipe.columnwise)) not in found:
                found[kind] = find_amax(x, request.geometry, queue.arch)
            request = request._replace(amax=found[kind])
        requests.append(request)
    norms = (torch.linalg.vector_norm(x, dim=axis, dtype=torch.float32) for axis in (1, 0))
    rows, cols = (norm.nan_to_num(0.0, 0.0).double().square() for norm in norms)
    amaxes: list[Tensor | float | None] = [request.amax for request in requests]
    return Pending(queue.describe(x), queue.measure(x, requests), amaxes, (rows, cols))


def _known(value: T) -> Callable[[], T]:
    return lambda: value
