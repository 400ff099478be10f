"""Chooses the GPU that measures, and checks its kernels against the CPU before trusting it."""

from collections.abc import Callable, Sequence
from functools import cache
from threading import Event
from typing import Any, Literal, NamedTuple

from fpq_kernels.internal import Backend, Format, Pair, default_threads, has_kernels
from fpqcli.checkpoints.pairing import Original
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.cases import Case
from fpqcli.runtime.devices import Compute, gpu_count, load_backend


class Gpu(NamedTuple):
    """A back end and the device that it runs on, for measuring tensors as a stream."""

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
    """The GPU to use from the start, if any: one that was asked for, or this rank's own."""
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
        from fpq_kernels.transfer import indexed  # It imports torch.

        device = indexed(device)
        backend = load_backend(compute.backend, device, compute.threads, findings)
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
