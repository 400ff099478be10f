"""`config-mismatch`, for each exporter that writes a configuration."""

import json

import pytest
import torch

from fpqcli.engines.patterns import INTENDED, Patterns, Syntax
from support.exports import DOWN

EXCLUSIONS = {
    "ct-nvfp4": "ignore",
    "ct-mxfp8": "ignore",
    "ct-fp8-block": "ignore",
    "modelopt-nvfp4": "ignore",
    "modelopt-mxfp8": "ignore",
    "quark-nvfp4": "exclude",
    "deepseek-fp8": "modules_to_not_convert",
}
with_exclusions = pytest.mark.parametrize("layout", EXCLUSIONS)


def exclude(export, pattern):
    export.config["quantization_config"].setdefault(EXCLUSIONS[export.layout], []).append(pattern)
    if (separate := export.path / "hf_quant_config.json").exists():
        document = json.loads(separate.read_text())
        document["quantization"]["exclude_modules"].append(pattern)
        separate.write_text(json.dumps(document))


def leave_in_bf16(export):
    export.arrays |= {name: None for name in export.arrays if name.startswith(DOWN)}
    export.arrays[f"{DOWN}.weight"] = torch.ones(96, 192, dtype=torch.bfloat16)


def mismatches(findings):
    return [f for f in findings if f["code"] == "config-mismatch"]


@with_exclusions
def test_a_bf16_layer_must_be_excluded(export):
    leave_in_bf16(export)
    assert f"Add it to `{EXCLUSIONS[export.layout]}`" in export.only_error("config-mismatch")
    exclude(export, DOWN)
    assert mismatches(export.lint(status=0)) == []


@with_exclusions
def test_a_quantized_layer_must_not_be(export):
    patterns = {"ct": r"re:.*\.0\.mlp\.down", "modelopt": "*.0.mlp.down*"}
    exclude(export, patterns.get(export.layout.partition("-")[0], DOWN))
    assert "excludes it" in export.only_error("config-mismatch")


@with_exclusions
def test_an_exclusion_that_matches_nothing(export):
    exclude(export, "model.layers.0.mlp.dwon_proj")
    (found,) = mismatches(export.lint(status=0))
    assert found["severity"] == "warning"
    assert "'model.layers.0.mlp.dwon_proj', which matches no layer" in found["message"]


@with_exclusions
def test_a_tied_head_may_be_excluded(export):
    export.arrays["lm_head.weight"] = None
    assert mismatches(export.lint(status=0)) == []


@with_exclusions
def test_a_lost_configuration(export):
    del export.config["quantization_config"]
    (export.path / "hf_quant_config.json").unlink(missing_ok=True)
    (found,) = export.errors()
    assert "config.json says nothing of quantization" in found["message"]


@pytest.mark.parametrize("layout", ["modelopt-nvfp4"])
def test_each_of_modelopts_two_files_is_held_to_the_tensors(export):
    leave_in_bf16(export)
    export.config["quantization_config"]["ignore"].append(DOWN)
    assert "hf_quant_config.json says NVFP4" in export.only_error("config-mismatch")


@pytest.mark.parametrize("layout", ["modelopt-nvfp4"])
def test_another_format_or_block_size(export):
    export.config["quantization_config"]["group_size"] = 32
    assert {"blocks of 16, but config.json says 32" in f["message"] for f in export.errors()} == {
        True
    }
    export.config["quantization_config"]["quant_algo"] = "MXFP8"
    found = export.errors()
    assert len(found) == 14
    assert all("it is nvfp4, but config.json says MXFP8" in f["message"] for f in found)


@pytest.mark.parametrize("layout", ["ct-nvfp4"])
def test_targets_bind_before_the_class_and_a_bad_expression_is_named(export):
    groups = export.config["quantization_config"]["config_groups"]
    groups["other"] = {"targets": [DOWN], "weights": {"num_bits": 8, "type": "float"}}
    assert "says 8-bit fp8" in export.only_error("config-mismatch")
    groups["other"]["targets"] = ["re:(unclosed"]
    assert "no regular expression" in export.errors()[0]["message"]
    groups["group_0"]["targets"], groups["other"]["targets"] = ["re:.*self_attn"], []
    assert sum("gives it no scheme" in f["message"] for f in export.errors()) == 6


@pytest.mark.parametrize("layout", ["ct-nvfp4"])
def test_a_matrix_that_may_not_be_a_linear_layer_only_warns(export):
    export.arrays["model.relative_bias.weight"] = torch.ones(8, 8)
    (found,) = mismatches(export.lint(status=0))
    assert "if it is a linear layer" in found["message"]


