"""Verdicts on configurations. Each expected one was read from the engines' source."""

import json
import os
from pathlib import Path

import pytest
import torch

from support.cli import error, report
from support.llama import ATTENTION, MLP, NVFP4, Model, stored

pytestmark = pytest.mark.usefixtures("workdir")

CT, LAYER = "compressed-tensors", "model.layers.0"
METHODS = (CT, "modelopt", "fp8")
EXPERTS = [f"mlp.experts.{n}.{role}_proj" for n in range(5) for role in ("gate", "up", "down")]
REPORTS = sorted(Path(os.environ.get("FPQ_CONFORMANCE_DIR", ".")).glob("reports*/*/case.json"))


@pytest.mark.parametrize("file", [f.resolve() for f in REPORTS], ids=lambda f: f.parent.name)
def test_cases_from_public_reports(file, monkeypatch):
    case = json.loads(file.read_text())
    monkeypatch.chdir(file.parent)
    found = report(*case["args"], status=case["exit"])
    errors = str([f for f in found["findings"] if f["severity"] == "error"])
    assert [text for text in case.get("error_on", ()) if text not in errors] == []
    rows = {row["name"]: row for row in found["tensors"]}
    for name, wanted in case.get("values", {}).items():
        assert {key: rows[name][key] for key in wanted} == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_a_sound_export_has_no_finding(method):
    model = Model(method)
    assert model.findings("--reference", "original", "--engine", "vllm,sglang") == []
    assert model.findings(severity="warning") == []


@pytest.mark.parametrize(
    ("method", "patterns", "honoured_by"),
    [
        (CT, [f"{LAYER}.{name}" for name in MLP], "transformers vllm sglang"),
        (CT, [r"re:.*\.0\.mlp\."], "transformers vllm sglang"),
        (CT, [f"{LAYER}.mlp.gate_up_proj", f"{LAYER}.mlp.down_proj"], "vllm sglang"),
        (CT, [f"0.{name}" for name in MLP], "sglang"),
        (CT, [f"{LAYER}.mlp.*"], ""),
        (CT, [f"{LAYER}.mlp"], ""),
        ("modelopt", [f"{LAYER}.mlp*"], "vllm sglang trtllm"),
        ("modelopt", [f"{LAYER}.mlp"], "vllm trtllm"),
        ("modelopt", ["ers.0.mlp"], "vllm"),
        ("modelopt", [r"re:.*\.0\.mlp\..*"], "trtllm"),
        ("fp8", [f"{LAYER}.{name}" for name in MLP], "transformers vllm sglang"),
        ("fp8", [f"{LAYER}.mlp"], "transformers sglang"),
        ("fp8", [r"model.layers.[0].mlp.*"], "transformers"),
        ("fp8", [r"re:.*\.0\.mlp\..*"], ""),
    ],
)
def test_each_engine_reads_exclusions_in_its_own_way(method, patterns, honoured_by):
    model = Model(method, plain=[f"0.{name}" for name in MLP], excluded=patterns)
    assert model.codes() == (set() if honoured_by else {"config-mismatch"})
    assert honoured_by or "No engine reads" in model.messages
    for engine in ("vllm", "sglang", "trtllm" if method == "modelopt" else "transformers"):
        assert (model.codes("--engine", engine) == set()) == (engine in honoured_by), engine


def test_only_vllm_takes_a_routers_exclusion_for_a_part_of_gate_proj():
    model = Model("modelopt", excluded=["mlp.gate"])
    assert model.codes() == set()
    assert model.codes(severity="warning") == model.codes("--engine", "vllm") == {"config-mismatch"}


@pytest.mark.parametrize(
    ("layers", "model_type"),
    [
        (ATTENTION[:3], "llama"),
        ([f"linear_attn.{x}_proj" for x in "qkvg"], "olmo_hybrid"),
        (["attn.wq_a", "attn.wkv"], "deepseek_v4"),
        ([f"self_attn.{x}_proj" for x in ("q", "k", "v", "b", "f_a", "g")], "kimi_k3"),
        (["self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa", "self_attn.g_proj"], "kimi_k3"),
        (["mlp.fc1", "mlp.fc3"], "aimv2"),
    ],
)
def test_a_fused_layer_has_one_format_one_tensor_scale_and_one_input_scale(layers, model_type):
    last = f"{LAYER}.{layers[-1]}"
    for scale in ("weight_global_scale", "input_global_scale"):
        model = Model(CT, layers, model_type=model_type)
        model.arrays[f"{last}.{scale}"] *= 2
        assert model.codes() == {"fused-scale-mismatch"}
    model = Model(CT, layers, plain=[last], excluded=[last], model_type=model_type)
    assert model.codes() == {"fused-format-mismatch"}


def test_a_gate_that_other_models_keep_apart_may_have_its_own_scale():
    model = Model(CT, [*ATTENTION, "self_attn.g_proj"], model_type="step3p5")
    model.arrays[f"{LAYER}.self_attn.g_proj.weight_global_scale"] *= 2
    assert model.codes() == set()


@pytest.mark.parametrize("method", METHODS)
def test_a_layers_experts_share_one_format(method):
    odd = [f"{LAYER}.{name}" for name in EXPERTS[-3:]]
    assert Model(method, EXPERTS, plain=odd, excluded=odd).codes() == {"fused-format-mismatch"}


