"""The host's side: how much it launches, where, and what it never does."""

import mmap
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton", reason="triton is not installed")

from triton.runtime.jit import JITFunction

from fpq_kernels import dequantize, measure, quantize
from fpq_kernels.elements import E2M1
from fpq_kernels.formats import Format, parse_format
from fpq_kernels.gpu import plans
from fpq_kernels.gpu.backend import TritonBackend
from fpq_kernels.gpu.launch import Job
from fpq_kernels.gpu.support import has_kernels
from gpu.agreement import assert_same_bytes, assert_same_sums
from gpu.executor.driver import DEVICE
from gpu.watching import Recording
from support.tensors import FORMATS, assert_same_bits, every_format, gaussian, hard_tensor

BF16 = torch.bfloat16
KERNELS = {
    *("clear", "find_amax", "quantize", "dequantize", "fake_quantize", "quantize_squares"),
    *("list_bands", "measure", "close_rows", "list_blocks", "describe", "finish"),
}
X = gaussian(128, 256, dtype=BF16)


@pytest.mark.parametrize(
    ("fmt", "rows", "amax", "kernels"),
    [
        ("mxfp8", 128, None, ["clear", "quantize"]),
        ("nvfp4", 128, None, ["clear", "find_amax", "quantize"]),
        ("nvfp4", 128, 1.0, ["quantize"]),
        ("mxfp8", 32, None, ["quantize"]),
        ("nvfp4", 32, None, ["quantize"]),
    ],
)
def test_quantize_launches_no_more_than_it_needs(executor, fmt, rows, amax, kernels):
    driver = executor(90)
    assert_same_bytes(X[:rows], fmt, amax=amax)
    assert [launch.name for launch in driver.launches] == kernels


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_a_repeated_call_with_out_compiles_nothing_and_asks_nothing_of_torch(
    executor, fmt, monkeypatch
):
    executor(90)
    out = quantize(X, fmt, backend="triton")
    monkeypatch.delattr("triton.compile")
    other = X[:80] * 3
    with Recording() as recording:
        quantize(X, fmt, out=out, backend="triton")
    assert recording.operators == []
    assert_same_bytes(other, fmt, scale_layout="swizzled")


@pytest.mark.parametrize("fmt", FORMATS)
def test_no_format_needs_a_value_on_the_host(fmt):
    """A meta tensor has no values, so whatever would wait for a GPU raises instead."""
    x = torch.empty(40, 150, device="meta")
    amax = torch.empty(1, device="meta") if parse_format(fmt).has_tensor_scale else None
    for given in (None, amax):
        stored = quantize(x, fmt, amax=given, columnwise=True, backend="reference")
        how = {"columnwise": True, "shape": x.shape, "backend": "reference"}
        assert dequantize(*stored, fmt, **how).shape == x.shape


def test_each_call_goes_to_the_stream_that_is_current_then(executor):
    driver = executor(90)
    for driver.stream in (7, 8):
        quantize(X, "mxfp8", backend="triton")
    assert [launch.stream for launch in driver.launches] == [7, 7, 8, 8]


def test_kernels_load_and_run_on_the_device_of_the_tensor(executor, monkeypatch):
    driver = executor(90)
    driver.device = DEVICE + 3

    @contextmanager
    def switch(device):
        before, driver.device = driver.device, device
        yield
        driver.device = before

    monkeypatch.setattr(torch.cuda, "device", switch)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert_same_bytes(X, "nvfp4")
    assert (len(driver.launches), driver.device) == (3, DEVICE + 3)


@pytest.mark.parametrize(("arch", "hip"), [(75, None), (90, "6.4")])
def test_an_old_gpu_or_rocm_runs_the_reference(executor, monkeypatch, arch, hip):
    driver = executor(arch)
    monkeypatch.setattr(torch.version, "hip", hip)
    backend = TritonBackend("cpu")
    assert not backend.has_kernels(parse_format("mxfp8"))
    assert_same_bytes(X, "mxfp8")
    assert_same_sums(X, "nvfp4")
    assert backend.describe(X).max == X.max()
    assert driver.launches == []


def test_without_a_c_compiler_the_reference_runs_after_one_warning(executor, monkeypatch):
    def fail(_):
        raise RuntimeError("Failed to find C compiler")

    driver = executor(90)
    monkeypatch.setattr("triton.runtime.driver.__class__.active", property(fail))
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler") as warned:
        assert_same_sums(X, "nvfp4")
    assert (len(warned), driver.launches) == (1, [])