@pytest.mark.parametrize("layout", ["comfy-mxfp8", "comfy-nvfp4", "modelopt-nvfp4-swizzled"])
def test_comfyuis_marks(export):
    mark = export.arrays.get(f"{DOWN}.comfy_quant")
    leave_in_bf16(export)
    export.arrays[f"{DOWN}.comfy_quant"] = mark
    assert {(f["code"], f["name"]) for f in export.errors()} == {("config-mismatch", export.name)}


@pytest.mark.parametrize("layout", ["gpt-oss-mxfp4", "mlx-nvfp4-moe"])
def test_experts_that_are_not_quantized_after_all(export):
    export["codes"] = export["scales"] = export["tensor_scale"] = None
    export.arrays[export.name] = torch.ones(4, 96, 96, dtype=torch.bfloat16)
    assert {f["code"] for f in export.errors()} - {"fused-format-mismatch"} == {"config-mismatch"}


@pytest.mark.parametrize("layout", ["ct-nvfp4", "modelopt-nvfp4", "quark-nvfp4", "gpt-oss-mxfp4"])
@pytest.mark.parametrize(
    "junk", [None, 7, "x", [None, [], {}], {"a": [1], "weights": {"type": {}}}]
)
def test_a_configuration_may_hold_anything(export, junk):
    settings = export.config["quantization_config"]
    for key in [key for key in settings if key != "quant_method"]:
        export.config["quantization_config"] = settings | {key: junk}
        assert export.lint(status=None)


@pytest.mark.parametrize(
    ("pattern", "nested", "module", "expected"),
    [
        ("mlp.gate", True, "model.layers.3.mlp.gate", True),
        ("mlp.gate", True, "model.layers.3.mlp.gate_proj", False),
        ("mlp.gate", False, "model.layers.3.mlp.gate", False),
        ("model.layers.1", True, "model.layers.1.mlp.up_proj", True),
        ("model.layers.1", True, "model.layers.11.mlp.up_proj", False),
        ("model.layers.*.self_attn", True, "model.layers.0.self_attn.q_proj", True),
        ("model.visual.blocks.0.qkv", False, "visual.blocks.0.qkv", True),
        ("model.language_model.layers.0.w", False, "language_model.model.layers.0.w", True),
        ("re:model.visual.*", False, "visual.blocks.0.qkv", True),
        ("model.language_model.layers.0.mlp*", True, "language_model.model.layers.0.mlp.w", True),
        ("model.layers.0.mlp.w", True, "mtp.layers.0.mlp.w", False),
        ("model.layers.0.mlp.w", True, "thinker.model.layers.0.mlp.w", True),
        ("model.experts.1.*", False, "model.experts.11.w", False),
        ("re:.*gate$", False, "model.layers.0.mlp.gate_proj", False),
    ],
)
def test_patterns(pattern, nested, module, expected):
    patterns = Patterns([pattern], INTENDED if nested else Syntax.REGEX | Syntax.GLOB)
    assert bool(patterns.matching(module)) == expected
    assert list(patterns.idle) == [pattern] * (not expected)


@pytest.mark.parametrize(
    ("layout", "other", "words"),
    [
        ("modelopt-nvfp4", "ct-nvfp4", "is for `weight_packed`"),
        ("ct-nvfp4", "modelopt-nvfp4", "is for `weight`"),
        ("ct-mxfp4", "quark-mxfp4", "is for `weight`"),
        ("ct-fp8-channel", "ct-fp8-block", "a scale for each 128x128"),
        ("ct-fp8-channel", "deepseek-fp8", "a scale for each 128x128"),
        ("ct-fp8-tensor", "ct-fp8-channel", "a scale for each row"),
        ("modelopt-fp8-channel", "modelopt-fp8", "a scale for each tensor"),
        ("modelopt-nvfp4", "deepseek-fp8", "it is nvfp4, but config.json says fp8"),
    ],
)
def test_another_exports_configuration(export, conformance, other, words):
    (export.path / "hf_quant_config.json").unlink(missing_ok=True)
    export.config = json.loads((conformance / "checkpoints" / other / "config.json").read_text())
    assert [words in f["message"] for f in export.errors()] == [True] * 14


@pytest.mark.parametrize("layout", ["ct-nvfp4"])
def test_a_scheme_for_embeddings(export):
    name, weights = "model.embed_tokens.weight", {"num_bits": 8, "type": "float"}
    groups = export.config["quantization_config"]["config_groups"]
    groups["other"] = {"targets": ["Embedding"], "weights": weights | {"strategy": "channel"}}
    export.only_error("config-mismatch", name=name)
    export.arrays[name] = export.arrays[name].to(torch.float8_e4m3fn)
    export.arrays[f"{name}_scale"] = torch.ones(64, 1)
    assert mismatches(export.lint(status=0)) == []
