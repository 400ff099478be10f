"""`--calibrate`, `--method gptq` and `--kv-cache`."""

import shutil
import weakref
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fpqcli
from fpq_kernels import fake_quantize
from fpq_kernels.internal import parse_format
from fpqcli.models import job, moments
from fpqcli.models.moments import InputMoments
from fpqcli.models.streaming.observing import Observation
from fpqcli.models.streaming.rounding import from_bytes
from fpqcli.quantizing.methods.gptq import METHOD, gptq
from fpqcli.quantizing.saved_work import SavedWork
from support.cli import codes, error, fpq, report
from support.models import language_model, save_language_model, saved_architecture, write_text
from support.quality import evaluated
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
ELEMENTS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
GPTQ = "quantize", "m", "--format", "nvfp4", "--method", "gptq", "--calibrate", "text.txt"


def saved_model(kind="llama", tokens=768, **settings):
    save_language_model(model := language_model(kind, **settings), "m")
    np.save("ids.npy", np.random.default_rng(0).integers(0, 64, (8, 48)))
    return model.float(), write_text("text.txt", tokens).view(-1, min(48, tokens))


def moments_of(matrix):
    return InputMoments(True, panels=[matrix[n : n + 256, n:] for n in range(0, len(matrix), 256)])


def textbook_gptq(weight, second_moments, scales, grid, order):
    """Optimal brain quantization in fp64, one column at a time, under given scales."""
    weight, result = weight.double().clone(), torch.empty_like(weight).double()
    second_moments = second_moments + 0.1 * second_moments.diagonal().diag()
    damping = 0.01 * second_moments.diagonal().mean() * torch.eye(len(second_moments))
    inverse = torch.linalg.inv((second_moments + damping).double())
    for column in order:
        options = scales[:, column, None] * grid
        result[:, column] = options.gather(
            1, (options - weight[:, column, None]).abs().argmin(1, True)
        )[:, 0]
        weight -= torch.outer(
            weight[:, column] - result[:, column], inverse[column] / inverse[column, column]
        )
        inverse -= torch.outer(inverse[:, column], inverse[column] / inverse[column, column])
    return result


