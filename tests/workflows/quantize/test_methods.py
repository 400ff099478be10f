"""The weighted search, bytes from a provider, and holding the result to an engine."""

import base64
import json
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from safetensors import safe_open
from safetensors.torch import load_file

import fpqcli
from fpq_kernels import dequantize, quantize
from fpq_kernels.searching import search_quantize
from fpqcli.quantizing.encoded import CacheScales, Encoded
from support.cli import codes, error, fpq, report, rows, saved
from support.models import Net, captured, observed
from support.oracle import cast
from support.tensors import gaussian
from support.writing import write_nvfp4

pytestmark = pytest.mark.usefixtures("workdir")
QUANTIZE = ("quantize", "net.safetensors", "--output", "out", "--force")
PLAN = ("plan", "net.safetensors", "--dump", "dump")
STEP, DOWN = "dump/rank_0/step_000000.safetensors", "layers.0.down_proj"


def uneven_batches():
    return [gaussian(8 + 32 * n, 32, seed=n) * gaussian(32, seed=9).exp() for n in range(2)]


def raw(tensor):
    return tensor.view(torch.uint8)


def test_a_dump_has_each_inputs_mean_square_over_all_tokens_and_no_row_for_it():
    model, inputs = Net(1), uneven_batches()
    captured(model, inputs, max_tokens=4)
    expected = observed(model, inputs[:1])[DOWN][0].square().mean(0)
    with safe_open(STEP, "pt") as step:
        text = json.loads(step.metadata()["input_mean_squares"])[DOWN]
    torch.testing.assert_close(torch.tensor(np.frombuffer(base64.b64decode(text), "<f4")), expected)
    assert "mean_square" not in fpq("stats", "dump", "--json").stdout
    assert "mean_square" not in fpq("inspect", "dump", "--all").stdout


@pytest.mark.parametrize(("fmt", "is_old"), [("nvfp4", False), ("mxfp4", False), ("nvfp4", True)])
def test_the_search_weighs_each_column_by_the_dump(fmt, is_old):
    model, inputs = Net(1), uneven_batches()
    captured(model, inputs, max_tokens=None if is_old else 4)
    for file in Path("dump/rank_0").iterdir() if is_old else ():
        with safe_open(file, "pt") as step:
            metadata = {key: step.metadata()[key] for key in ("fpq_dump", "layers")}
        saved(file, load_file(file), **metadata)
    flags = "--format", fmt, "--method", "search", "--dump", "dump", "--weight-only"
    assert {row["weight_only"] for row in rows(*QUANTIZE, *flags).values()} == {True}
    weight, found = model.get_parameter(f"{DOWN}.weight").data, load_file("out/model.safetensors")
    weights = observed(model, inputs)[DOWN][0].square().mean(0)
    data, scales, amax = search_quantize(weight, f"{fmt}:search", weights=weights)
    assert found[f"{DOWN}.weight_packed"].equal(raw(data))
    assert raw(found[f"{DOWN}.weight_scale"]).equal(raw(scales))
    assert not raw(scales).equal(raw(quantize(weight, f"{fmt}:search")[1]))
    if fmt == "nvfp4":
        assert float(found[f"{DOWN}.weight_global_scale"]) == pytest.approx(1536 / float(amax))
    fpq("lint", "out", "--reference", "net.safetensors")


@pytest.mark.parametrize("fmt", ["nvfp4", "mxfp4"])
def test_without_a_dump_it_is_the_recipe_that_diff_names(fmt):
    saved("net.safetensors", {"fc.weight": gaussian(64, 128)})
    fpqcli.quantize("net.safetensors", output="out", formats=fmt, method="search")
    (row,) = report("diff", "out", "net.safetensors", status=None)["tensors"]
    assert (row["recipe"], row["codes_differ_pct"]) == (f"{fmt}:search", 0)
    both = report("stats", "net.safetensors", "--format", f"{fmt},{fmt}:search")["tensors"]
    assert both[1]["sqnr_db"] > both[0]["sqnr_db"] + 0.1


def test_a_plan_predicts_the_damage_of_its_method_and_records_it():
    model, inputs = Net(1), uneven_batches()
    captured(model, inputs, max_tokens=None)
    flags = *PLAN, "--format", "nvfp4", "--bits", 20, "--weight-only", "--output", "plan.toml"
    (x, gradient), weight = (
        observed(model, inputs)[DOWN],
        model.get_parameter(f"{DOWN}.weight").data,
    )
    decoded = dequantize(*search_quantize(weight, "nvfp4", weights=x.square().mean(0)), "nvfp4")
    expected = float((gradient * (x @ (decoded - weight).T)).square().sum()) / len(inputs)
    for method in ("gptq", "search"):
        found = rows(*flags, "--method", method)[f"{DOWN}.weight"]
        assert (found["format"], found["damage"]) == ("nvfp4", pytest.approx(expected, rel=1e-3))
    plan = tomllib.loads(Path("plan.toml").read_text())
    assert (plan["method"], plan["weight_only"]) == ("search", True)
    assert report(*QUANTIZE, "--config", "plan.toml", "--dump", "dump")["method"] == "search"
    assert report(*QUANTIZE, "--config", "plan.toml", "--method", "nearest")["method"] == "nearest"


