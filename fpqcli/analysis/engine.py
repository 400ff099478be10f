"""Chooses where the kernels run, and checks a GPU before trusting it."""

import ctypes
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fpq_kernels.backend import Backend, select_backend
from fpq_kernels.cpu.threads import default_threads
from fpqcli.analysis.cases import Case
from fpqcli.analysis.ranks import ALONE, Ranks
from fpqcli.checkpoints.pairing import Original
from fpqcli.errors import FpqError
from fpqcli.findings import Finding

# What `auto` assumes. The GPU's two figures are estimates; the CPU's is from benchmarks/cpu.py.
_CPU_ELEMENTS_PER_SECOND_PER_THREAD = 1.2e9
_GPU_START_SECONDS = 15.0
_UPLOAD_ELEMENTS_PER_SECOND = 4e9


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


def gpu_backend(
    compute: Compute, host: Backend[Any], cases: Sequence[Case], findings: list[Finding]
) -> tuple[Backend[Any], str] | None:
    """A checked back end and its device, or None to stay on the CPU."""
    if not cases or (device := _gpu_to_try(compute, cases)) is None:
        return None
    try:
        backend, problems = checked_backend(compute, device, host, cases, findings)
    except (ImportError, RuntimeError, AssertionError) as error:
        problems = [str(error).strip().partition("\n")[0]]
    if not problems:
        slow = sorted(
            fmt.name for fmt in {case.format for case in cases} if not backend.has_kernels(fmt)
        )
        if slow and compute.required_gpu:
            message = (
                f"no Triton kernel here takes {', '.join(slow)}: the reference runs on {device}."
            )
            findings.append(Finding("backend-fallback", "info", None, message))
        # Without a Triton kernel, `auto` has no estimate that favours the GPU.
        return (backend, device) if compute.required_gpu or not slow else None
    message = f"{device} failed its self-check ({problems[0]}). `fpq selftest` gives the details."
    if compute.required_gpu:
        raise FpqError(f"{message} Or use --device cpu.")
    findings.append(Finding("gpu-self-check", "warning", None, f"{message} Using the CPU."))
    return None


def _gpu_to_try(compute: Compute, cases: Sequence[Case]) -> str | None:
    ranks, device = compute.ranks, compute.required_gpu
    if device:
        own = ranks.size > 1 and device == "cuda"
        return f"cuda:{ranks.local_rank % gpu_count()}" if own else device
    if compute.device != "auto" or compute.backend:
        return None
    if ranks.size > 1:
        return f"cuda:{ranks.local_rank}" if ranks.local_rank < gpu_count() else None
    return "cuda" if _repays_start(compute, cases) and gpu_count() else None


def checked_backend(
    compute: Compute,
    device: str,
    host: Backend[Any],
    cases: Sequence[Case],
    findings: list[Finding],
) -> tuple[Backend[Any], list[str]]:
    from fpq_kernels.selfcheck import SelfCheck

    backend = _selected(compute.backend, device, compute.threads, findings)
    check = SelfCheck(backend, device, host)
    used = dict.fromkeys(
        (case.format, case.columnwise, case.basis.dtype.replace("64", "32"))
        for case in cases
        if isinstance(case.basis, Original)
    )
    return backend, [problem for kernel in used for problem in check.measuring(*kernel)]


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


def _repays_start(compute: Compute, cases: Sequence[Case]) -> bool:
    work = sum(case.tensor.numel for case in cases)
    uploaded = sum(tensor.numel for tensor in {case.tensor for case in cases})
    threads = compute.threads or default_threads()
    on_cpu = work / (_CPU_ELEMENTS_PER_SECOND_PER_THREAD * threads)
    return on_cpu > _GPU_START_SECONDS + uploaded / _UPLOAD_ELEMENTS_PER_SECOND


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