@pytest.mark.parametrize(
    "name", ["nvfp4:search", "mxfp4:search", "mxfp8", "mxfp8:e5m2", "mxfp6", "mxfp6:e3m2"]
)
def test_the_solver_is_the_textbooks_and_beats_rounding_to_nearest(name):
    fmt, weight = parse_format(name), gaussian(24, 160)
    x = (
        gaussian(512, 160, seed=1)
        @ (torch.eye(160) + 0.3 * gaussian(160, 160, seed=2))
        * torch.rand(160, generator=torch.Generator().manual_seed(0))
    )
    amax, size = float(weight.abs().max()), fmt.block_cols
    data, scale_bytes, *_ = gptq(weight, moments_of(x.T @ x), fmt, amax)
    found, scale_bytes = (
        from_bytes(fmt, data, scale_bytes, amax, "cpu").double(),
        torch.tensor(scale_bytes),
    )

    scales = scale_bytes.view(getattr(torch, fmt.scale_dtype)).double() * (
        amax / 1536 if size == 16 else 1
    )
    every_code = np.arange(1 << (fmt.element.bits - 1), dtype=np.uint8)
    sizes = torch.tensor(every_code.view(ELEMENTS[fmt.element.name]).astype(np.float32))
    sizes = sizes[sizes.isfinite()]
    activity = x.square().sum(0)
    order = sorted(
        range(160), key=lambda c: (-activity.view(-1, size)[c // size].max(), -activity[c])
    )
    grid = torch.cat([sizes.double(), -sizes.double()])
    expected = textbook_gptq(weight, x.T @ x, scales.repeat_interleave(size, 1), grid, order)
    assert torch.isclose(found, expected, rtol=1e-5).double().mean() > 0.97
    nearest = fake_quantize(weight, name.removesuffix(":search")).double()
    assert ((found - weight) @ x.double().T).norm() < 0.85 * (
        (nearest - weight) @ x.double().T
    ).norm()


def test_gptq_is_better_than_nearest_passes_lint_and_is_what_eval_simulates():
    saved_model()
    assert codes(report(*GPTQ, "--output", "q")) == []
    assert report("lint", "q", "--reference", "m", "--engine", "vllm")["passed"]
    calibrating = "--format", "nvfp4", "--calibrate", "text.txt"
    found = evaluated("q", "--reference", "m", *calibrating, "--method", "gptq")
    assert found["stored"]["kl_mean"] == pytest.approx(found["nvfp4"]["kl_mean"], rel=0.03)
    assert (
        found["stored"]["kl_mean"]
        < 0.9 * evaluated("m", *calibrating, "--method", "nearest")["nvfp4"]["kl_mean"]
    )
    assert sorted(path.name for path in Path().glob(".*")) == [".git"]


def test_smoothing_shrinks_a_loud_channel_and_only_its_norms_may_differ():
    model = language_model("llama")
    model.model.layers[1].input_layernorm.weight.data[5] = 40
    save_language_model(model, "m")
    tokens, seen = write_text("text.txt", 768).view(-1, 48), []
    layer = model.float().requires_grad_(False).model.layers[1].self_attn.q_proj
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(tokens)
    fpq(*GPTQ, "--output", "q")
    old, new = (load_file(f"{folder}/model.safetensors") for folder in "mq")
    norm = "model.layers.1.input_layernorm.weight"
    shrunk = new[norm].float() / old[norm].float()
    assert shrunk[5] < 0.5 < shrunk.median()
    assert 2688 / new["model.layers.1.self_attn.q_proj.input_global_scale"] == pytest.approx(
        float((seen[0] * shrunk).abs().max()), rel=1e-4
    )
    assert (
        min(
            row["sqnr_db"]
            for row in report("stats", "q", "--reference", "m")["tensors"]
            if row["sqnr_db"]
        )
        > 12
    )
    assert fpqcli.lint("q", reference="m")
    fpq("quantize", "q", "--requantize", "--format", "bfloat16", "--output", "plain")
    plain = load_file("plain/model.safetensors")
    name = "model.layers.1.self_attn.q_proj.weight"
    assert torch.equal(plain[norm], new[norm])
    assert (plain[name] * shrunk - old[name]).norm() < 0.25 * old[name].norm()
    for name in (norm, "model.norm.weight"):
        save_file(new | {name: new[name] * 2}, "q/model.safetensors")
        assert not fpqcli.lint("q", reference="m")


def test_input_and_cache_scales_are_those_of_the_models_own_activations():
    model, tokens = saved_model()
    seen = {}
    for name in ("mlp.down_proj", "self_attn.v_proj"):
        layer = model.model.layers[1].get_submodule(name)
        layer.register_forward_hook(lambda _, a, y, name=name: seen.update({name: (a[0], y)}))
    model.requires_grad_(False)(tokens)
    fpqcli.quantize("m", formats="nvfp4", calibrate="text.txt", kv_cache="fp8", output="q")
    arrays = {
        name.removeprefix("model.layers.1."): a
        for name, a in load_file("q/model.safetensors").items()
    }
    assert 2688 / arrays["mlp.down_proj.input_global_scale"] == pytest.approx(
        float(seen["mlp.down_proj"][0].abs().max()), rel=1e-4
    )
    assert 448 * arrays["self_attn.v_scale"] == pytest.approx(
        float(seen["self_attn.v_proj"][1].abs().max()), rel=1e-4
    )
    assert fpqcli.lint("q", engines="vllm").passed


def test_experts_with_few_tokens_and_singular_moments_fall_back_to_the_search():
    saved_model("qwen3_moe", 48, num_experts=8, num_experts_per_tok=1, moe_intermediate_size=32)
    found = report(*GPTQ, "--output", "q")["findings"]
    fallen = {finding["name"] for finding in found if finding["code"] == "gptq-fallback"}
    assert len(fallen) >= 3 * 14
    assert all(".experts." in name for name in fallen)
    assert evaluated("q", "--reference", "m")["stored"]["kl_mean"] < 0.5

    (idle := moments.InputMoments(True)).add(torch.zeros(64, 32))
    assert (
        "singular"
        in METHOD.solve(gaussian(8, 32), idle, parse_format("nvfp4:search"), 8.0).fallback
    )


def test_an_interrupted_run_resumes_and_writes_the_same_bytes(monkeypatch):
    saved_model(num_hidden_layers=3)
    fpq(*GPTQ, "--output", "whole")
    numbers, save = [], SavedWork.save

    def interrupted(self, number, *rest):
        numbers.append(number)
        if numbers == [0, 1]:
            raise KeyboardInterrupt
        save(self, number, *rest)

    monkeypatch.setattr(SavedWork, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fpqcli.quantize("m", formats="nvfp4", method="gptq", calibrate="text.txt", output="q")
    assert not Path("q").exists()
    assert codes(report(*GPTQ, "--output", "q")) == ["resumed"]
    assert numbers == [0, 1, 1, 2]
    assert Path("q/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


@pytest.mark.parametrize("inputs", [("--dump", "dump"), ("--calibrate", "self", "--steps", 8)])
def test_inputs_may_come_from_a_dump_or_from_the_model_itself(inputs):
    saved_model()
    fpq("capture", "m", "--text", "text.txt", "--no-gradients", "--output", "dump")
    flags = "--format", "nvfp4", "--rule", "lm_head.weight=mxfp8"
    fpq("quantize", "m", *flags, "--method", "gptq", "--weight-only", *inputs, "--output", "q")
    found = evaluated("q", "--reference", "m", *flags, "--weight-only")
    assert found["stored"]["kl_mean"] < 0.85 * found["plan"]["kl_mean"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "gptq"], "needs the layers' inputs"),
        (["--kv-cache", "fp8"], "needs --calibrate"),
        (["--kv-cache", "fp4", "--calibrate", "self"], "there is no 'fp4'"),
        (["--calibrate", "self", "--dump", "d"], "not both"),
        (["--calibrate", "absent.txt"], "absent.txt"),
        (["--steps", 3], "Pass --calibrate"),
    ],
)
def test_bad_calibration_names_its_cause(flags, message):
    saved_model()
    assert message in error("quantize", "m", "--format", "nvfp4", *flags, "--output", "q")


def test_only_one_experts_moments_exist_at_a_time(monkeypatch):
    saved_architecture("qwen3_moe", num_experts=16)
    write_text("text.txt", 800)
    alive, counts, add = weakref.WeakValueDictionary(), [], InputMoments.add

    def counting(self, x):
        alive[id(self)] = self
        counts.append(len(alive))
        add(self, x)

    monkeypatch.setattr(InputMoments, "add", counting)
    fpq(
        "quantize",
        "model",
        "--format",
        "nvfp4",
        "--method",
        "gptq",
        "--calibrate",
        "text.txt",
        "-o",
        "q",
    )
    assert (len(counts) > 40, max(counts) <= 4) == (True, True)


@pytest.mark.parametrize(
    ("lack", "message"),
    [("memory", "needs at least"), ("disk", "its disk has"), ("engine", "leave out that --engine")],
)
def test_what_cannot_succeed_is_refused_before_any_block_runs(lack, message, monkeypatch):
    saved_architecture("qwen3_moe")
    write_text("text.txt", 800)
    monkeypatch.setattr(Observation, "blocks", pytest.fail)
    if lack == "memory":
        monkeypatch.setattr(job, "memory_limit", lambda: 10**5)
    elif lack == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5))
    flags = (
        ["--format", "mxfp8", "--weight-only", "--engine", "trtllm"]
        if lack == "engine"
        else ["--format", "nvfp4"]
    )
    assert message in error(
        "quantize", "model", *flags, "--method", "gptq", "--calibrate", "text.txt", "-o", "q"
    )


def test_running_out_of_memory_is_not_blamed_on_the_architecture(monkeypatch):
    saved_architecture("llama")
    write_text("text.txt", 800)
    monkeypatch.setattr(InputMoments, "add", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    flags = "--format", "nvfp4", "--method", "gptq", "--calibrate", "text.txt"
    assert "ran out of memory" in error("quantize", "model", *flags, "-o", "q")
