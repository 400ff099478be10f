"""Runs each kernel through Triton's own C launcher, into libcuda.c, into the executor.

A script, because a process that has loaded a stand-in for libcuda can never unload it.
"""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np
import torch
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

from fpq_kernels import fake_quantize, measure_blocks, quantize_both
from fpq_kernels.gpu.backend import TritonBackend
from gpu.agreement import assert_same_bytes, assert_same_decoding, assert_same_sums
from gpu.executor.arithmetic import TYPES
from gpu.executor.driver import executing, ptx_of
from gpu.executor.machine import Machine
from gpu.executor.program import parse
from support.tensors import assert_same_bits, gaussian

STREAM = 0x1234_5678_9ABC
UNSIGNED, POINTER = ctypes.c_uint, ctypes.c_void_p
Callback = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, UNSIGNED, UNSIGNED, UNSIGNED, POINTER, ctypes.POINTER(POINTER)
)


def main() -> None:
    libcuda = ctypes.CDLL(Path(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1"))
    sys.setdlopenflags(os.RTLD_LAZY)  # Triton links to more of the driver than it calls here.
    programs, launched = {}, []

    def launcher(source, metadata):
        programs[metadata.hash] = parse(ptx_of(metadata))
        real = CudaLauncher(source, metadata)

        def run(*arguments):
            programs[metadata.name] = programs[metadata.hash]  # Two kernels may share a name.
            real(*arguments)

        return run

    @Callback
    def on_launch(name, grid, threads, shared_bytes, stream, parameters):
        program = programs[name.decode()]
        values = [
            np.frombuffer(ctypes.string_at(parameters[n], TYPES[kind].itemsize), TYPES[kind])[0]
            for n, kind in enumerate(program.parameters.values())
        ]
        buffers = driver.buffers(int(value) for value in values if value.itemsize == 8)
        sizes = {"grid": grid, "threads": threads, "shared_bytes": shared_bytes}
        Machine(program, values, buffers, programs=range(grid), **sizes).run()
        launched.append((program.name, stream))

    POINTER.in_dll(libcuda, "on_launch").value = ctypes.cast(on_launch, POINTER).value
    with executing(90) as driver:
        driver.utils, driver.launcher_cls, driver.stream = CudaUtils(), launcher, STREAM
        x = gaussian(70, 160, dtype=torch.bfloat16)
        stored = assert_same_bytes(x, "nvfp4", scale_layout="swizzled")
        assert_same_decoding(stored, "nvfp4", "cpu", scale_layout="swizzled", dtype=x.dtype)
        assert_same_bytes(x, "nvfp4:sr", seed=3)
        assert_same_sums(x, "fp8:row")
        ends = torch.tensor([32, 70], dtype=torch.int32)
        for call in (
            lambda backend: fake_quantize(x, "mxfp8", backend=backend),
            lambda backend: quantize_both(x, "mxfp8", groups=ends, backend=backend)[1][1],
            lambda backend: measure_blocks(x, "fp8:row", backend=backend).scale_inv,
        ):
            assert_same_bits(call("triton"), call("reference"))
        assert TritonBackend("cpu").describe(x).max == x.max()
    assert {stream for _, stream in launched} == {STREAM}
    print(*sorted({name for name, _ in launched}))


if __name__ == "__main__":
    main()
