"""Chooses the GPU that measures, and checks its kernels against the CPU before trusting it."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from fpq_kernels.internal import Backend, Format, Pair, default_threads, has_kernels
from fpqcli.checkpoints.pairing import Original
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.cases import Case
from fpqcli.runtime.devices import Compute, gpu_count, load_backend

#: What `--device auto` expects. docs/gpu.md says where each figure comes from.
_START_SECONDS, _SECONDS_PER_MATRIX = 4.5, 0.4e-3
_THREAD_BYTES_PER_SECOND, _BUS_BYTES_PER_SECOND = 5.5e9, 30e9
_CPU_ELEMENTS_PER_SECOND, _THREAD_SCALING = 2e9, 0.6


class Gpu(NamedTuple):
    """A back end and the device that it runs on, for measuring tensors as a stream."""

    backend: Backend[Any]
    device: str

    def problems(
        self, job: Literal["measuring", "surveying"], host: Backend[Any], cases: Sequence[Case]
    ) -> list[str]:
        """How the kernels that these plain simulations need differ from the host's."""
        from concurrent.futures import ThreadPoolExecutor

        from fpq_kernels.selfcheck import SelfCheck, shape_like

        def check(kernel: tuple[Format, bool, str, Pair]) -> list[str]:
            *kind, shape = kernel
            return list(getattr(SelfCheck(self.backend, self.device, host, [shape]), job)(*kind))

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


def chosen_gpu(
    compute: Compute, host: Backend[Any], tensors: Sequence[Sequence[Case]], findings: list[Finding]
) -> Gpu | None:
    """The GPU to use, if any: one that was asked for, a rank's own, or one that is worth starting.

    `tensors` has the cases of each tensor that a GPU could take.
    """
    cases, device = [case for group in tensors for case in group], _device_for(compute, tensors)
    return _checked_gpu(compute, device, host, cases, findings) if device and cases else None


def _device_for(compute: Compute, tensors: Sequence[Sequence[Case]]) -> str | None:
    ranks, device = compute.ranks, compute.required_gpu
    if device == "cuda" and ranks.size > 1:
        return f"cuda:{ranks.local_rank % gpu_count()}"
    formats = {case.format for cases in tensors for case in cases}
    if compute.device == "auto" and not compute.backend and all(map(has_kernels, formats)):
        is_wanted = ranks.size > 1 or _pays(tensors, compute.threads or default_threads())
        if is_wanted and ranks.local_rank < gpu_count():
            return f"cuda:{ranks.local_rank}" if ranks.size > 1 else "cuda"
    return device


def _pays(tensors: Sequence[Sequence[Case]], threads: int) -> bool:
    """Whether a GPU, with the time that it takes to start, would halve the CPU's time."""
    elements = sum(cases[0].tensor.numel * len(cases) for cases in tensors)
    cpu_seconds: float = elements / (_CPU_ELEMENTS_PER_SECOND * threads**_THREAD_SCALING)
    if cpu_seconds < 2 * _START_SECONDS:
        return False
    rate = min(_BUS_BYTES_PER_SECOND, threads * _THREAD_BYTES_PER_SECOND)
    on_bus = sum(cases[0].tensor.nbytes or 2 * cases[0].tensor.numel for cases in tensors) / rate
    in_python = sum(cases[0].tensor.view.parts for cases in tensors) * _SECONDS_PER_MATRIX
    return _START_SECONDS + max(on_bus, in_python) < cpu_seconds / 2


def _checked_gpu(
    compute: Compute,
    device: str,
    host: Backend[Any],
    cases: Sequence[Case],
    findings: list[Finding],
) -> Gpu | None:
    """None to stay on the CPU. A GPU that was asked for and fails its check is an error."""
    try:
        from fpq_kernels.transfer import indexed  # It imports torch.

        device = indexed(device)
        backend = load_backend(compute.backend, device, compute.threads, findings)
        problems = Gpu(backend, device).problems("measuring", host, cases)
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
