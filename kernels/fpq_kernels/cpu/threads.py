"""How many threads the process may usefully run."""

import math
import os
from contextlib import suppress
from pathlib import Path

from fpq_kernels.backend import BackendError

_CGROUP = Path("/sys/fs/cgroup")


def default_threads() -> int:
    """Returns FPQ_NUM_THREADS, or else the cores that affinity and the CPU quota allow."""
    if setting := os.environ.get("FPQ_NUM_THREADS"):
        if not (setting.isdecimal() and 0 < int(setting) <= 4096):
            raise BackendError(f"FPQ_NUM_THREADS must be from 1 to 4096, not {setting!r}.")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, cpu_quota(_CGROUP)))


def cpu_quota(cgroup: Path) -> float:
    """In cores, from either version of cgroups; Inf if there is no limit."""
    for files in (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")):
        with suppress(OSError, ValueError, ZeroDivisionError):
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
            if int(quota) > 0:
                return int(quota) / int(period)
    return math.inf
