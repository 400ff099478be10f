# mypy: disable-error-code="import-untyped"
"""Compiles a kernel for a spec, and launches it with as little work on the host as possible.

`kernel[grid](...)` inspects every argument on every call, and compiles again for each pattern of
sizes that are 1 or multiples of 16. Here the spec alone decides what is compiled.
"""

import inspect
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import driver

from fpq_kernels.gpu.parameters import Buffers
from fpq_kernels.gpu.spec import VECTOR_BYTES, Spec

#: Queues a kernel. It takes the arguments that change from call to call.
Launch = Callable[..., None]

OLDEST_ARCH = 80
MAX_PROGRAMS = 2**31 - 1
#: A lock for each kernel, so that threads compile different ones at once, but none twice.
_LOADING: dict[object, threading.Lock] = {}
#: Held while Triton parses any kernel's source. `_Source` says why.
_PARSING = threading.RLock()

_VALUES = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32"}
_SCALARS = {tl.int32: "i32", tl.int64: "i64", tl.constexpr: "constexpr"}
#: The type of each pointer that is not to values, by its parameter's name.
_POINTERS = {
    "scratch": "*u8",
    "amax": "*fp32",
    "other_amax": "*fp32",
    "weights": "*fp32",
    "ends": "*i32",
    "flags": "*i32",
    "bands": "*i64",
    "histogram": "*i64",
    "partials": "*fp64",
    "table": "*fp64",
    "totals": "*fp64",
}


@dataclass(frozen=True)
class Job:
    """A kernel with all of its arguments but the first few, which change from call to call."""

    kernel: Any
    spec: Spec
    programs: int
    arguments: tuple[Any, ...] = ()
    #: What it is compiled for, if that is more than the spec.
    constants: tuple[Any, ...] = ()

    def compile(self) -> Any:
        """Needs no GPU."""
        return _compile(self.kernel, self.spec, self.constants or (self.spec,))

    def on(self, device: int) -> Launch:
        """A function of the remaining arguments, with addresses for pointers.

        It queues the kernel on the device's current stream, and so can be captured in a graph.
        """
        if self.programs > MAX_PROGRAMS:
            raise ValueError("this shape has more tiles than one launch can take: split it")
        constants = self.constants or (self.spec,)
        with _LOADING.setdefault((self.kernel, constants), threading.Lock()):
            compiled = _loaded(self.kernel, self.spec, constants, device)
        run, programs, rest = compiled.run, self.programs, (*self.arguments, *constants)
        # The last three are the metadata and the two hooks of Triton's own profiler.
        about = compiled.packed_metadata, None, None, None
        current_device, stream = driver.active.get_current_device, driver.active.get_current_stream
        only_device = torch.cuda.device_count() == 1  # Asking for the current one is slow.

        def launch(*first: object) -> None:
            if only_device or current_device() == device:
                # Holding `compiled`, not just its handle, keeps Triton from unloading the binary.
                run(programs, 1, 1, stream(device), compiled.function, *about, *first, *rest)
            else:
                on_device(device, launch, *first)

        return launch


@lru_cache(maxsize=4096)
def cached(plan: Callable[..., Job], device: int, *arguments: object) -> Launch:
    """The launch of the job that `plan` makes of these arguments."""
    return plan(*arguments).on(device)


class _Source(ASTSource):  # type: ignore[misc]
    """A kernel whose Python source is read by one thread at a time.

    Up to Python 3.11.7, `ast.parse` can fail if two threads are in it (CPython issue 106905). The
    slow stages of a compilation come later, and still run side by side.
    """

    def hash(self) -> Any:
        with _PARSING:
            return super().hash()

    def make_ir(self, *arguments: Any) -> Any:
        with _PARSING:
            return super().make_ir(*arguments)


def _compile(kernel: Any, spec: Spec, constants: tuple[Any, ...]) -> Any:
    """Values and codes that are moved in vectors are promised to be aligned."""
    parameters = inspect.signature(kernel.fn).parameters
    names = [name for name, p in parameters.items() if p.annotation is tl.constexpr]
    given = dict(zip(names, constants, strict=True))
    signature: dict[str, object] = {}
    aligned: list[tuple[int, ...]] = []
    specs = [constant for constant in constants if isinstance(constant, Spec)]
    for index, (name, parameter) in enumerate(parameters.items()):
        if name in ("x", "out"):
            signature[name] = _VALUES[spec.dtype]
            accesses = [own.values for own in specs] if name == "x" else [spec.data]
            aligned += [(index,)] * any(access.width > 1 for access in accesses)
        elif parameter.annotation is Buffers:
            own = given["OTHER" if name == "other_buffers" else "S"] or spec
            scales = "*fp32" if own.fp32_scales else "*u8"
            signature[name] = Buffers._make(("*u8", scales, "*fp32", "*fp32"))
            aligned += [(index, 0)] * (own.data.width > 1)
        else:
            signature[name] = _POINTERS.get(name) or _device_type(parameter.annotation)
    hints = {path: [["tt.divisibility", VECTOR_BYTES]] for path in aligned}
    return triton.compile(
        _Source(kernel, signature, given, hints),
        target=GPUTarget("cuda", spec.arch, 32),
        # Fusing a product into a sum would skip a rounding that the reference makes.
        options={
            "num_warps": spec.threads // 32,
            "enable_fp_fusion": False,
            "maxnreg": spec.registers,
        },
    )


def _device_type(annotation: Any) -> Any:
    """Of a parameter that is a scalar, or one of the records in `parameters`."""
    if hasattr(annotation, "_fields"):
        return annotation(*(field.__metadata__[0] for field in annotation.__annotations__.values()))
    return _SCALARS[annotation]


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
def _loaded(kernel: Any, spec: Spec, constants: tuple[Any, ...], device: int) -> Any:
    compiled = _compile(kernel, spec, constants)
    on_device(device, lambda: compiled.run)  # Asking for the launcher loads the binary.
    return compiled
