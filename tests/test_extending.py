"""A method, a target and a model family are each added as docs/architecture.md says."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fpqcli import families
from fpqcli.quantizing.methods import METHODS
from fpqcli.quantizing.targets import TARGETS
from support.cli import fpq, report, saved
from support.models import Net, captured
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")

METHOD = """
from fpq_kernels import quantize
from fpqcli.quantizing.encoded import Encoded
from fpqcli.quantizing.methods.method import Method

def _solve(weight, inputs, fmt, amax):
    return Encoded.of(*quantize(weight.clamp(min=0), fmt.name)[:2], amax)

METHOD = Method(name="positive", solve=_solve, needs_moments=True)
"""
TARGET = """
import numpy as np
from fpqcli.checkpoints.writing.header import HeaderEntry
from fpqcli.quantizing.targets.target import Arrays, Target

def _arrays(name, shape, scheme):
    rows, cols = shape
    return Arrays(
        HeaderEntry(name, "uint8", (rows, cols // 2)),
        HeaderEntry(f"{name}_scale", "float8_e4m3fn", (rows, cols // 16)),
        HeaderEntry(f"{name}_scale_2", "float32", ()),
        None,
    )

TARGET = Target(
    method="modelopt",
    label="ModelOpt's layout",
    formats_text="nvfp4",
    suits=lambda family, formats: "nvfp4" in formats,
    can_hold=lambda fmt: fmt.name == "nvfp4",
    arrays_of=_arrays,
    tensor_scale=lambda amax, scale_max: np.array([amax / (6 * scale_max)], np.float32),
    quantization_config=lambda _: {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"},
    holds_activations=False,
)
"""
FAMILY = """
from fpqcli.families.family import Family, Fusion, Stacks

FAMILIES = [Family("tiny_*", fusions=(Fusion("both", "left right"),), stacks=Stacks())]
"""


def defined(source, name):
    exec(source, namespace := {})
    return namespace[name]


def test_a_method_is_one_file_and_one_line(monkeypatch):
    monkeypatch.setitem(METHODS, "positive", defined(METHOD, "METHOD"))
    captured(model := Net(1), [gaussian(64, 32)])
    flags = "--format", "mxfp8", "--method", "positive", "--dump", "dump", "--output", "out"
    assert report("quantize", "net.safetensors", *flags)["method"] == "positive"
    name, written = "layers.0.down_proj.weight", load_file("out/model.safetensors")
    scales = (written[f"{name}_scale"].float() - 127).exp2().repeat_interleave(32, 1)
    expected = model.get_parameter(name).data.clamp(min=0)
    torch.testing.assert_close(written[name].float() * scales, expected, rtol=1 / 16, atol=1e-5)


def test_a_target_is_one_file_and_one_line(request):
    TARGETS.insert(0, defined(TARGET, "TARGET"))
    request.addfinalizer(lambda: TARGETS.pop(0))
    saved("m.safetensors", {"layers.0.proj.weight": gaussian(64, 64)})
    fpq("quantize", "m.safetensors", "--format", "nvfp4", "--method", "nearest", "--output", "out")
    (stored,) = report("stats", "out", "--reference", "m.safetensors")["tensors"]
    (simulated,) = report("stats", "m.safetensors", "--format", "nvfp4")["tensors"]
    assert load_file("out/model.safetensors").keys() == {
        f"layers.0.proj.weight{ending}" for ending in ("", "_scale", "_scale_2")
    }
    assert stored["sqnr_db"] == pytest.approx(simulated["sqnr_db"], abs=1e-3)
    fpq("lint", "out", "--reference", "m.safetensors")


def forget_families():
    families.all_families.cache_clear()
    families.family_of.cache_clear()


@pytest.fixture
def tiny_family(monkeypatch, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("families")).joinpath("tiny.py").write_text(FAMILY)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])
    forget_families()
    yield
    forget_families()


@pytest.mark.usefixtures("tiny_family")
def test_a_family_is_one_file():
    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps({"model_type": "tiny_moe"}))
    left, right = gaussian(32, 32), 4 * gaussian(32, 32, seed=1)
    tensors = {"left.weight": left, "right.weight": right}
    tensors |= {
        "experts.gate_up_proj": gaussian(2, 128, 32),
        "experts.down_proj": gaussian(2, 32, 64),
    }
    saved("m/model.safetensors", {f"layers.0.{name}": value for name, value in tensors.items()})
    fpq("quantize", "m", "--format", "nvfp4", "--method", "nearest", "--output", "out")
    written = load_file("out/model.safetensors")
    assert written["layers.0.experts.1.up_proj.weight_packed"].shape == (64, 16)
    shared = float(written["layers.0.left.weight_global_scale"])
    assert shared == pytest.approx(6 * 448 / float(right.abs().max()))
