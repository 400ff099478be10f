"""The processes of one job, as the analysis sees them. fpqcli/torchrun.py has more than one."""

import heapq
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


class ShareDoneError(Exception):
    """Ends a rank other than 0, whose part of the work is done."""

    def __init__(self, status: int) -> None:
        super().__init__()
        self.status = status


class Ranks:
    rank = 0
    size = 1
    #: Its place among the ranks of its machine, and how many those are.
    local_rank = 0
    local_size = 1

    def poll(self) -> None:
        """Raises if another rank has failed."""

    def gather(self, found: T, task: object) -> Sequence[T]:
        """What the other ranks found, on rank 0. On the others it raises ShareDoneError.

        `task` describes all of the work, which must be the same on every rank.
        """
        return ()

    def fail(self, cause: str) -> str | None:
        """Tells the others. Returns what this rank should print, if anything."""
        return cause

    def leave(self, status: int) -> None:
        """Gives the others the status to exit with."""


ALONE = Ranks()


def shares(weights: Sequence[int], count: int) -> list[Sequence[int]]:
    """Indices in order for each of `count` takers. The heaviest left goes to the least loaded."""
    if count == 1:
        return [range(len(weights))]
    loads = [(0, taker) for taker in range(count)]
    taken: list[list[int]] = [[] for _ in range(count)]
    for n in sorted(range(len(weights)), key=weights.__getitem__, reverse=True):
        load, taker = loads[0]
        taken[taker].append(n)
        heapq.heapreplace(loads, (load + weights[n], taker))
    return [sorted(share) for share in taken]
