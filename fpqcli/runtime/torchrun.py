"""The ranks of a job that torchrun started. What passes between them goes over gloo."""

import hashlib
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib.metadata import version
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from fpqcli.errors import FpqError
from fpqcli.runtime import process
from fpqcli.runtime.ranks import Ranks, ShareDoneError

T = TypeVar("T")

#: One rank may have far more to do than another. One that dies is noticed at once.
_PATIENCE = timedelta(days=30)
_POLL_SECONDS = 0.5
_FAILURE, _ENDED = "failure", "another rank ended before its share was done"


class TorchRanks(Ranks):
    """This process as one rank of a torchrun job. Creating it waits for the other ranks."""

    def __init__(self) -> None:
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.next_poll, self.gathered = 0.0, False
        with _waiting("cannot join the other ranks"):
            store, self.rank, self.size = next(rendezvous("env://"))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self.store = dist.PrefixStore(f"fpq/{attempt}", store)  # type: ignore[attr-defined]
            dist.init_process_group(
                "gloo", store=self.store, rank=self.rank, world_size=self.size, timeout=_PATIENCE
            )

    def poll(self) -> None:
        if time.monotonic() > self.next_poll:
            with _waiting("the job has gone"):
                if self.store.check([_FAILURE]):
                    raise FpqError("another rank failed.")
            self.next_poll = time.monotonic() + _POLL_SECONDS

    def gather(self, found: T, task: Iterable[object]) -> Sequence[T]:
        text = ascii((version("fpqcli"), *task))
        sent = hashlib.sha256(text.encode()).digest(), None if self.rank == 0 else found
        everyone: list[Any] = [None] * self.size
        with _waiting(_ENDED):
            dist.gather_object(sent, everyone if self.rank == 0 else None)
            if self.rank:
                raise ShareDoneError(self._shared_status(0))
        self.gathered = True
        for rank, (digest, _) in enumerate(everyone):
            if digest != sent[0]:
                raise FpqError(
                    f"rank {rank} has other tensors or formats than rank 0. Give every machine "
                    "the same files, flags, configuration and version of fpq."
                )
        return [theirs for _, theirs in everyone[1:]]

    def exchange(self, found: T) -> Sequence[T]:
        everyone: list[Any] = [None] * self.size
        with _waiting(_ENDED):
            dist.all_gather_object(everyone, found)
        return everyone

    def add_up(self, values: Any, owner: int) -> None:
        with _waiting(_ENDED):
            dist.reduce(on_host := values.cpu(), owner)
        values.copy_(on_host)

    def fail(self, cause: str) -> str | None:
        """The first to fail prints its cause. So does rank 0, if that was on another machine."""
        # torchrun ends every rank as soon as one exits, which may be before this one has spoken.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        first = f"{self.rank} {ascii(cause) if not cause.isprintable() else cause}"
        with suppress(RuntimeError):
            first = self.store.compare_set(_FAILURE, "", first).decode()
        # A gloo thread that is still running when Python exits can abort the process.
        if dist.is_initialized():
            dist.destroy_process_group()
        rank, _, cause = first.partition(" ")
        if int(rank) == self.rank or (self.rank == 0 and int(rank) >= self.local_size):
            return f"rank {rank}: {cause}"
        return None

    def leave(self, status: int) -> None:
        sys.stderr.flush()
        if self.gathered:
            with suppress(FpqError), _waiting("another rank ended early"):
                self._shared_status(status)

    def _shared_status(self, status: int) -> int:
        """Rank 0's, so that every machine's torchrun passes or fails with the gate."""
        shared = torch.tensor(status)
        dist.broadcast(shared, 0)
        dist.destroy_process_group()
        return int(shared)


@contextmanager
def _waiting(problem: str) -> Iterator[None]:
    handlers = process.stop_at_once()
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise FpqError(f"{problem} ({str(error).strip().splitlines()[0]}).") from error
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
