"""What `fpq quantize` does when it is told little, what it says of that, and plain FP8."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fpqcli.quantizing import writer
from support import oracle
from support.cli import codes, error, fpq, report, saved
from support.models import language_model, save_language_model, write_text
from support.quality import evaluated, figures, loaded, log_probabilities
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
QUANTIZE, TEXT = ("quantize", "m", "-o", "q", "--force"), ("--calibrate", "text.txt")


def model_with_text(kind="llama", **changes):
    save_language_model(model := language_model(kind, **changes), "m")
    write_text("text.txt", 400)
    return model


def verdicts(*flags):
    return {row["engine"]: row["loads"] for row in report(*QUANTIZE, *flags)["engines"]}


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        (("--format", "nvfp4"), "search"),
        (("--format", "nvfp4", *TEXT), "gptq"),
        (("--format", "mxfp8", "--weight-only", *TEXT), "gptq"),
        (("--format", "nvfp4:4over6", *TEXT), "nearest"),
        (("--format", "mxfp4:floor"), "nearest"),
        (("--format", "fp8:row", *TEXT), "nearest"),
    ],
)
def test_the_default_is_the_best_method_that_the_inputs_and_the_format_allow(flags, method):
    model_with_text()
    screen = fpq(*QUANTIZE, *flags).stdout
    assert f"quantized by {method}" in screen
    assert "Next: fpq eval q --reference m --text FILE" in screen
    made, weights = (
        json.loads(Path("q/config.json").read_text())["fpq_export"],
        Path("q/model.safetensors").read_bytes(),
    )
    assert (made["method"], made["version"]) == (method, fpq("--version").stdout.split()[1])
    assert (made["calibration"] is None) == (TEXT[0] not in flags)
    fpq(*QUANTIZE, *flags, "--method", method)
    assert Path("q/model.safetensors").read_bytes() == weights


def test_a_gguf_is_not_written_and_the_error_says_how_to_get_one():
    assert "convert_hf_to_gguf.py" in error("quantize", "m", "--format", "nvfp4", "-o", "x.gguf")
    assert not Path("x.gguf").exists()


@pytest.mark.parametrize(
    ("fmt", "tile"), [("fp8", (384, 256)), ("fp8:row", (1, 256)), ("fp8:128x128", (128, 128))]
)
def test_fp8_has_the_codes_and_scales_of_the_oracle(fmt, tile, monkeypatch):
    monkeypatch.setattr(writer, "BAND_ITEMS", 64)
    saved(
        "m/model.safetensors",
        {"a.weight": (weight := gaussian(384, 256) * gaussian(384, 1, seed=1))},
    )
    fpq(*QUANTIZE, "--format", fmt)
    found, tiles = (
        load_file("q/model.safetensors"),
        weight.view(384 // tile[0], tile[0], -1, tile[1]).numpy(),
    )
    multipliers = np.float32(448) / abs(tiles).max((1, 3), keepdims=True)
    assert found["a.weight_scale"].flatten().tolist() == (1 / multipliers).ravel().tolist()
    expected = oracle.cast(tiles * multipliers, ml_dtypes.float8_e4m3fn).reshape(384, 256)
    assert np.array_equal(found["a.weight"].float().numpy(), expected)


@pytest.mark.parametrize("inputs", [(), TEXT])
@pytest.mark.parametrize("fmt", ["fp8", "fp8:row", "fp8:128x128"])
def test_fp8_attention_beside_nvfp4_runs_in_transformers_as_eval_says(fmt, inputs):
    from compressed_tensors.quantization import preset_name_to_scheme

    model = model_with_text(hidden_size=128, intermediate_size=128, num_key_value_heads=2)
    np.save("ids.npy", ids := np.random.default_rng(0).integers(1, 60, (8, 24)))
    found = report(*QUANTIZE, "--format", "nvfp4", "--rule", f"*attn*={fmt}", *inputs)
    assert {(row["format"], row["method"]) for row in found["tensors"]} == {
        ("nvfp4", "gptq" if inputs else "search"),
        (fmt, "nearest"),
    }
    assert {
        f["severity"]
        for f in report("lint", "q", "--reference", "m", "--engine", "vllm")["findings"]
    } <= {"info"}
    (theirs := loaded("q"))(torch.tensor(ids[:1]))
    expected = figures(log_probabilities(model, ids), log_probabilities(theirs, ids), ids)[
        "kl_mean"
    ]
    assert evaluated("q", "--reference", "m")["stored"]["kl_mean"] == pytest.approx(
        expected, rel=0.1
    )
    name = {"fp8": "FP8", "fp8:row": "FP8_DYNAMIC", "fp8:128x128": "FP8_BLOCK"}[fmt]
    ours, preset = (
        theirs.model.layers[0].self_attn.q_proj.quantization_scheme,
        preset_name_to_scheme(name, []),
    )
    for key in ("weights", "input_activations")[: 1 + bool(inputs)]:
        free = {"observer", "zp_dtype"}
        assert getattr(ours, key).model_dump(exclude=free) == getattr(preset, key).model_dump(
            exclude=free
        )


def test_a_plan_may_choose_fp8_and_its_size_holds():
    model_with_text()
    found = report(
        "plan", "m", *TEXT, "--format", "nvfp4,fp8:row", "--size", "72kB", "-o", "plan.toml"
    )
    assert {row["format"] for row in found["tensors"]} == {"nvfp4", "fp8:row"}
    assert report(*QUANTIZE, "--config", "plan.toml", *TEXT)["model_bytes"] <= 72_000


def test_a_yes_takes_evidence_for_the_architecture():
    model_with_text(intermediate_size=128)
    assert set(verdicts("--format", "nvfp4", *TEXT).values()) == {True}
    assert verdicts("--format", "mxfp8", *TEXT)["llama.cpp"] is False
    config = json.loads(Path("m/config.json").read_text())
    Path("m/config.json").write_text(json.dumps(config | {"model_type": "unheard_of"}))
    assert verdicts("--format", "nvfp4")["vllm"] is None
    assert "engine-unknown" in codes(report(*QUANTIZE, "--format", "nvfp4", "--engine", "vllm"))
    Path("m/config.json").write_text('{"_class_name": "FluxTransformer2DModel"}')
    assert set(verdicts("--format", "nvfp4").values()) == {False}


def test_sglang_is_not_promised_experts_that_it_skips_or_fuses_wrongly():
    sizes = {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "head_dim": 32,
    }
    model_with_text("glm4_moe", **sizes)
    assert verdicts("--format", "nvfp4")["sglang"] is True
    assert verdicts("--format", "mxfp4", *TEXT, "--method", "search")["sglang"] is False
    assert verdicts("--format", "nvfp4", "--exclude", "*shared*")["sglang"] is False
    assert (
        "shared expert"
        in report("lint", "q", "--engine", "sglang", status=1)["failures"][0]["message"]
    )
    assert verdicts("--format", "mxfp4", "--tensor", "*.experts.*")["vllm"] is True


def test_diff_names_no_recipe_for_what_gptq_chose():
    model_with_text()
    fpq(*QUANTIZE, "--format", "nvfp4", *TEXT, "--weight-only")
    found = report("diff", "m", "q", status=1)
    assert {row["recipe"] for row in found["tensors"]} == {None}
    levels = [
        row["sqnr_db"] for row in found["tensors"] if row["name"] == found["failures"][0]["name"]
    ]
    assert levels == [min(row["sqnr_db"] or 99 for row in found["tensors"])]
