"""`fpq stats --device cuda`, from the command down to the PTX or to a real GPU."""

import threading
from collections import Counter
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton", reason="triton is not installed")

from fpq_kernels.gpu.backend import TritonBackend
from fpq_kernels.gpu.queue import Queue
from fpq_kernels.reference import codec
from fpqcli.measuring.gpu import streaming
from gpu.chips import on
from gpu.watching import counting_waits
from support.cli import assert_same_rows, codes, report, saved
from support.pretend import pretend_gpu
from support.tensors import gaussian, hard_tensor

pytestmark = pytest.mark.usefixtures("workdir")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPES = "nvfp4:rht,nvfp4:4over6,fp8:1x128"


@pytest.fixture(autouse=True)
def _no_reference(monkeypatch):
    monkeypatch.setattr(codec, "quantize", lambda *_: pytest.fail("the reference ran"))


def on_gpu_and_cpu(device, monkeypatch, *args):
    if device == "cpu":
        pretend_gpu(monkeypatch, TritonBackend("cpu"), piece_bytes=1 << 14)
    found, expected = (report("stats", *args, "--device", name) for name in ("cuda", "cpu"))
    assert (found["backend"], expected["backend"]) == ("triton", "cpu")
    assert codes(found) == codes(expected)
    assert_same_rows(found, expected)
    return found, expected


@on("", [(90,)])
def test_the_report_and_its_worst_blocks_are_the_cpus(device, monkeypatch):
    tensors = {
        "a": hard_tensor("nonfinite", (144, 160), torch.bfloat16, 0),
        "b": hard_tensor("outliers", (256, 64), torch.bfloat16, 1),
        "experts.w": gaussian(3, 32, 64, dtype=torch.bfloat16),
    }
    args = saved("m.safetensors", tensors), "--format", "nvfp4", "--block", "worst:3"
    found, expected = on_gpu_and_cpu(device, monkeypatch, *args)
    assert len(found["blocks"]) == 3
    assert found["blocks"] == expected["blocks"]


@on("formats", [], exhaustive=[(90, "mxfp8,nvfp4"), (90, RECIPES)])
def test_the_default_formats_and_the_training_recipes_on_real_weights(device, formats, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    try:
        model = Path(hub.hf_hub_download(MODEL, "model.safetensors"))
    except OSError as error:
        pytest.skip(f"{MODEL} could not be fetched ({type(error).__name__})")
    # The executor takes about a second for a million elements.
    few = () if device == "cuda" else ("--tensor", "model.layers.11.*")
    found, _ = on_gpu_and_cpu(device, monkeypatch, model, "--format", formats, *few)
    assert len(found["tensors"]) == len(formats.split(",")) * (7 if few else 211)


def test_small_tensors_cost_a_wait_for_each_batch_not_for_each_tensor(executor, monkeypatch):
    driver = executor(90)
    pretend_gpu(monkeypatch, TritonBackend("cpu"))
    monkeypatch.setattr(streaming, "BATCH_MATRICES", 8)
    tensors = {f"w{n}": gaussian(16, 64, seed=n, dtype=torch.bfloat16) for n in range(16)}
    args = "stats", saved("m.safetensors", tensors), "--format", "mxfp8", "--threads", 1
    queued, describe = [], Queue.describe
    monkeypatch.setattr(
        Queue, "describe", lambda *a: queued.append(threading.current_thread().name) or describe(*a)
    )
    with counting_waits() as waits:
        found = report(*args, "--device", "cuda")
    assert_same_rows(found, report(*args, "--device", "cpu"))
    assert queued.count("fpq-stream") == 16
    assert [thread.name for thread in waits].count("fpq-stream") == 2
    last = Counter(launch.name for launch in driver.launches[-16 * 5 :])
    assert last == {"describe": 16, "measure": 32, "finish": 32}
