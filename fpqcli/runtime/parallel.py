"""Divides tensors among the ranks of a job, and a rank's small tensors among its cores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from fpq_kernels.internal import default_threads
from fpqcli.runtime import forking
from fpqcli.runtime.devices import Compute
from fpqcli.runtime.progress import Advance, Progress
from fpqcli.runtime.ranks import shares
from fpqcli.runtime.read_ahead import FileRange, reading_ahead

#: What a tensor costs before its first element, and what forking costs, both in elements.
_TENSOR_COST, _FORK_COST = 1 << 17, 1 << 26


class Job(Protocol):
    """The work on one tensor, as far as dividing it needs to know."""

    #: The parts of files that it reads, and the bytes that the tensor takes.
    extents: Sequence[FileRange]
    nbytes: int
    #: What it adds to the progress.
    elements: int
    #: Whether its kernels can keep every core busy.
    is_large: bool

    def fingerprint(self) -> object:
        """Describes the work. Rank 0 compares every rank's, and stops the job if any differs."""


J = TypeVar("J", bound=Job)
R = TypeVar("R")
#: Does a share of the jobs, and yields a result for each, in order.
Work = Callable[[Sequence[J], Compute, Advance], Iterator[R]]


def map_tensors(
    work: Work[J, R],
    jobs: Sequence[J],
    compute: Compute,
    progress: Progress,
    confirm: Callable[[], None],
    may_fork: bool,
) -> list[R]:
    """Runs `work` on every job, and returns the results in order. Only rank 0 returns.

    Each process calls `confirm` after its share, to check that its files did not change.
    """
    ranks = compute.ranks
    mine = shares([job.nbytes + _TENSOR_COST for job in jobs], ranks.size)[ranks.rank]
    total = sum(jobs[n].elements for n in mine)

    def advance(count: int) -> None:
        ranks.poll()
        progress(count, total)

    def run(places: Sequence[int], compute: Compute, advance: Advance) -> Iterator[tuple[int, R]]:
        share = [jobs[n] for n in places]
        with reading_ahead([job.extents for job in share]) as step:
            for pair in zip(places, work(share, compute, advance), strict=True):
                step()
                yield pair
        confirm()

    found: dict[int, R] = {}
    small = [n for n in mine if not jobs[n].is_large]
    costs = [jobs[n].elements + _TENSOR_COST for n in small]
    workers = min(compute.threads or default_threads(), len(small), sum(costs) // _FORK_COST)
    if workers > 1 and may_fork and forking.is_safe():
        divided = ([small[k] for k in share] for share in shares(costs, workers))
        tasks = [partial(run, places, replace(compute, threads=1)) for places in divided]
        forking.in_children(tasks, advance, found.update)
    found.update(run([n for n in mine if n not in found], compute, advance))
    for theirs in ranks.gather(found, (job.fingerprint() for job in jobs)):
        found |= theirs
    return [found[n] for n in range(len(jobs))]