def test_experts_input_scales_may_differ_but_not_wildly():
    model = Model("modelopt", EXPERTS)
    model.arrays[f"{LAYER}.mlp.experts.1.down_proj.input_scale"] *= 300
    for factor, expected in ((5, set()), (20, {"fused-scale-mismatch"})):
        for role in ("gate", "up"):
            model.arrays[f"{LAYER}.mlp.experts.1.{role}_proj.input_scale"] *= factor
        assert model.codes() == expected


def test_stacked_gate_and_up_are_compared_expert_by_expert():
    model = Model("modelopt", ATTENTION, depth=1)
    for role in ("gate", "up"):
        parts = stored("modelopt", "", model.original["lm_head.weight"])
        for key, value in parts.items():
            name = f"{LAYER}.mlp.experts.{role}_proj{key.replace('.', '_')}".removesuffix("_weight")
            model.arrays[name] = torch.stack([value] * 3).squeeze(1)
    assert model.codes() == set()
    model.arrays[f"{LAYER}.mlp.experts.up_proj_weight_scale_2"][2] *= 2
    assert model.codes() == {"fused-scale-mismatch"}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layer", ["mlp.gate", "router.proj", "eh_proj", "mlp.shared_expert_gate"])
def test_what_engines_never_quantize_needs_no_exclusion_and_must_stay(method, layer):
    assert Model(method, [*EXPERTS[:3], layer], plain=[layer], depth=1).codes() == set()
    assert Model(method, [*EXPERTS[:3], layer], depth=1).findings() == [
        ("must-stay-unquantized", f"{LAYER}.{layer}.weight")
    ]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "module", ["mtp.fc", f"{LAYER}.linear_attn.in_proj_ba", "visual.merger.mlp.0"]
)
def test_a_plain_linear_layer_of_any_kind_must_be_excluded(method, module):
    model = Model(method)
    model.add(module, quantized=False)
    assert model.findings() == [("config-mismatch", f"{module}.weight")]


@pytest.mark.parametrize(
    ("model_type", "method", "is_sound"),
    [("kimi_k25", CT, True), ("kimi_k25", "modelopt", False), ("qwen3_5", CT, False)],
)
def test_an_unlisted_tower(model_type, method, is_sound):
    model = Model(method, model_type=model_type)
    model.add("vision_tower.blocks.0.wqkv", quantized=False)
    assert (model.codes() == set()) == is_sound


@pytest.mark.parametrize(
    ("method", "right", "wrong"),
    [
        ("fp8", "weight_scale_inv", "weight_scale"),
        (CT, "input_global_scale", "input_scale"),
        ("modelopt", "input_scale", "input_global_scale"),
    ],
)
def test_a_scale_under_a_name_that_the_loader_skips(method, right, wrong):
    model, module = Model(method), f"{LAYER}.mlp.down_proj"
    model.arrays[f"{module}.{wrong}"] = model.arrays.pop(f"{module}.{right}")
    assert ("scale-name", f"{module}.weight") in model.findings()


@pytest.mark.parametrize("member", ["input_quantizer._amax", "weight_observer.min_val", "_amax"])
def test_a_stray_buffer(member):
    model = Model("modelopt")
    model.arrays[f"{LAYER}.mlp.up_proj.bias"] = torch.ones(64)
    model.arrays[name := f"{LAYER}.mlp.up_proj.{member}"] = torch.ones(1)
    assert model.findings() == [("stray-tensor", name)]


def test_declared_kv_scales_that_are_absent_warn():
    model = Model("modelopt")
    model.settings["kv_cache_quant_algo"] = "FP8"
    assert model.findings(severity="warning") == [("missing-scale", None)]
    model.arrays[f"{LAYER}.self_attn.k_proj.k_scale"] = torch.ones(1)
    assert {code for code, _ in model.findings(severity="warning")} == {"missing-scale"}
    for name in (f"model.layers.{n}.self_attn.{k}_proj.{k}_scale" for n in "01" for k in "kv"):
        model.arrays[name] = torch.ones(1)
    assert model.findings(severity="warning") == []


def test_an_engine_adds_what_only_it_refuses():
    model = Model(CT)
    model.remove("input_global_scale")
    model.settings["config_groups"]["group_0"]["input_activations"] = None
    assert model.codes() == model.codes("--engine", "vllm") == set()
    assert model.codes("--engine", "trtllm") == {"engine-refusal"}
    assert "Did you mean 'vllm'" in error("lint", "m", "--engine", "vlm")
    Path("fpq.toml").write_text('[lint]\nengine = "trtllm"')
    assert model.codes() == {"engine-refusal"}


def test_sglang_needs_the_fused_names_among_the_targets():
    model = Model(CT)
    group = {"weights": NVFP4, "input_activations": NVFP4 | {"dynamic": "local"}}
    model.settings["config_groups"] = {"a": group | {"targets": ["re:.*\\.(.|gate|up|down)_proj"]}}
    assert model.codes("--engine", "vllm") == set()
    assert model.codes("--engine", "sglang") == {"config-mismatch"}
    model.settings["config_groups"]["a"]["targets"].append("re:.*(qkv|gate_up)_proj")
    assert model.codes("--engine", "sglang") == set()
