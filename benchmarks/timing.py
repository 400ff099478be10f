"""Times jobs side by side, and prints each result against its target as a row of a table."""

import statistics
import time
from collections.abc import Callable, Mapping

#: The work that has missed its target so far.
missed: list[str] = []


def timed(
    jobs: Mapping[str, Callable[[], object]], rounds: int, calls: Mapping[str, int] | None = None
) -> dict[str, float]:
    """Median seconds. Jobs take turns, so that a slow spell of the machine falls on them all."""
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            count = calls[name] if calls else 1
            time.sleep(0.02)  # lets the last job's idle threads stop spinning
            start = time.perf_counter()
            for _ in range(count):
                job()
            samples[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def line(work: str, ours: str, peer: str, outcome: str, target: str, met: bool) -> None:
    print(
        f"| {work} | {ours} | {peer} | {outcome} | {target}{'' if met else ' MISSED'} |", flush=True
    )
    if not met:
        missed.append(work)


def faster(work: str, ours: float, peer: str, theirs: float, target: float) -> None:
    ratio = theirs / ours
    against = f"{peer}, {duration(theirs)}"
    line(work, duration(ours), against, f"{ratio:.1f}x faster", f"{target:g}x", ratio >= target)


def within(work: str, ours: float, peer: str, theirs: float, target: float) -> None:
    ratio = ours / theirs
    against = f"{peer}, {duration(theirs)}"
    line(work, duration(ours), against, f"{ratio:.2f}x its time", f"{target:g}x", ratio <= target)
