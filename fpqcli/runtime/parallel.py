"""Divides tensors among ranks, and a rank's small tensors among its cores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from fpq_kernels.internal import default_threads
from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.pairing import Original
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.cases import Case
from fpqcli.runtime import forking
from fpqcli.runtime.devices import Compute
from fpqcli.runtime.progress import Advance, Progress
from fpqcli.runtime.ranks import shares
from fpqcli.runtime.read_ahead import reading_ahead

T = TypeVar("T")
R = TypeVar("R")
#: Gives a result for each item, in order.
Work = Callable[[Sequence[T], Compute, Advance], Iterator[R]]

#: Below this many elements, the Python around a kernel call keeps other threads waiting.
_SMALL = 1 << 22
#: What a tensor costs before its first element, and what forking does, in elements.
_TENSOR_COST = 1 << 17
_FORK_COST = 1 << 26


@dataclass(slots=True)
class Job:
    """What the work on one tensor takes."""

    #: Tells one tensor's work from another's.
    key: object
    arrays: Sequence[Array]
    nbytes: int
    #: What it adds to the progress.
    elements: int
    #: Whether its kernels can keep every core busy.
    is_large: bool

    @classmethod
    def reading(cls, tensor: TensorInfo, cases: Sequence[Case]) -> "Job":
        arrays, numel = tensor.arrays, tensor.numel
        if not cases and tensor.copies and tensor.copies[0].format.element.bits == 4:
            # With no case only NaN is looked for, and FP4 codes cannot be that.
            arrays = arrays[1:]
        for case in cases[:1]:
            if isinstance(case.basis, Original) and tensor.values is not case.basis.array:
                arrays = (*arrays, *filter(None, [case.basis.array]))
        nbytes = tensor.nbytes + sum(copy.size.total_bytes for copy in tensor.copies)
        is_large = bool(cases) and numel // max(1, tensor.view.parts) >= _SMALL
        key = tensor.name, tensor.shape, [(c.label, c.origin, c.amax, c.seed) for c in cases]
        return cls(key, arrays, nbytes, numel * max(1, len(cases)), is_large)


class _RelievedError(Exception):
    """Ends the work in hand, so that other work can take the items that are left."""

    def __init__(self, work: Work[Any, Any]) -> None:
        super().__init__()
        self.work = work


def map_tensors(
    request: Subject,
    compute: Compute,
    work: Work[T, R],
    items: Sequence[T],
    jobs: Sequence[Job],
    progress: Progress,
    relief: Callable[[int, int], Work[T, R] | None] | None = None,
) -> list[R]:
    """The results in the order of `items`, however they were divided. Only rank 0 returns.

    `relief` hears of the progress too. If it returns other work, that takes the remaining items.
    """
    ranks = compute.ranks
    mine = shares([job.nbytes + _TENSOR_COST for job in jobs], ranks.size)[ranks.rank]
    total = sum(jobs[n].elements for n in mine)
    checkpoints = [c for c in (request.checkpoint, request.reference) if c]

    def advance(count: int) -> None:
        ranks.poll()
        progress(count, total)

    def advance_until_relieved(count: int) -> None:
        advance(count)
        if relief and (other := relief(count, total)):
            raise _RelievedError(other)

    def run(
        work: Work[T, R], places: Sequence[int], compute: Compute, advance: Advance
    ) -> Iterator[tuple[int, R]]:
        extents = [[array.extent for array in jobs[n].arrays if array.extent] for n in places]
        with reading_ahead(extents) as step:
            for pair in zip(
                places, work([items[n] for n in places], compute, advance), strict=True
            ):
                step()
                yield pair
        for checkpoint in checkpoints:
            checkpoint.confirm_unchanged()

    found: dict[int, R] = {}
    small = [n for n in mine if not jobs[n].is_large]
    costs = [jobs[n].elements + _TENSOR_COST for n in small]
    workers = min(compute.threads or default_threads(), len(small), sum(costs) // _FORK_COST)
    is_local = not any(checkpoint.label.startswith("hf://") for checkpoint in checkpoints)
    try:
        if workers > 1 and is_local and forking.is_safe():
            alone = replace(compute, threads=1)
            own = ([small[k] for k in share] for share in shares(costs, workers))
            tasks = [partial(run, work, places, alone) for places in own]
            forking.in_children(tasks, advance_until_relieved, found.update)
        found.update(
            run(work, [n for n in mine if n not in found], compute, advance_until_relieved)
        )
    except _RelievedError as relieved:
        found.update(run(relieved.work, [n for n in mine if n not in found], compute, advance))
    for theirs in ranks.gather(found, [job.key for job in jobs]):
        found |= theirs
    return [found[n] for n in range(len(items))]
