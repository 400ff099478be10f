import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

import fpqcli
from fpq_kernels import dequantize, quantize
from support.cli import error, fpq, report, saved
from support.llama import Model
from support.tensors import gaussian
from support.writers import modelopt_nvfp4

pytestmark = pytest.mark.usefixtures("workdir")

X = gaussian(256, 128).bfloat16()


def diff(a, b, *args, status=1):
    files = saved("a.safetensors", a), saved("b.safetensors", b)
    return {row["name"]: row for row in report("diff", *files, *args, status=status)["tensors"]}


def test_each_status():
    a = {"same": X, "cast": X, "changed": X, "ids": torch.arange(4), "old": X, "shape": X}
    b = {"same": X, "cast": X.float(), "changed": X.float() * 1.1, "ids": torch.arange(4) + 1}
    found = diff(a, b | {"new": X, "shape": X[:8]})
    assert {name: row["status"] for name, row in found.items()} == {
        **dict.fromkeys(("same", "cast"), "same"),
        **dict.fromkeys(("changed", "ids", "shape"), "changed"),
        "old": "only-a",
        "new": "only-b",
    }
    assert found["changed"]["sqnr_db"] == pytest.approx(20, abs=1e-3)
    assert fpqcli.diff("a.safetensors", "b.safetensors", tensors=["same", "cast"])
    assert "FAILED: 5 of 7" in fpq("diff", "a.safetensors", "b.safetensors", status=1).stdout


def test_nan_is_not_zero():
    with_nan, with_zero = X.clone(), X.float()
    with_nan[3, 3], with_zero[3, 3] = math.nan, 0
    assert diff({"w": with_nan}, {"w": with_zero})["w"]["status"] == "changed"
    diff({"w": with_nan}, {"w": with_nan.float()}, status=0)


def test_two_layouts_of_the_same_values_are_the_same_until_an_input_scale_differs():
    a, b = Model("modelopt").arrays, Model("compressed-tensors").arrays
    assert {row["status"] for row in diff(a, b, status=0).values()} == {"same"}
    b["model.layers.1.mlp.up_proj.input_global_scale"] *= 50
    changed = [name for name, row in diff(a, b).items() if row["status"] != "same"]
    assert changed == ["model.layers.1.mlp.up_proj.input_scale"]


@pytest.mark.parametrize("swapped", [False, True])
def test_the_first_block_that_differs_with_both_sets_of_bytes(swapped):
    a, b = modelopt_nvfp4("w", X), modelopt_nvfp4("w", X)
    b["w"][200, 17] ^= 0x30
    b["w_scale"].view(torch.uint8)[201, 0] += 1
    row = diff(*(a, b)[:: -1 if swapped else 1])["w"]
    assert (row["codes_differ_pct"], row["scales_differ_pct"]) == (100 / X.numel(), 100 / 2048)
    assert row["first_block"] == 200 * 8 + 2
    for side, arrays in zip("ba" if swapped else "ab", (a, b), strict=True):
        codes = [n for byte in arrays["w"][200, 16:24].tolist() for n in (byte & 15, byte >> 4)]
        assert row["first_block_bytes"][side]["codes"] == codes
        scale = float(arrays["w_scale"][200, 2].float() * arrays["w_scale_2"])
        values = np.array(codes, np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float) * scale
        assert min(values) < 0
        assert row["first_block_bytes"][side]["values"] == pytest.approx(values)
        assert (
            row["first_block_bytes"][side]["scale_code"] == a["w_scale"].view(torch.uint8)[200, 2]
        )


@pytest.mark.parametrize(
    ("mode", "recipe"), [("FLOOR", "mxfp8:floor"), ("RCEIL", "mxfp8"), ("CEIL", "mxfp8:ceil")]
)
def test_it_names_the_rule_that_another_library_used(mode, recipe):
    scale, data = to_mx(X, torch.float8_e4m3fn, 32, ScaleCalculationMode[mode])
    stored = {"x": data, "x_scale": scale.view(torch.uint8)}
    for sides in (({"x": X}, stored), (stored, {"x": X})):
        row = diff(*sides)["x"]
        assert (row["status"], row["recipe"], row["first_block"]) == ("changed", recipe, None)
        diff(*sides, "--format", recipe, status=0)
    assert diff({"x": X}, stored, "--format", "mxfp8:even")["x"]["scales_differ_pct"] > 0
    assert diff({"x": X}, stored, "--format", "nvfp4")["x"]["recipe"] is None


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4:4over6:mse", "nvfp4:2d"])
@pytest.mark.parametrize("amax", [None, 7.0])
def test_a_kernels_output_is_held_to_a_recipe(recipe, amax):
    data, scale, used = quantize(X, recipe, amax=amax, backend="reference")
    stored = {
        "x": data,
        "x_scale": scale,
        "x_scale_2": used / (1536 if "4over6" in recipe else 2688),
    }
    row = diff({"x": X}, stored)["x"]
    assert (row["recipe"], row["first_block"], row["borrowed_amax"]) == (recipe, None, bool(amax))
    noise = (X.double() - dequantize(data, scale, used, recipe)).square().sum()
    assert row["sqnr_db"] == pytest.approx(10 * math.log10(X.double().square().sum() / noise))
    data[130, 9] ^= 1
    assert diff({"x": X}, stored, "--format", recipe)["x"]["first_block"] == 130 * 8 + 1
    shown = fpq("diff", "a.safetensors", "b.safetensors", "--format", recipe, status=1).stdout
    assert " ".join(f"{n & 15:x} {n >> 4:x}" for n in data[130, 8:16].tolist()) in shown


def test_what_cannot_be_compared_never_passes():
    gptq = {"w.qweight": torch.ones(8, 8, dtype=torch.int32), "w.scales": torch.ones(1, 8), "x": X}
    files = saved("a.safetensors", gptq), saved("b.safetensors", gptq)
    assert "cannot tell whether w.weight" in error("diff", *files)
    assert "no such pair" in error("diff", *files, "--format", "nvfp4")


def test_every_exporters_files_equal_themselves_and_name_a_recipe(conformance):
    root = conformance / "checkpoints"
    for folder in sorted(file.parent for file in root.glob("*/expected.json")):
        fpq("diff", folder, folder, "--output", "r.xml", "--output", "r.md", "--output", "r.csv")
    for name, recipe in (
        ("ct-mxfp4", "mxfp4"),
        ("modelopt-nvfp4-moe", "nvfp4"),
        ("deepseek-fp8", "fp8"),
    ):
        original = json.loads((root / name / "expected.json").read_text())["original"]
        found = report("diff", root / name / original, root / name, status=1)["tensors"]
        assert {row["status"] for row in found if row["shape"]} == {"same", "changed"}
        assert all(r["recipe"].startswith(recipe) for r in found if r["status"] == "changed")
    assert Path("r.csv").read_text().startswith("name,status,")
