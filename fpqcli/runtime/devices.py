"""Chooses the back end that runs the kernels, and finds GPUs without importing torch."""

import ctypes
import re
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fpq_kernels.internal import Backend, select_backend
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.runtime.packages import NEEDS_TORCH, has_torch
from fpqcli.runtime.ranks import ALONE, Ranks


@dataclass(frozen=True)
class Compute:
    """Where the kernels run: `--device`, `--backend`, `--threads` and the job's ranks."""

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
        """The GPU that the user asked for, or None if fpq is free to use the CPU."""
        if self.device.startswith("cuda"):
            return self.device
        return "cuda" if self.backend == "triton" else None


def host_backend(compute: Compute, findings: list[Finding]) -> Backend[Any]:
    """The back end on the CPU, which does all the work that does not go to a GPU."""
    if gpu := compute.required_gpu:
        require_gpu(gpu)
    name = None if compute.required_gpu else compute.backend
    return load_backend(name, "cpu", compute.threads, findings)


def require_gpu(device: str) -> None:
    """Raises, with the reason, if there is no such GPU to run on."""
    if not has_torch():
        raise FpqError(f"there is no GPU to run on as {device}: {NEEDS_TORCH}")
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
    """Counts the GPUs that torch could use, without the seconds that importing it takes."""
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


def load_backend(
    name: str | None, device: str, threads: int | None, findings: list[Finding]
) -> Backend[Any]:
    """Loads a back end, and turns a fall back to a slower one into a finding."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        backend = select_backend(name, device, threads)
    fallbacks = [str(w.message) for w in caught if "backend did not load" in str(w.message)]
    findings += [Finding("backend-fallback", "warning", None, message) for message in fallbacks]
    return backend
