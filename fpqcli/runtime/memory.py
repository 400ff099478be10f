"""How much memory this process may take, so that work that cannot fit is refused at its start."""

import ctypes
import os
import resource
from contextlib import suppress
from pathlib import Path

from fpqcli.errors import FpqError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> int:
    """The least of the machine's memory, its container's limit and the process's own, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(needed: int, limit: int, work: str, advice: str) -> None:
    """Raises if the least that some work needs is more than there is."""
    if needed > limit:
        sizes = f"at least {needed / 1e9:,.1f} GB of memory, and there are {limit / 1e9:,.1f} GB"
        raise FpqError(f"{work} needs {sizes}. {advice}")


def release_free_memory() -> None:
    """Has glibc give back the holes in its heap. Other allocators do that by themselves.

    The small nodes of an autograd graph come to lie between the tensors that were freed, and glibc
    cannot put an aligned tensor in a hole of just its size. So the heap grows with every block.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
