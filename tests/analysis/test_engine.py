"""Choosing a device and streaming to it, with the CPU standing in for the GPU."""

import json
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from fpq_kernels import transfer
from fpq_kernels.backend import select_backend
from fpq_kernels.host import HostMatrix
from fpq_kernels.reference.backend import ReferenceBackend
from fpqcli.analysis import engine, measuring, selftest
from support.cli import assert_same_rows, codes, error, fpq, in_subprocess, report, saved
from support.tensors import gaussian, hard_tensor

pytestmark = pytest.mark.usefixtures("workdir")
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@pytest.fixture
def model(workdir):
    tensors = {
        "a": hard_tensor("outliers", (600, 100), torch.bfloat16, 0),
        "b": gaussian(50, 70, dtype=torch.float16),
        "experts.w": gaussian(2, 300, 64),
    }
    return saved("m.safetensors", tensors)


class StandIn(ReferenceBackend):
    name = "triton"
    fault = 1.0

    def has_kernels(self, fmt):
        return fmt.name != "mxfp6"

    def measure(self, x, recipe):
        sums = super().measure(x, recipe)
        return replace(sums, errors=replace(sums.errors, error=sums.errors.error * self.fault))


@pytest.fixture
def gpu(monkeypatch):
    """One GPU, on which "cuda" memory is main memory."""
    backend = StandIn()
    to, start = torch.Tensor.to, transfer.Uploader.__init__

    def select(name, device="cpu", threads=None):
        return backend if device.startswith("cuda") else select_backend(name, device, threads)

    monkeypatch.setattr(engine, "_torch_has_cuda", lambda: True)
    monkeypatch.setattr(engine, "_driver_device_count", lambda: 1)
    monkeypatch.setattr(engine, "select_backend", select)
    monkeypatch.setattr(selftest, "select_backend", select)
    monkeypatch.setattr(
        torch.Tensor, "to", lambda x, *a, **k: x if str(a[0]).startswith("cuda") else to(x, *a, **k)
    )
    monkeypatch.setattr(transfer.Uploader, "__init__", lambda self, _: start(self, "cpu", 4096))
    return backend


@no_gpu
def test_cuda_without_a_gpu_is_an_error_that_needs_no_torch(model):
    for args in (("stats", model, "--device", "cuda:1"), ("check", model, "--backend", "triton")):
        done = in_subprocess(*args, after="assert 'torch' not in sys.modules")
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert "there is no GPU" in done.stderr


def test_devices_and_back_ends_must_fit(model):
    assert "auto, cpu, cuda" in error("stats", model, "--device", "gpu")
    assert "cannot run on" in error("stats", model, "--device", "cuda", "--backend", "cpu")


def test_auto_takes_the_gpu_only_for_a_large_job(model, gpu, monkeypatch):
    on_cpu = report("stats", model)
    assert on_cpu["backend"] == "cpu"
    monkeypatch.setattr(engine, "_CPU_ELEMENTS_PER_SECOND_PER_THREAD", 1.0)
    on_gpu = report("stats", model)
    assert on_gpu["backend"] == "triton"
    assert_same_rows(on_gpu, on_cpu)
    assert report("stats", model, "--device", "cpu")["backend"] == "cpu"
    assert report("stats", model, "--format", "mxfp6")["backend"] == "cpu"
    assert report("stats", model, "--format", "mxfp6", "--device", "cuda")["backend"] == "reference"
    assert "the last GPU is cuda:0" in error("stats", model, "--device", "cuda:1")


@pytest.mark.parametrize("fault", [1.00001, None])
def test_a_gpu_that_is_wrong_or_broken_is_not_trusted(model, gpu, monkeypatch, fault):
    gpu.fault = fault
    monkeypatch.setattr(engine, "_CPU_ELEMENTS_PER_SECOND_PER_THREAD", 1.0)
    found = report("stats", model)
    assert found["backend"] == "cpu"
    assert "gpu-self-check" in codes(found)
    assert "failed its self-check (measure mxfp8 rowwise" in error(
        "stats", model, "--device", "cuda"
    )


def test_selftest_checks_the_cpu_kernels(monkeypatch):
    names = ("mxfp8", "nvfp4:rht", "fp8:128x128")
    monkeypatch.setattr(selftest, "format_catalogue", lambda: [{"format": name} for name in names])
    found = report("selftest", "--device", "cpu")
    assert found["passed"]
    assert [(c["backend"], c["format"]) for c in found["checks"]] == [("cpu", n) for n in names]
    assert found["environment"]["torch"] == torch.__version__


def test_selftest_reports_a_wrong_gpu(gpu, monkeypatch):
    monkeypatch.setattr(selftest, "format_catalogue", lambda: [{"format": "nvfp4"}])
    assert "PASSED" in fpq("selftest").stdout
    gpu.fault = 2.0
    text = fpq("selftest", status=1).stdout
    assert "measure nvfp4 rowwise bfloat16 256x256 ordinary: mse differs" in text


def test_streaming_is_bounded_and_every_band_is_fetched_ahead(model, gpu, monkeypatch):
    args = "stats", model, "--format", "mxfp8,nvfp4:rht", "--orientation", "both"
    expected = report(*args)
    alive, peaks, missed = weakref.WeakValueDictionary(), [], []
    upload, get = transfer.Uploader.upload, transfer.Pipeline.get

    def counting_upload(self, x):
        assert threading.current_thread() is not threading.main_thread()
        alive[len(peaks)] = out = upload(self, x)
        peaks.append(sum(tensor.numel() for tensor in list(alive.values())))
        return out

    def watching_get(self, key, load):
        missed.append(self.ahead is None or self.ahead[0] != key)
        return get(self, key, load)

    monkeypatch.setattr(transfer.Uploader, "upload", counting_upload)
    monkeypatch.setattr(transfer.Pipeline, "get", watching_get)
    monkeypatch.setattr(measuring.measure_streamed, "__defaults__", (1,))
    assert_same_rows(report(*args, "--device", "cuda"), expected)
    assert len(missed) == len(peaks) == 4 * (5 + 2 * 3) + 1
    assert not any(missed)
    assert max(peaks) <= 3 * 128 * 100


def test_an_upload_overlaps_the_work_on_the_one_before():
    started = [threading.Event() for _ in range(3)]

    def loader(n):
        return lambda: started[n].set() or HostMatrix(np.full((2, 2), n, np.float32), "float32")

    pipeline = transfer.Pipeline(transfer.Uploader("cpu"), [(n, loader(n)) for n in range(3)])
    assert pipeline.get(0, None).tolist() == [[0, 0], [0, 0]]
    assert started[1].wait(30)
    assert not started[2].is_set()
    pipeline.close()


@pytest.mark.parametrize("shape", [(1, 1), (37, 11), (3, 500)])
def test_chunks_smaller_than_a_row_or_the_matrix_lose_nothing(shape):
    x = gaussian(shape[1], shape[0] * 2, dtype=torch.bfloat16).T[::2]
    host = HostMatrix(x.view(torch.int16).numpy(), "bfloat16")
    assert torch.equal(transfer.Uploader("cpu", chunk_bytes=256).upload(host), x)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_real_gpu_gives_the_cpu_report(model):
    args = "stats", model, "--format", "mxfp8,nvfp4,fp8", "--orientation", "both"
    found = json.loads(fpq(*args, "--json", "--device", "cuda").stdout)
    assert found["backend"] == "triton"
    assert_same_rows(found, report(*args, "--device", "cpu"))