def test_importing_the_package_imports_neither_torch_nor_triton():
    script = (
        "import sys, fpq_kernels, fpq_kernels.backend, fpq_kernels.gpu.support\n"
        "assert not {'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_combination_of_options_has_kernels(executor):
    executor(90)
    backend = TritonBackend("cpu")
    assert [name for name in every_format() if not backend.has_kernels(parse_format(name))] == []


@dataclass(frozen=True)
class Dithering(Format):
    """What a later release might make of Format."""

    dither: bool = False


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("fp8", {"stochastic": True}),
        ("mxfp4:search", {"rht": True}),
        ("mxfp8", {"block_cols": 64}),
        ("mxfp8", {"rule": "best"}),
        ("fp8", {"element": E2M1}),
        ("nvfp4", {"scale_max": 300.0}),
        ("nvfp4:4over6", {"rht": True}),
        ("nvfp4", {"dither": True}),
    ],
)
def test_an_option_that_the_kernels_do_not_know_is_left_to_the_reference(name, change):
    known = Dithering(**vars(parse_format(name)))
    assert has_kernels(known)
    assert not has_kernels(replace(known, **change))


def test_a_tensor_whose_storage_was_freed_is_refused_before_any_launch(executor):
    driver = executor(90)
    x = X.clone()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        quantize(x, "mxfp8", backend="triton")
    assert driver.launches == []


@pytest.mark.exhaustive
def test_results_do_not_depend_on_the_order_of_programs(executor):
    driver = executor(90)
    x = hard_tensor("outliers", (200, 256), BF16, 1)
    forwards = measure(x, "nvfp4", backend="triton"), TritonBackend("cpu").describe(x)
    driver.schedule = lambda count: range(count)[::-1]
    assert (measure(x, "nvfp4", backend="triton"), TritonBackend("cpu").describe(x)) == forwards
    assert_same_bytes(x, "nvfp4")


def untouched(shape, dtype):
    """Zeros that take no memory until they are written."""
    no_reserve = 0x4000
    size = torch.Size(shape).numel() * dtype.itemsize
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    except OSError:
        pytest.skip("this system does not lend more address space than it has memory")
    return torch.frombuffer(pages, dtype=dtype).view(shape)


@pytest.mark.parametrize(
    ("fmt", "arch", "dtype", "columnwise", "cols"),
    [
        ("mxfp8", 90, BF16, False, 2**19),
        ("mxfp8", 90, torch.float32, True, 2**19),
        ("nvfp4", 100, BF16, True, 2**19),
        ("mxfp8", 90, torch.float32, False, 2**19 + 127),
    ],
)
def test_the_last_tile_of_2_to_the_38_elements(executor, fmt, arch, dtype, columnwise, cols):
    """Even the scales are more than 2^32 bytes from their start."""
    driver = executor(arch)
    driver.schedule = lambda count: [count - 1]
    rows, width = 2**19, 128 - -cols % 128
    how = {"columnwise": columnwise, "amax": 5.0 if fmt == "nvfp4" else None}
    # These scales need no padding. Asking for it keeps the tiles from being refolded into lines.
    whole = {"scale_layout": "padded", **how}
    corner = gaussian(*((128, 64) if columnwise else (64, width)), dtype=dtype)
    x = untouched((rows, cols), dtype)
    x[-corner.shape[0] :, -corner.shape[1] :] = corner
    expected = quantize(corner, fmt, backend="reference", **how)
    shapes = quantize(x.to("meta"), fmt, backend="reference", **whole)
    out = quantize(
        x, fmt, out=[untouched(t.shape, t.dtype) for t in shapes], backend="triton", **whole
    )
    for actual, wanted in zip(out[:2], expected, strict=False):
        assert_same_bits(actual[-wanted.shape[0] :, -wanted.shape[1] :], wanted)
    assert_same_bits(out[2], expected[2])


@pytest.mark.exhaustive
def test_tritons_own_launcher_delivers_the_arguments_of_every_kernel(tmp_path):
    """The cached launch calls an interface that Triton does not promise to keep."""
    if shutil.which("cc") is None or torch.version.cuda:
        pytest.skip("a stand-in for libcuda needs a C compiler, and a torch without CUDA")
    here = Path(__file__).parent
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", here / "libcuda.c", "-o"]
    subprocess.run([*build, tmp_path / "libcuda.so.1"], check=True)
    paths = [*map(str, here.parents[:2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"TRITON_LIBCUDA_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, here / "real_launcher.py"]
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout == " ".join(sorted(KERNELS)) + "\n"


def test_threads_that_compile_at_once_parse_in_turn(monkeypatch, tmp_path):
    """Two threads in `ast.parse` can fail, up to Python 3.11.7."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    inside, seen, parse = [], [], JITFunction.parse

    def slow_parse(self):
        inside.append(self)
        time.sleep(0.01)
        seen.append(len(inside))
        inside.pop()
        return parse(self)

    monkeypatch.setattr(JITFunction, "parse", slow_parse)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(Job.compile, [plans.finish(2, 1, 4, arch) for arch in (90, 100)]))
    assert len(seen) >= 2
    assert set(seen) == {1}
