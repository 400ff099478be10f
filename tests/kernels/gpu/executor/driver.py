"""Stands where Triton's CUDA driver does, so that the real launch code runs the PTX."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from fpq_kernels import arguments, checked
from fpq_kernels.gpu import backend, launch, quantizing, queue
from fpq_kernels.gpu.parameters import Noise
from gpu.executor.machine import WARP, Machine
from gpu.executor.program import PtxError, parse

#: What torch calls the device of a CPU tensor.
DEVICE = -1
_SCALARS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}
_parse = cache(parse)


class Driver:
    def __init__(self, arch: int) -> None:
        self.arch, self.device, self.stream = arch, DEVICE, 0
        #: A kernel may touch the tensors whose addresses it was given, and nothing else.
        self.extents: dict[int, tuple[int, StorageWeakRef]] = {}
        #: The name, spec and stream of each launch so far.
        self.launches: list[SimpleNamespace] = []
        #: Tests plant faults in the PTX, run a few programs of a large grid, or shuffle them.
        self.edit: Callable[[str], str] = lambda ptx: ptx
        self.schedule: Callable[[int], Sequence[int]] = range
        #: Whether each launch keeps the addresses of its global stores and atomics.
        self.noting_accesses = False
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 48 << 10},
            load_binary=lambda name, cubin, shared, device: (None, device, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, WARP)

    def get_current_device(self) -> int:
        return self.device

    def get_current_stream(self, device: int) -> int:
        return self.stream

    def launcher_cls(self, source, metadata) -> Callable[..., None]:
        ptx = ptx_of(metadata)
        kinds = flattened(source.signature.values())

        def run(x, y, z, stream, loaded_on, packed, about, on_enter, on_exit, *given) -> None:
            if loaded_on != self.device:
                raise PtxError("launched on another device than it was loaded on")
            if not (0 < x < 2**31 and y == z == 1):
                raise PtxError(f"a grid of {x, y, z}")
            record = SimpleNamespace(name=metadata.name, spec=given[-1], stream=stream, accesses=[])
            self.launches.append(record)
            pairs = [p for p in zip(kinds, flattened(given), strict=True) if p[0] != "constexpr"]
            values = [_SCALARS.get(kind, np.uint64)(value) for kind, value in pairs]
            seeds = [
                a.seed for a in given if isinstance(a, Noise)
            ]  # An address, typed as a number.
            Machine(
                _parse(self.edit(ptx)),
                [
                    *values,
                    np.uint64(0),
                    np.uint64(0),
                ],  # Triton adds two pointers to scratch memory.
                self.buffers([*(at for kind, at in pairs if kind[0] == "*"), *seeds]),
                grid=x,
                programs=self.schedule(x),
                threads=metadata.num_warps * WARP,
                shared_bytes=metadata.shared,
                accesses=record.accesses if self.noting_accesses else None,
            ).run()

        return run

    def buffers(self, addresses: Iterable[int]) -> dict[int, np.ndarray]:
        """The bytes of the living tensor that each address is the start of, or else lies within."""
        for start, (_, storage) in list(self.extents.items()):
            if storage.expired():
                self.extents.pop(start, None)
        sizes = {start: size for start, (size, _) in list(self.extents.items())}
        found = {}
        for at in addresses:
            around = (start for start, size in sizes.items() if start <= at < start + size)
            if (start := at if at in sizes else next(around, 0)) and sizes[start]:
                items = (ctypes.c_uint8 * sizes[start]).from_address(start)
                found[start] = np.frombuffer(items, np.uint8)
        return found


def flattened(arguments: Iterable) -> list:
    """Triton passes each field of a tuple as a parameter of its own."""
    return [field for a in arguments for field in (a if isinstance(a, tuple) else (a,))]


def ptx_of(metadata) -> str:
    return Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")).read_text()


def forget_launches() -> None:
    """The caches take a device to keep its architecture, which a test's does not."""
    arguments.prepare.cache_clear()
    for module in (launch, quantizing, queue, checked):
        for member in vars(module).values():
            getattr(member, "cache_clear", lambda: None)()


@contextmanager
def executing(arch: int) -> Iterator[Driver]:
    """Within this, `backend="triton"` takes CPU tensors and runs the PTX for `arch` on them."""
    fake = Driver(arch)
    select, data_ptr = arguments.select_backend, torch.Tensor.data_ptr

    def noting_extent(x: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        fake.extents[data_ptr(x)] = (
            max(last + 1, 0) * x.itemsize,
            StorageWeakRef(x.untyped_storage()),
        )
        return data_ptr(x)

    def selecting(name, device, *more):
        return backend.TritonBackend(device) if name == "triton" else select(name, device, *more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "_active", fake)
        patch.setattr(torch.Tensor, "data_ptr", noting_extent)
        patch.setattr(arguments, "select_backend", selecting)
        forget_launches()
        try:
            yield fake
        finally:
            forget_launches()
