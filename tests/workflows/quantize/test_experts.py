"""Stacked experts are written as engines load them, and quantized checkpoints are decoded."""

import json
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from fpq_kernels import fake_quantize
from support.cli import codes, error, fpq, report, rows, saved
from support.models import saved_architecture, write_text
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
QUANTIZE = ("quantize", "model", "--output", "out", "--force", "--method", "nearest")


def load(folder, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.bfloat16, **options
    )
    assert not any(info.values()), info
    return model


@torch.no_grad()
def logits(model):
    return model(torch.arange(24)[None]).logits.float()


def loading_engines(document):
    engines = [verdict["engine"] for verdict in document["engines"] if verdict["loads"]]
    linted = report("lint", "out", "--reference", "model", *(f"--engine={e}" for e in engines))
    assert [finding for finding in linted["findings"] if finding["severity"] != "info"] == []
    return engines


def round_experts(model, kind):
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            inputs_first = kind in ("gpt_oss", "llama4_text")
            for matrix in weight.data:
                matrix.copy_(fake_quantize(matrix, "mxfp4", columnwise=inputs_first))
            assert "experts" in name
    return model


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "qwen3_moe", "granitemoe"])
def test_transformers_gets_each_expert_back_in_its_place(kind):
    model = saved_architecture(kind, num_hidden_layers=1)
    stacks = "*put_linear.weight" if kind == "granitemoe" else "*.experts.*_proj"
    written = report(*QUANTIZE, "--format", "mxfp4", "--tensor", stacks)
    assert len(written["tensors"]) == 4 * 3
    expected = logits(round_experts(model, kind))
    assert ("transformers" in loading_engines(written)) == (kind != "granitemoe")
    if kind == "gpt_oss":  # Unless it is told to decode them, transformers downloads a kernel.
        decoding = transformers.Mxfp4Config(dequantize=True)
        assert torch.equal(logits(load("out", quantization_config=decoding)), expected)
    elif kind != "granitemoe":
        assert (logits(load("out")) - expected).norm() < 0.02 * expected.norm()
    fpq("quantize", "out", "--requantize", "--format", "bfloat16", "--output", "plain")
    assert "quantization_config" not in Path("plain/config.json").read_text()
    assert torch.equal(logits(load("plain")), expected)


@pytest.mark.exhaustive
def test_transformers_does_not_load_granites_split_experts_as_the_summary_says():
    saved_architecture("granitemoe", num_hidden_layers=1)
    assert "experts-need-engine" in codes(report(*QUANTIZE, "--format", "mxfp4"))
    with pytest.raises((AssertionError, RuntimeError)):
        load("out")


def test_llama_4_keeps_its_experts_when_they_stay_in_high_precision():
    model = saved_architecture("llama4_text", num_hidden_layers=1)
    written = report(*QUANTIZE, "--format", "mxfp8", "--tensor", "*self_attn*")
    assert "transformers" in loading_engines(written)
    expert = load("out").model.layers[0].feed_forward.experts[2]
    assert expert.up_proj.weight.equal(
        model.model.layers[0].feed_forward.experts.gate_up_proj[2, :, 192:].T
    )

    arrays = {k: v for k, v in load_file("out/model.safetensors").items() if ".experts." not in k}
    stacks = {k: v for k, v in load_file("model/model.safetensors").items() if ".experts." in k}
    saved("out/model.safetensors", arrays | stacks)
    assert "engine-refusal" in codes(report("lint", "out", "--engine", "transformers", status=1))


def test_gpt_oss_takes_mxfp4_for_all_its_experts_or_for_none():
    saved_architecture("gpt_oss")
    assert "only as mxfp4" in str(report(*QUANTIZE, "--format", "nvfp4")["findings"])
    assert "every block" in error(*QUANTIZE, "--format", "mxfp4", "--exclude", "*layers.1.*")
    assert all("experts" in name for name in rows(*QUANTIZE, "--format", "mxfp4"))


def test_a_plan_names_the_stacks_and_is_written_by_expert():
    saved_architecture("llama4_text")
    write_text("text.txt", 100)
    fpq("capture", "model", "--text", "text.txt", "--output", "dump")
    plan = rows(
        "plan", "model", "--dump", "dump", "--bits", 7, "--method=search", "--output=p.toml"
    )
    named = {rule["match"] for rule in tomllib.loads(Path("p.toml").read_text())["rule"]}
    assert "model.layers.1.feed_forward.experts.gate_up_proj" in named
    written = report(*QUANTIZE, "--config", "p.toml", "--dump", "dump")
    assert {r["name"]: r["format"] for r in written["tensors"]} == {
        n: r["format"] for n, r in plan.items()
    }
    assert "vllm" in loading_engines(written)


