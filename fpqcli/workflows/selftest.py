"""`fpq selftest` checks the C++ kernels, and a GPU's, against the reference back end."""

import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, product
from typing import Any

from fpq_kernels.internal import (
    INPUT_DTYPES,
    Backend,
    BackendError,
    default_threads,
    parse_format,
    select_backend,
)
from fpqcli.results.format_rows import format_catalogue
from fpqcli.results.rows import Row
from fpqcli.runtime.devices import Compute, gpu_count, require_gpu


@dataclass(frozen=True)
class SelftestRequest:
    """The options of `fpq selftest`."""

    options = "device"

    device: str = "auto"


@dataclass(frozen=True)
class FormatCheck:
    """How one back end's results for one format differ from the reference's, if at all."""

    backend: str
    device: str
    format: str
    problems: list[str]


def environment() -> dict[str, str]:
    """The versions and the hardware that a bug report needs."""
    from importlib import metadata

    from fpq_kernels.selfcheck import gpu_descriptions

    facts = {"python": platform.python_version(), "platform": platform.platform()}
    for package in ("fpqcli", "torch", "triton", "numpy"):
        facts[package] = "not installed"
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    try:
        facts["cpu kernels"] = (
            f"{getattr(select_backend('cpu'), 'isa', '')}, {default_threads()} threads"
        )
    except BackendError as error:
        facts["cpu kernels"] = str(error)
    return facts | (gpu_descriptions() or {"gpu": "none found"})


def run_checks(compute: Compute) -> Iterator[FormatCheck]:
    """Refuses a missing GPU at once. The checks themselves run as the iterator is read."""
    if device := compute.required_gpu:
        require_gpu(device)
    elif compute.device == "auto" and gpu_count():
        device = "cuda"
    return _all_checks(device)


def _all_checks(gpu: str | None) -> Iterator[FormatCheck]:
    from fpq_kernels.transfer import indexed

    trusted = select_backend("reference")
    for name, device in [("cpu", "cpu"), *([("triton", indexed(gpu))] if gpu else [])]:
        try:
            backend = select_backend(name, device)
        except BackendError as error:
            yield FormatCheck(name, device, "all", [str(error)])
            continue
        yield from _checks(backend, device, trusted)


def _checks(backend: Backend[Any], device: str, trusted: Backend[Any]) -> Iterator[FormatCheck]:
    from fpq_kernels.selfcheck import SelfCheck

    check = SelfCheck(backend, device, trusted)
    ways = list(product((False, True), INPUT_DTYPES))

    def outcome(index: int, row: Row) -> FormatCheck:
        fmt = parse_format(row["format"])
        # Each orientation and dtype is a kernel to compile on a GPU, so formats take turns at them.
        tried = ways if device == "cpu" else [ways[index % len(ways)]]
        jobs = product(check.jobs, tried)
        problems = [problem for job, way in jobs for problem in job(fmt, *way)]
        name = backend.name if backend.has_kernels(fmt) else "reference"
        return FormatCheck(name, device, fmt.name, problems)

    pool = ThreadPoolExecutor(1 if device == "cpu" else default_threads())
    try:
        yield from pool.map(outcome, count(), format_catalogue())
    finally:
        pool.shutdown(cancel_futures=True)
