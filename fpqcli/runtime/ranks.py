"""The processes of one job. This is the job of a single rank; torchrun.py has that of several."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_RUNS_IN_A_SHARE = 32


class ShareDoneError(Exception):
    """Ends a rank other than 0, whose part of the work is done."""

    def __init__(self, status: int) -> None:
        super().__init__()
        self.status = status


class Ranks:
    """This process's place in its job, and how it exchanges results with the other ranks."""

    rank = 0
    size = 1
    #: Its place among the ranks of its machine, and how many those are.
    local_rank = 0
    local_size = 1

    def poll(self) -> None:
        """Raises if another rank has failed."""

    def gather(self, found: T, task: Iterable[object]) -> Sequence[T]:
        """What the other ranks found, on rank 0. On the others it raises ShareDoneError.

        `task` describes all of the work, which must be the same on every rank.
        """
        return ()

    def exchange(self, found: T) -> Sequence[T]:
        """What every rank found, on every rank."""
        return [found]

    def add_up(self, values: Any, owner: int) -> None:
        """Adds every rank's tensor to that of `owner`. The others' are left undefined."""

    def fail(self, cause: str) -> str | None:
        """Tells the other ranks of a failure. Returns what this rank should print, if anything."""
        return cause

    def leave(self, status: int) -> None:
        """Gives the other ranks the status to exit with."""


ALONE = Ranks()


def shares(weights: Sequence[int], count: int) -> list[Sequence[int]]:
    """Divides items of these weights evenly, and returns the indices for each of `count` takers."""
    if count == 1:
        return [range(len(weights))]
    # Neighbours stay together, up to a small part of a share, so that files are read in runs.
    most, runs = sum(weights) // (count * _RUNS_IN_A_SHARE), list[tuple[int, range]]()
    start = load = 0
    for n, weight in enumerate(weights):
        if n > start and load + weight > most:
            runs.append((load, range(start, n)))
            start, load = n, 0
        load += weight
    runs.append((load, range(start, len(weights))))
    loads = [(0, taker) for taker in range(count)]
    taken: list[list[int]] = [[] for _ in range(count)]
    for weight, run in sorted(runs, key=lambda pair: -pair[0]):
        load, taker = loads[0]
        taken[taker] += run
        heapq.heapreplace(loads, (load + weight, taker))
    return [sorted(share) for share in taken]
