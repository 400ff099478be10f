"""`eval`, GPTQ and `watch` check a GPU's kernels before they use them, and stay on that GPU."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fpqcli
from fpq_kernels import arguments, checked, live, transfer
from fpq_kernels.backend import BackendError
from fpq_kernels.reference.backend import ReferenceBackend
from fpqcli.measuring.gpu import streaming
from fpqcli.models.job import chosen_device
from fpqcli.runtime import devices
from support.cli import error, fpq, report, saved
from support.models import Net, batches, language_model, loss_of, save_language_model, write_text
from support.pretend import pretend_gpu
from support.quality import IDS, evaluated
from support.quantized import TRANSFORMER_ENGINE
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
GPTQ = "--format", "nvfp4", "--method", "gptq", "--calibrate", "text.txt"
SEARCH = "--format", "nvfp4", "--method", "search", "--calibrate", "text.txt"


class Faulty(ReferenceBackend):
    """Takes the place of the Triton kernels. One of them is a little wrong."""

    name, fault = "triton", None

    def fake_quantize(self, x, geometry, out, *more):
        super().fake_quantize(x, geometry, out, *more)
        out *= 1.01 if self.fault == "fake_quantize" else 1

    def quantize_weighted(self, x, geometry, out, given, weights):
        ignored = torch.ones_like(weights)
        super().quantize_weighted(
            x, geometry, out, given, ignored if self.fault == "search" else weights
        )

    def dequantize(self, stored, geometry, out):
        super().dequantize(stored, geometry, out)
        out *= 1.01 if self.fault == "quantize" else 1

    def measure(self, x, recipe):
        sums, factor = super().measure(x, recipe), 1.01 if self.fault == "measure" else 1
        return replace(sums, errors=replace(sums.errors, error=sums.errors.error * factor))


@contextmanager
def as_default(backend):
    """Within this, calls on CPU tensors go to `backend`."""
    select = arguments.select_backend
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            arguments,
            "select_backend",
            lambda name, *more: select(name, *more) if name == "reference" else backend,
        )
        patch.setattr(live, "_checked_kinds", set())
        try:
            arguments.prepare.cache_clear()
            yield backend
        finally:
            arguments.prepare.cache_clear()
            checked._problems.cache_clear()


@pytest.fixture
def faulty():
    with as_default(Faulty()) as backend:
        yield backend


@pytest.fixture
def model(workdir):
    save_language_model(language_model(num_hidden_layers=1), "m")
    write_text("text.txt", 192)
    np.save("ids.npy", np.random.default_rng(0).integers(0, 64, (2, 48)))


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    ("fault", "args"),
    [
        ("search", ("quantize", "m", *GPTQ, "--output", "q")),
        ("search", ("quantize", "m", *SEARCH, "--output", "q")),
        ("fake_quantize", ("eval", "m", *IDS, "--format", "nvfp4")),
        ("measure", ("eval", "m", *IDS, "--format", "mxfp8")),
        ("quantize", ("eval", "m", *IDS, *GPTQ, "--weight-only")),
    ],
)
def test_a_wrong_kernel_stops_the_command(faulty, fault, args):
    faulty.fault = fault
    kernel = "GPTQ's rounding" if "gptq" in args else fault
    assert f"failed its self-check ({kernel} " in error(*args)
    assert not Path("q").exists()


@pytest.mark.parametrize("fault", ["measure", "fake_quantize"])
def test_a_wrong_kernel_stops_a_watch_but_not_the_job(faulty, fault):
    faulty.fault, net = fault, Net(1)
    with (
        pytest.warns(RuntimeWarning, match="failed its self-check"),
        fpqcli.watch(net, "log") as watcher,
    ):
        loss_of(net, batches(1)[0]).backward()
    assert "watch-stopped" in [finding.code for finding in watcher.findings]
    assert all(parameter.grad is not None for parameter in net.parameters())


def test_a_tensor_that_the_job_has_quantized_is_its_own_check(faulty):
    x, values, _ = TRANSFORMER_ENGINE["nvfp4"]()
    copy, original = live.copies_of(x)[0], torch.from_numpy(values * 1.1).float()
    faulty.fault = "measure"
    with pytest.raises(BackendError, match="stored nvfp4: mse differs"):
        live.stored_parts(copy, original)
    faulty.fault = None
    assert len(live.stored_parts(copy, original)) == 1


@pytest.mark.parametrize("fault", ["search", "fake_quantize"])
def test_selftest_runs_the_search_and_fake_quantize(fault, monkeypatch):
    from fpqcli.workflows import selftest

    pretend_gpu(monkeypatch, backend := Faulty())
    backend.fault = fault
    monkeypatch.setattr(selftest, "format_catalogue", lambda: [{"format": "mxfp4:search"}])
    assert f"{fault} mxfp4:search" in fpq("selftest", status=1).stdout


@pytest.mark.exhaustive
@pytest.mark.usefixtures("model")
def test_gptq_and_eval_on_the_compiled_kernels_are_the_cpus(executor):
    from fpq_kernels.gpu.backend import TritonBackend

    expected, driver = evaluated("m", *GPTQ)["nvfp4"], executor(90)
    with as_default(TritonBackend("cpu")):
        assert evaluated("m", *GPTQ)["nvfp4"] == expected
    used = {launch.name for launch in driver.launches}
    assert used >= {"quantize_weighted", "dequantize", "fake_quantize", "measure"}


@pytest.fixture
def fourth_gpu(monkeypatch):
    """As after `torch.cuda.set_device(3)`, which holds for one thread. Lists the GPUs touched."""
    state, touched = threading.local(), []
    state.index = 3

    def current():
        return getattr(state, "index", 0)

    @contextmanager
    def on_device(device):
        before, state.index = current(), torch.device(device).index
        yield
        state.index = before

    @contextmanager
    def on_stream(device):
        touched.extend([current(), torch.device(device).index])
        yield

    pretend_gpu(monkeypatch, Faulty())
    monkeypatch.setattr(devices, "_driver_device_count", lambda: 4)
    monkeypatch.setattr(streaming, "own_stream", transfer.own_stream)
    monkeypatch.setattr(
        streaming, "free_bytes", lambda d: touched.append(torch.device(d).index) or 1 << 40
    )
    fakes = {"is_available": lambda: True, "current_device": current, "device": on_device}
    for name, fake in (fakes | {"Stream": str, "stream": on_stream}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    return touched


@pytest.mark.parametrize(("device", "index"), [("cuda", 3), ("cuda:2", 2)])
def test_every_thread_works_on_the_one_gpu_that_was_meant(fourth_gpu, device, index):
    path = saved("m.safetensors", {name: gaussian(32, 32) for name in "abc"})
    assert report("stats", path, "--device", device, "--format", "mxfp8")["backend"] == "triton"
    assert set(fourth_gpu) == {index}
    assert (chosen_device(device), chosen_device("auto")) == (f"cuda:{index}", "cuda:3")
