# mypy: disable-error-code="import-untyped"
"""Compiles a kernel for a spec, and launches it with as little work on the host as possible.

`kernel[grid](...)` inspects every argument on every call, and compiles again for each pattern of
sizes that are 1 or multiples of 16. Here the spec alone decides what is compiled.
"""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import driver

from fpq_kernels.gpu.spec import THREADS, VECTOR_BYTES, Spec

OLDEST_ARCH = 80
MAX_PROGRAMS = 2**31 - 1

_VALUES = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32"}
_POINTERS = {"data": "*u8", "scales": "*u8", "amax": "*fp32", "partials": "*fp64"}
_SCALARS = {tl.int32: "i32", tl.int64: "i64", tl.float32: "fp32", tl.constexpr: "constexpr"}


def compile_kernel(kernel: Any, spec: Spec) -> Any:
    """Needs no GPU. An aligned spec promises that `x` and `data` are aligned."""
    pointers = {"x": _VALUES[spec.dtype], **_POINTERS}
    signature = {
        name: pointers.get(name) or _SCALARS[parameter.annotation]
        for name, parameter in inspect.signature(kernel.fn).parameters.items()
    }
    hints = {
        (n,): [["tt.divisibility", VECTOR_BYTES]]
        for n, name in enumerate(signature)
        if spec.aligned and name in ("x", "data")
    }
    return triton.compile(
        ASTSource(kernel, signature, {"S": spec}, hints),
        target=GPUTarget("cuda", spec.arch, 32),
        # Fusing a product into a sum would skip a rounding that the reference makes.
        options={"num_warps": THREADS // 32, "enable_fp_fusion": False},
    )


def on_device(device: int, action: Callable[..., Any], *arguments: Any) -> Any:
    """Triton loads and launches on the current device, wherever the tensors are."""
    if driver.active.get_current_device() == device:
        return action(*arguments)
    with torch.cuda.device(device):
        return action(*arguments)


@cache
def architecture(device: int) -> int | None:
    """The compute capability, or None where the kernels cannot run. ROCm also says "cuda"."""
    if torch.version.hip or triton.knobs.runtime.interpret:
        return None
    try:
        active = driver.active  # The first use builds Triton's binding to the CUDA driver.
    except Exception as error:
        warnings.warn(
            f"Triton could not start ({error}), so the much slower reference runs instead. "
            "It needs a C compiler, Python's headers and libcuda.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    target = on_device(device, active.get_current_target)
    return target.arch if target.backend == "cuda" and target.arch >= OLDEST_ARCH else None


@cache
def _loaded(kernel: Any, spec: Spec, device: int) -> Any:
    compiled = compile_kernel(kernel, spec)
    on_device(device, lambda: compiled.run)  # Asking for the launcher loads the binary.
    return compiled


@dataclass(frozen=True)
class Job:
    """A kernel with all of its arguments but the first few, which change from call to call."""

    kernel: Any
    spec: Spec
    programs: int
    arguments: tuple[int | float, ...] = ()

    def on(self, device: int) -> Callable[..., None]:
        """A function of the remaining arguments, with addresses for pointers.

        It queues the kernel on the device's current stream, and so can be captured in a graph.
        """
        if self.programs > MAX_PROGRAMS:
            raise ValueError("this shape has more tiles than one launch can take: split it")
        compiled = _loaded(self.kernel, self.spec, device)
        run, programs, rest = compiled.run, self.programs, (*self.arguments, self.spec)
        # The last three are the metadata and the two hooks of Triton's own profiler.
        about = compiled.packed_metadata, None, None, None
        current_device, stream = driver.active.get_current_device, driver.active.get_current_stream

        def launch(*first: int | float) -> None:
            if current_device() == device:
                # Holding `compiled`, not just its handle, keeps Triton from unloading the binary.
                run(programs, 1, 1, stream(device), compiled.function, *about, *first, *rest)
            else:
                on_device(device, launch, *first)

        return launch
