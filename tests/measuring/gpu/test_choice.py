"""Choosing a device and streaming to it, with the CPU standing in for the GPU."""

import os
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fpq_kernels import transfer
from fpq_kernels.host import HostMatrix
from fpq_kernels.reference.backend import ReferenceBackend
from fpqcli.checkpoints.containers import archive
from fpqcli.checkpoints.containers.files import LocalFile
from fpqcli.measuring.gpu import choice, streaming
from fpqcli.workflows import selftest
from support.cli import assert_same_rows, codes, error, fpq, in_subprocess, report, saved
from support.pretend import pretend_gpu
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
    pretend_gpu(monkeypatch, backend := StandIn())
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


@pytest.fixture
def long_job(monkeypatch):
    """Any job is worth a GPU."""
    monkeypatch.setattr(choice, "_pays", lambda *_: True)


def test_auto_leaves_a_short_job_on_the_cpu(model, gpu):
    assert report("stats", model)["backend"] == "cpu"
    assert report("stats", model, "--format", "mxfp6", "--device", "cuda")["backend"] == "reference"
    assert "the last GPU is cuda:0" in error("stats", model, "--device", "cuda:1")


@pytest.mark.usefixtures("long_job")
def test_auto_gives_a_long_job_to_the_gpu_if_that_has_kernels_for_it(model, gpu):
    args = "stats", model, "--format", "mxfp8"
    found = report(*args)
    assert found["backend"] == "triton"
    assert_same_rows(found, report(*args, "--device", "cpu"))
    assert report("stats", model, "--format", "mxfp6")["backend"] == "cpu"


@pytest.mark.parametrize(
    ("gigabytes", "count", "threads", "pays"),
    [
        (14, 224, 16, False),  # On an H200's host, the CPU was done before CUDA had started.
        (14, 224, 2, False),
        (140, 560, 2, True),
        (1400, 5600, 16, True),
        (140, 500_000, 2, False),  # Python takes the time, on any device.
    ],
)
def test_the_size_of_the_work_decides_whether_a_gpu_is_started(gigabytes, count, threads, pays):
    each = gigabytes * 10**9 // count
    tensor = SimpleNamespace(nbytes=each, numel=each // 2, view=SimpleNamespace(parts=1))
    assert choice._pays([[SimpleNamespace(tensor=tensor)] * 2] * count, threads) == pays


@pytest.mark.usefixtures("long_job")
@pytest.mark.parametrize("fault", [1.00001, None])
def test_a_gpu_that_is_wrong_or_broken_is_not_trusted(model, gpu, fault):
    gpu.fault = fault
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


def test_a_matrix_too_large_for_the_device_is_streamed_in_bands(model, gpu, monkeypatch):
    args = "stats", model, "--format", "mxfp8,nvfp4:rht,fp8:row", "--orientation", "both"
    expected = report(*args)
    alive, peaks, upload = weakref.WeakValueDictionary(), [], transfer.Uploader.upload

    def counting_upload(self, source):
        alive[len(peaks)] = out = upload(self, source)
        peaks.append(sum(tensor.numel() for tensor in list(alive.values())))
        return out

    monkeypatch.setattr(transfer.Uploader, "upload", counting_upload)
    monkeypatch.setattr(streaming, "free_bytes", lambda _: 16)
    assert_same_rows(report(*args, "--device", "cuda"), expected)
    peaks.clear()
    report("stats", model, "--device", "cuda", "--threads", 1)
    assert max(peaks) <= 2 * 128 * 100


def test_threads_read_straight_from_the_file_at_the_same_time(model, gpu, monkeypatch):
    expected, read_into = report("stats", model), LocalFile.read_into
    meeting, readers = threading.Barrier(3, timeout=60), set()

    def together(*args):
        if threading.current_thread() not in readers:
            readers.add(threading.current_thread())
            meeting.wait()
        read_into(*args)

    monkeypatch.setattr(LocalFile, "read_into", together)
    assert_same_rows(report("stats", model, "--device", "cuda", "--threads", 3), expected)
    assert len(readers) == 3


def test_arrays_that_are_not_one_range_of_a_file_are_streamed_too(workdir, gpu):
    x = gaussian(70, 90).numpy()
    np.savez_compressed("m.npz", wide=x.astype(np.float64), turned=np.asfortranarray(x))
    assert_same_rows(report("stats", "m.npz", "--device", "cuda"), report("stats", "m.npz"))


def test_a_stack_of_experts_is_decompressed_once_however_many_threads_there_are(workdir, gpu):
    np.savez_compressed("m.npz", **{f"experts.w{n}": gaussian(12, 8, 32).numpy() for n in range(8)})
    misses = archive._latest.cache_info().misses
    report("stats", "m.npz", "--format", "mxfp8", "--device", "cuda", "--threads", 8)
    assert archive._latest.cache_info().misses - misses == 8


def test_a_file_that_shrinks_under_the_stream_is_an_error(model, gpu, monkeypatch):
    read_into = LocalFile.read_into
    monkeypatch.setattr(
        LocalFile, "read_into", lambda *args: os.truncate(model, 5000) or read_into(*args)
    )
    assert "shrank while it was being read" in error("stats", model, "--device", "cuda")
    assert [thread for thread in threading.enumerate() if thread.name == "fpq-stream"] == []


def test_small_matrices_share_a_buffer_and_one_is_reused_only_once_it_is_sent(monkeypatch):
    uploader, log = transfer.Uploader("cpu", piece_bytes=1024), []

    def mark():
        log.append(f"mark {(number := len(log))}")
        return SimpleNamespace(synchronize=lambda: log.append(f"wait for {number}"))

    monkeypatch.setattr(uploader, "_mark", mark)
    for n in range(12):
        x = HostMatrix(np.full((8, 8), n, np.float32), "float32")
        assert (uploader.upload(transfer.Source.of(x)) == n).all()
    assert log == ["mark 0", "mark 1", "wait for 0"]


@pytest.mark.parametrize("shape", [(1, 1), (37, 11), (3, 500)])
def test_pieces_smaller_than_a_row_or_the_matrix_lose_nothing(shape):
    x = gaussian(shape[1], shape[0] * 2, dtype=torch.bfloat16).T[::2]
    source = transfer.Source.of(HostMatrix(x.view(torch.int16).numpy(), "bfloat16"))
    assert torch.equal(transfer.Uploader("cpu", piece_bytes=256).upload(source), x)