def test_a_bad_method_is_refused():
    saved("net.safetensors", {"fc.weight": gaussian(32, 32)})
    assert "'search'" in error(*QUANTIZE, "--format", "nvfp4", "--method", "serch")
    assert "cannot go with" in error(*QUANTIZE, "--format", "nvfp4:4over6", "--method", "search")
    for line, words in (
        ("method = 3", "must be a name"),
        ('method = "serch"', "'search'"),
        ('weight_only = "no"', "true or false"),
    ):
        Path("fpq.toml").write_text(line)
        assert words in error(*QUANTIZE, "--format", "nvfp4")


def test_engines_limit_a_plan_and_what_is_written():
    captured(Net(2), uneven_batches())

    def planned(*flags):
        return {row["format"] for row in rows(*PLAN, "--bits", 16, *flags).values()}

    assert "mxfp8" in planned("--engine", "vllm")
    assert planned("--engine", "vllm", "--weight-only") == {"nvfp4"}
    assert planned("--engine", "trtllm", "--format", "mxfp8,nvfp4,mxfp4") == {"nvfp4"}
    assert "refuses weight-only NVFP4" in error(
        *PLAN, "--bits=9", "--engine=trtllm", "--weight-only"
    )
    assert "SGLang refuses weight-only" in error(*QUANTIZE, "--format=mxfp8", "--engine=sglang")
    assert not Path("out").exists()
    screen = fpq(*QUANTIZE, "--format", "mxfp8").stdout
    assert "load it: none that is known to. Not known: transformers.\n" in screen
    mixed = "--format", "nvfp4", "--rule", "*.0.*=mxfp8", "--dump", "dump"
    fpq(*QUANTIZE, *mixed, "--engine", "vllm,sglang")
    fpq("lint", "out", "--engine", "vllm,sglang")
    assert "gate_up_proj" in Path("out/config.json").read_text(), "SGLang looks up only that name"


def test_layers_that_engines_build_in_high_precision_stay():
    names = ("self_attn.indexer.wk", "self_attn.indexer.weights_proj", "eh_proj", "o_proj")
    saved("net.safetensors", {f"layers.0.{name}.weight": gaussian(32, 32) for name in names})
    assert list(rows(*QUANTIZE, "--format", "nvfp4")) == ["layers.0.o_proj.weight"]


def written_from(provider, inputs=None, cache_scales=()):
    write_nvfp4("net.safetensors", Path("out"), provider, inputs, cache_scales)
    return load_file("out/model.safetensors")


def encoded(weight, amax=None):
    data, scales, amax = quantize(weight, "nvfp4", amax=amax)
    return Encoded(raw(data).numpy(), raw(scales).numpy(), float(amax))


def test_the_writer_takes_a_providers_bytes_and_cache_scales():
    names = [f"model.attn.{role}_proj" for role in "qkv"]
    saved("net.safetensors", {f"{name}.weight": gaussian(32, 64) for name in names})
    ready = {"model.attn.q_proj.weight": encoded(gaussian(32, 64, seed=4), 8.0)}
    found = written_from(
        ready.get, {"model.attn.k_proj.weight": 2.0}, [CacheScales(0, "model.attn", 0.5, 0.25)]
    )
    assert (found[f"{names[0]}.weight_packed"].numpy() == ready[f"{names[0]}.weight"].codes).all()
    assert (
        found[f"{names[1]}.weight_packed"].numpy() == encoded(gaussian(32, 64), 8.0).codes
    ).all()
    for key, value in (("weight_global_scale", 2688 / 8), ("input_global_scale", 2688 / 2)):
        assert [float(found[f"{name}.{key}"]) for name in names] == [value] * 3
    assert [float(found[f"model.attn.{role}_scale"]) for role in "kv"] == [0.5, 0.25]
    settings = json.loads(Path("out/config.json").read_text())["quantization_config"]
    assert QuantizationConfig.model_validate(settings).kv_cache_scheme.num_bits == 8
    assert "missing-scale" not in codes(report("lint", "out"))


def with_error_feedback(weight, x):
    """GPTQ's updated weights: each column as it stands when its turn to be rounded comes."""
    moments, weight = (x.T @ x).double(), weight.clone()
    moments += 0.01 * moments.diag().mean() * torch.eye(len(moments))
    factor = torch.linalg.cholesky(moments.inverse(), upper=True).float()
    for column in range(weight.shape[1]):
        if column % 16 == 0:
            scale = weight[:, column : column + 16].abs().amax(1) / 6
            scale = torch.tensor(cast(scale.numpy() * 168, ml_dtypes.float8_e4m3fn)) / 168
        rounded = torch.tensor(cast((weight[:, column] / scale).numpy(), ml_dtypes.float4_e2m1fn))
        error = (weight[:, column] - rounded * scale) / factor[column, column]
        weight[:, column:] -= error[:, None] * factor[column, column:]
    return weight


def test_lint_tells_calibration_from_damage_and_from_a_wrong_original():
    weight = gaussian(128, 256)
    saved("net.safetensors", {"fc.weight": weight})
    x = gaussian(1024, 256, seed=1) * torch.logspace(0, -2, 256) @ gaussian(256, 256, seed=2)
    holed = weight * (gaussian(128, 16, seed=3) < 1.9).repeat_interleave(16, 1)
    for values, expected in (
        (with_error_feedback(weight, x), "calibrated-weight"),
        (weight + 0.15 * gaussian(128, 256, seed=5), "unexplained-error"),
        (holed, "unexplained-error"),
    ):
        written_from(lambda _, values=values: encoded(values, 16.0))
        found = report("lint", "out", "--reference", "net.safetensors", status=None)
        assert 13 < found["tensors"][0]["sqnr_db"] < 17.2
        assert codes(found) == [expected]
