"""Chooses where the kernels run, and checks a GPU before trusting it."""

import ctypes
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from typing import Any, Literal, NamedTuple

from fpq_kernels.backend import Backend, select_backend
from fpq_kernels.cpu.threads import default_threads
from fpq_kernels.formats import Format
from fpq_kernels.geometry import Pair
from fpq_kernels.gpu.support import has_kernels
from fpqcli.checkpoints.pairing import Original
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.cases import Case
from fpqcli.runtime.ranks import ALONE, Ranks


@dataclass(frozen=True)
class Compute:
    """What the user asked for."""

    device: str = "auto"
    backend: str | None = None
    threads: int | None = None
    ranks: Ranks = ALONE

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", self.device):
            raise FpqError(f"--device {self.device!r}: choose auto, cpu, cuda or cuda:N.")
        if (self.backend, self.device[:4]) in (("cpu", "cuda"), ("triton", "cpu")):
            raise FpqError(f"--backend {self.backend} cannot run on --device {self.device}.")

    @property
    def required_gpu(self) -> str | None:
        if self.device.startswith("cuda"):
            return self.device
        return "cuda" if self.backend == "triton" else None


def host_backend(compute: Compute, findings: list[Finding]) -> Backend[Any]:
    """Runs everything that is not a plain simulation on a GPU."""
    if gpu := compute.required_gpu:
        require_gpu(gpu)
    name = None if compute.required_gpu else compute.backend
    return _selected(name, "cpu", compute.threads, findings)


class Gpu(NamedTuple):
    """A back end, and the device that it runs on."""

    backend: Backend[Any]
    device: str

    def problems(
        self,
        job: Literal["measuring", "surveying"],
        host: Backend[Any],
        cases: Sequence[Case],
        ended: Event | None = None,
    ) -> list[str]:
        """How the kernels that these plain simulations need differ from the host's.

        Once `ended` is set, nothing will use the kernels, and no more of them are checked.
        """
        from concurrent.futures import ThreadPoolExecutor

        from fpq_kernels.selfcheck import SelfCheck, shape_like

        def check(kernel: tuple[Format, bool, str, Pair]) -> list[str]:
            if ended and ended.is_set():
                return []
            own = SelfCheck(self.backend, self.device, host, [kernel[3]])
            return list(getattr(own, job)(*kernel[:3]))

        kernels = dict.fromkeys(
            (
                c.format,
                c.columnwise,
                c.basis.dtype.replace("64", "32"),
                shape_like(c.tensor.view.matrix),
            )
            for c in cases
            if isinstance(c.basis, Original)
        )
        # The first run on a machine compiles each kernel, which takes seconds.
        with ThreadPoolExecutor(default_threads()) as pool:
            return [problem for found in pool.map(check, kernels) for problem in found]


def first_gpu(
    compute: Compute, host: Backend[Any], cases: Sequence[Case], findings: list[Finding]
) -> Gpu | None:
    """The GPU that does all of the work: one that was asked for, or a rank's own."""
    device = _first_device(compute, may_choose_gpu(compute, cases)) if cases else None
    return _checked_gpu(compute, device, host, cases, findings) if device else None


def _first_device(compute: Compute, may_choose: bool) -> str | None:
    ranks, device = compute.ranks, compute.required_gpu
    if device == "cuda" and ranks.size > 1:
        return f"cuda:{ranks.local_rank % gpu_count()}"
    if may_choose and ranks.size > 1 and ranks.local_rank < gpu_count():
        return f"cuda:{ranks.local_rank}"
    return device


def may_choose_gpu(compute: Compute, cases: Sequence[Case]) -> bool:
    """Whether the device is left to fpq, and every format has a Triton kernel."""
    free = compute.device == "auto" and not compute.backend
    return free and bool(cases) and all(map(has_kernels, {case.format for case in cases}))


def any_gpu(
    compute: Compute,
    host: Backend[Any],
    cases: Sequence[Case],
    findings: list[Finding],
    ended: Event,
) -> Gpu | None:
    """The first GPU, if there is one and it passes its self-check before the job has `ended`."""
    gpu = _checked_gpu(compute, "cuda", host, cases, findings, ended) if gpu_count() else None
    return None if ended.is_set() else gpu


def _checked_gpu(
    compute: Compute,
    device: str,
    host: Backend[Any],
    cases: Sequence[Case],
    findings: list[Finding],
    ended: Event | None = None,
) -> Gpu | None:
    """None to stay on the CPU. A GPU that was asked for and fails its check is an error."""
    try:
        backend = _selected(compute.backend, device, compute.threads, findings)
        problems = Gpu(backend, device).problems("measuring", host, cases, ended)
    except (ImportError, RuntimeError, AssertionError) as error:
        problems = [str(error).strip().partition("\n")[0]]
    if not problems:
        slow = sorted(fmt.name for fmt in {c.format for c in cases} if not backend.has_kernels(fmt))
        if slow and compute.required_gpu:
            message = (
                f"no Triton kernel here takes {', '.join(slow)}: the reference runs on {device}."
            )
            findings.append(Finding("backend-fallback", "info", None, message))
        # The reference on a GPU is slower than the kernels on the CPU.
        return Gpu(backend, device) if compute.required_gpu or not slow else None
    if compute.required_gpu:
        raise FpqError(f"{_failed_check(device, problems)} Or use --device cpu.")
    message = f"{_failed_check(device, problems)} Using the CPU."
    findings.append(Finding("gpu-self-check", "warning", None, message))
    return None


def surveyor(
    gpu: Gpu | None, host: Backend[Any], cases: Sequence[Case]
) -> Callable[[Case], Backend[Any]]:
    """Gives the back end that maps and ranks a case's blocks: the GPU's for these `cases`.

    Those kernels are checked when they are first asked for, since few runs need them.
    """
    on_gpu = set(cases)

    @cache
    def checked() -> Backend[Any]:
        assert gpu is not None
        if problems := gpu.problems("surveying", host, cases):
            raise FpqError(f"{_failed_check(gpu.device, problems)} Or use --device cpu.")
        return gpu.backend

    return lambda case: checked() if gpu and case in on_gpu else host


def _failed_check(device: str, problems: Sequence[str]) -> str:
    return f"{device} failed its self-check ({problems[0]}). `fpq selftest` gives the details."


def require_gpu(device: str) -> None:
    if not _torch_has_cuda():
        problem = "this torch is built without CUDA"
    elif (count := _driver_device_count()) == 0:
        problem = "no CUDA GPU was found"
    elif int(device.partition(":")[2] or 0) >= count:
        problem = f"the last GPU is cuda:{count - 1}"
    else:
        return
    raise FpqError(f"there is no GPU to run on as {device}: {problem}. Use --device cpu.")


def gpu_count() -> int:
    """Without importing torch, which takes seconds."""
    return _driver_device_count() if _torch_has_cuda() else 0


def _torch_has_cuda() -> bool:
    spec = find_spec("torch")
    try:
        text = Path(spec.origin if spec and spec.origin else "").with_name("version.py").read_text()
    except (OSError, ValueError):
        return False
    return re.search(r"""^cuda\b[^=\n]*=\s*['"]""", text, re.MULTILINE) is not None


def _driver_device_count() -> int:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def _selected(
    name: str | None, device: str, threads: int | None, findings: list[Finding]
) -> Backend[Any]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        backend = select_backend(name, device, threads)
    fallbacks = [str(w.message) for w in caught if "backend did not load" in str(w.message)]
    findings += [Finding("backend-fallback", "warning", None, message) for message in fallbacks]
    return backend
