"""Quantized checkpoints as they are stored, against compressed-tensors' own arithmetic."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support.cli import codes, error, fpq, report, saved
from support.models import decoded, language_model, save_language_model, write_text
from support.quality import IDS, evaluated, figures, loaded, log_probabilities

STORED = ("q", "--reference", "m")


def export(*flags, inputs=True):
    save_language_model(model := language_model(), "m")
    write_text("text.txt", 400)
    fpq("quantize", "m", *flags, *["--calibrate", "text.txt"] * inputs, "--output", "q")
    return model


def edit(change):
    arrays = load_file("q/model.safetensors")
    changed = {name: change(name, array) for name, array in arrays.items()}
    saved(
        "q/model.safetensors",
        {name: a for name, a in changed.items() if a is not None},
        format="pt",
    )


@pytest.mark.parametrize("inputs", [False, True])
@pytest.mark.parametrize("fmt", ["nvfp4", "mxfp8", "mxfp4"])
def test_it_agrees_with_transformers_and_compressed_tensors(fmt, inputs, ids):
    model = export("--format", fmt, inputs=inputs)
    theirs = loaded("q")
    theirs(torch.tensor(ids[:1]))  # The first call decodes the weights.
    expected = figures(log_probabilities(model, ids), log_probabilities(theirs, ids), ids)
    found = evaluated(*STORED)["stored"]
    assert found["weight_only"] != inputs
    room = 0.1 * expected["kl_mean"] if inputs else 0.01 * expected["kl_mean"]
    assert found["kl_mean"] == pytest.approx(expected["kl_mean"], abs=room)
    assert found["perplexity"] == pytest.approx(
        expected["perplexity"], rel=0.03 if inputs else 0.01
    )


def test_inputs_with_no_dump_are_scaled_by_each_sequences_own_amax(ids):
    save_language_model(model := language_model(dtype=torch.float32, num_hidden_layers=1), "m")
    exact, layer = log_probabilities(model, ids), model.model.layers[0].mlp.down_proj
    layer.weight.data = decoded(layer.weight, "nvfp4").float()
    layer.register_forward_pre_hook(
        lambda _, a: torch.stack([decoded(x, "nvfp4") for x in a[0]]).float()
    )
    expected = figures(exact, log_probabilities(model, ids), ids)["kl_mean"]
    found = evaluated("m", "--format", "nvfp4", "--tensor", "*down_proj*")["nvfp4"]
    assert found["kl_mean"] == pytest.approx(expected, rel=1e-3)


def test_input_scales_that_are_50_times_off_fail():
    export("--format", "nvfp4")
    limit = "--max", f"kl_mean={2 * evaluated(*STORED)['stored']['kl_mean']}"
    fpq("eval", *STORED, *IDS, *limit)
    edit(lambda name, array: array * 50 if "input_global" in name else array)
    found = report("eval", *STORED, *IDS, *limit, status=1)
    assert {failure["code"] for failure in found["failures"]} == {"limit", "input-range"}
    assert max(row["input_overflow_pct"] for row in found["layers"] if row["kind"] == "linear") > 20
    assert codes(report("eval", *STORED, *IDS)) == ["input-range"]


def test_fused_layers_are_decoded_by_the_one_scale_that_an_engine_keeps(ids):
    model = export("--format", "nvfp4", inputs=False)
    theirs = loaded("q")
    theirs(torch.tensor(ids[:1]))
    edit(lambda name, a: a * 2 if name.endswith("0.mlp.up_proj.weight_global_scale") else a)
    for role in ("gate_proj", "up_proj"):
        getattr(theirs.model.layers[0].mlp, role).weight.data /= 2
    expected = figures(log_probabilities(model, ids), log_probabilities(theirs, ids), ids)
    assert evaluated(*STORED)["stored"]["kl_mean"] == pytest.approx(expected["kl_mean"], rel=0.01)


def test_a_declared_kv_cache_is_fp8_under_its_stored_scales(ids):
    from transformers import DynamicCache

    model = export(
        "--format", "mxfp8", "--tensor", "*.1.mlp.down*", "--weight-only", "--kv-cache", "fp8"
    )
    edit(lambda name, array: array / 4 if name.endswith("k_scale") else array)
    scales, exact = load_file("q/model.safetensors"), log_probabilities(model, ids)
    layer = model.model.layers[1].mlp.down_proj
    layer.weight.data = decoded(layer.weight, "mxfp8").float()

    class Cache(DynamicCache):
        def update(self, keys, values, number, *_, **__):
            own = (scales[f"model.layers.{number}.self_attn.{x}_scale"].float() for x in "kv")
            pairs = zip((keys, values), own, strict=True)
            return [(x / s).clamp(-448, 448).to(torch.float8_e4m3fn).float() * s for x, s in pairs]

    for block in model.model.layers:
        block.self_attn.register_forward_pre_hook(
            lambda _, a, k: (a, k | {"cache": Cache()}), with_kwargs=True
        )
    expected = figures(exact, log_probabilities(model, ids), ids)["kl_mean"]
    assert evaluated(*STORED)["stored"]["kl_mean"] == pytest.approx(expected, rel=0.01)
    assert evaluated(*STORED, "--weight-only")["stored"]["kl_mean"] < expected / 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda name, a: None if name == "model.norm.weight" else a,
            "no tensor for the model's model.norm.weight",
        ),
        (lambda name, a: a[:8] if name == "model.norm.weight" else a, "config.json makes it [64]"),
        (
            lambda name, a: None if name.endswith("1.mlp.up_proj.weight_scale") else a,
            "cannot decode",
        ),
        (lambda name, a: None if "1.mlp.down_proj.input" in name else a, "needs an input scale"),
    ],
)
def test_what_cannot_be_placed_is_an_error_and_never_a_figure(change, message):
    export("--format", "nvfp4")
    edit(change)
    assert message in error("eval", *STORED, *IDS)


def test_a_tensor_with_no_place_or_a_models_own_code_is_refused():
    export("--format", "nvfp4", inputs=False)
    assert "--reference" in error("eval", "q", *IDS)
    config = json.loads((path := Path("q/config.json")).read_text())
    Path("q/own.py").write_text("open('ran', 'w')")
    for change, message in (
        ({"num_hidden_layers": 1}, "has no place for model.layers.1"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never runs"),
    ):
        path.write_text(json.dumps(config | change))
        assert message in error("eval", *STORED, *IDS)
    assert not Path("ran").exists()


def test_nan_fails_even_where_fp4_would_hide_it():
    export("--format", "nvfp4")
    edit(lambda name, array: array * torch.nan if "0.input_layernorm" in name else array)
    assert evaluated(*STORED, status=1)["stored"]["kl_mean"] is None


LAYOUTS = "modelopt-nvfp4 modelopt-nvfp4-awq modelopt-nvfp4-fused-experts modelopt-fp8"
LAYOUTS += " ct-mixed ct-nvfp4-moe"
LAYOUTS += (
    " quark-mxfp4 deepseek-fp8 gpt-oss-mxfp4 mlx-nvfp4-moe gguf-nvfp4 comfy-nvfp4 torchao-nvfp4-pt"
)


@pytest.mark.parametrize("layout", LAYOUTS.split())
def test_every_exporters_layout_runs_and_is_as_close_as_its_format_allows(layout, conformance):
    folder = conformance / "checkpoints" / layout
    about = json.loads((folder / "expected.json").read_text())
    original = (folder / about["original"]).resolve()
    shutil.copytree(original if original.is_dir() else original.parent, "m")
    np.save("ids.npy", np.random.default_rng(0).integers(1, 32, (4, 24)))
    found = report("eval", folder / about.get("path", ""), "--reference", "m", *IDS)
    drift = [row["sqnr_db"] for row in found["layers"] if row["kind"] == "block"]
    assert 8 < min(drift) < 45