def test_a_stack_of_an_unknown_model_stays_and_is_warned_of():
    tensors = {"mlp.experts.gate_up_proj": gaussian(2, 64, 32), "fc.weight": gaussian(32, 32)}
    saved("model/model.safetensors", tensors)
    assert "left-unquantized" in codes(report(*QUANTIZE, "--format", "nvfp4"))


def test_an_fp8_checkpoint_is_requantized_from_its_decoded_values():
    weight, scales = gaussian(256, 256).to(torch.float8_e4m3fn), gaussian(2, 2, seed=1).exp()
    norm = gaussian(256).bfloat16()
    arrays = {"fc.weight": weight, "fc.weight_scale_inv": scales, "norm.weight": norm}
    saved("fp8/model.safetensors", arrays | {"fc.input_scale": torch.ones(1)})
    old = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    Path("fp8/config.json").write_text(json.dumps({"model_type": "x", "quantization_config": old}))
    Path("fp8/hf_quant_config.json").write_text("{}")
    assert "--requantize" in error("quantize", "fp8", "--format", "nvfp4", "--output", "a")

    fpq("quantize", "fp8", "--requantize", "--format", "bfloat16", "--output", "model")
    values = weight.float().numpy() * np.kron(scales.numpy(), np.ones((128, 128), np.float32))
    found = load_file("model/model.safetensors")
    assert found.keys() == {"fc.weight", "norm.weight"}
    assert np.array_equal(found["fc.weight"].float(), values.astype(ml_dtypes.bfloat16).astype("f"))
    assert json.loads(Path("model/config.json").read_text()) == {"model_type": "x"}
    assert not Path("model/hf_quant_config.json").exists()

    fpq(
        "quantize",
        "fp8",
        "--requantize",
        "--format",
        "nvfp4",
        "--method",
        "nearest",
        "--output",
        "a",
    )
    fpq(*QUANTIZE, "--format", "nvfp4")
    for name in ("model.safetensors", "config.json"):
        assert Path("a", name).read_bytes() == Path("out", name).read_bytes()


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_size_and_inspect_give_the_bytes_that_quantize_writes(kind):
    saved_architecture(kind, num_hidden_layers=1)
    written = report("inspect", "model")["written"]
    written += report("size", "model", "--format", "mxfp4,nvfp4:rht")["written"]
    assert [row["format"] for row in written] == ["mxfp8", "nvfp4", "mxfp4"]
    for row in written:
        fpq(*QUANTIZE, "--format", row["format"])
        assert row["model_bytes"] == Path("out/model.safetensors").stat().st_size
    assert "`fpq quantize` writes" in fpq("size", "model").stdout


def test_the_written_size_of_thousands_of_experts_is_close():
    names = (
        f"mlp.experts.{n}.{role}_proj.weight" for n in range(700) for role in ("gate", "up", "down")
    )
    saved("model/model.safetensors", dict.fromkeys(names, torch.ones(32, 64)))
    (row,) = report("size", "model", "--format", "mxfp8")["written"]
    written = report(*QUANTIZE, "--format", "mxfp8")["model_bytes"]
    assert row["model_bytes"] == pytest.approx(written, rel=0.005)


def test_an_awq_export_decodes_to_the_layers_that_its_input_factors_make(conformance):
    source = conformance / "checkpoints/modelopt-nvfp4-awq"
    fpq("quantize", source, "--requantize", "--format", "float32", "--output", "out")
    stored, found = load_file(source / "model.safetensors"), load_file("out/model.safetensors")
    factors = {k.removesuffix("pre_quant_scale"): v for k, v in stored.items() if "pre_quant" in k}
    assert factors
    for module, factor in factors.items():
        packed = stored[f"{module}weight"].numpy()
        nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
        values = torch.tensor(nibbles.view(ml_dtypes.float4_e2m1fn).astype("f"))
        scales = stored[f"{module}weight_scale"].float() * stored[f"{module}weight_scale_2"]
        expected = values * scales.repeat_interleave(16, 1) * factor
        torch.testing.assert_close(found[f"{module}weight"], expected, rtol=1e-5, atol=0)
