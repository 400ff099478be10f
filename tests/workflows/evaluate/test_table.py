"""Several checkpoints, methods and KV caches in one run."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import fpqcli
from support import oracle
from support.cli import codes, error, fpq, report
from support.models import language_model, save_language_model, write_text
from support.quality import IDS, evaluated, log_probabilities


@pytest.fixture(autouse=True)
def model():
    save_language_model(model := language_model(), "m")
    write_text("text.txt", 400)
    return model


def test_several_checkpoints_have_the_rows_that_each_has_alone():
    fpq("quantize", "m", "--format", "nvfp4", "-o", "ours")
    fpq("quantize", "m", "--format", "nvfp4", "--tensor", "*", "--method", "nearest", "-o", "b")
    found = report("eval", "ours", "b", "--reference", "m", *IDS, "--max", "kl_mean@b=0", status=1)
    for row, name, method in zip(
        found["models"], ("ours", "b"), ("search", "nearest"), strict=True
    ):
        alone = evaluated(name, "--reference", "m")["stored"]
        assert row == alone | {"variant": name, "passed": name == "ours"}
        assert (row["method"], row["kv_cache"]) == (method, None)
        assert row["model_bytes"] == Path(name, "model.safetensors").stat().st_size
    (pair,) = found["comparisons"]
    assert pair["kl_difference"] == pytest.approx(
        np.subtract(*(r["kl_mean"] for r in found["models"]))
    )
    assert len(fpqcli.evaluate(["ours", Path("b")], reference="m", tokens="ids.npy").models) == 2
    assert "named twice" in error("eval", "ours", "./ours", "--reference", "m", *IDS)
    assert "--reference" in error("eval", "m", "ours", *IDS)


def test_several_methods_are_compared_and_every_row_says_what_was_run():
    flags = "m", "--format", "nvfp4", "--calibrate", "text.txt"
    found = evaluated(*flags, "--method", "nearest,search,gptq", "--max", "kl_mean@nvfp4+gptq=9")
    assert list(found) == ["nvfp4+nearest", "nvfp4+search", "nvfp4+gptq"]
    assert [row["method"] for row in found.values()] == ["nearest", "search", "gptq"]
    assert found["nvfp4+gptq"] == evaluated(*flags)["nvfp4"] | {
        "variant": "nvfp4+gptq",
        "passed": True,
    }
    fpq("quantize", *flags, "-o", "q")
    size = Path("q/model.safetensors").stat().st_size
    assert found["nvfp4+gptq"]["model_bytes"] == pytest.approx(size, rel=0.01)
    screen = fpq("eval", "q", "--reference", *flags[:3], *IDS, "--kv-cache", "fp8").stdout
    assert "stored   weights, inputs, fp8 KV  gptq" in screen
    assert "nvfp4    weights, inputs, fp8 KV  nearest" in screen
    assert "only `fpq eval` compares" in error(
        "quantize", *flags, "--method", "search,gptq", "-o", "r"
    )


@pytest.mark.parametrize("fmt", ["fp8", "nvfp4"])
@pytest.mark.parametrize("calibration", [(), ("--calibrate", "text.txt")])
def test_the_kv_cache_alone_has_its_kl_by_position(fmt, calibration, model, ids):
    ranges = {}

    class Cache:
        def update(self, keys, values, number, *_, **__):
            return [self.stored((number, n), x) for n, x in enumerate((keys, values))]

        def stored(self, key, x):
            if x.shape[1:3] == (1, 48):
                ranges[key] = max(ranges.get(key, 0), float(x.abs().max()))
                return x
            if fmt == "fp8":
                scale = ranges.get(key, 448) / 448
                return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            blocks = oracle.quantized_blocks(x.flatten(0, 2), fmt, ranges.get(key, 2688))
            return torch.tensor(np.concatenate([q for _, q, _, _ in blocks])).view(x.shape).float()

    exact = log_probabilities(model, ids)
    for block in model.model.layers:
        block.self_attn.register_forward_pre_hook(
            lambda _, a, k: (a, k | {"cache": Cache()}), with_kwargs=True
        )
    if calibration:
        log_probabilities(model, write_text("text.txt", 384).view(8, 48).numpy())
    kl = (exact.exp() * (exact - log_probabilities(model, ids))).sum(-1)
    found = report("eval", "m", *IDS, "--format", "bfloat16", "--kv-cache", fmt, *calibration)
    (row,) = found["models"]
    assert (row["variant"], row["kv_cache"], row["bits_per_element"]) == ("bfloat16", fmt, 16)
    assert [(r["first"], r["last"]) for r in found["positions"]] == [(0, 7), (8, 15), (16, 23)]
    expected = [float(part.mean()) for part in kl.split(8, 1)]
    assert [r["kl_mean"] for r in found["positions"]] == pytest.approx(expected, rel=0.03)


def test_judging_by_the_calibrations_text_warns():
    flags = "--format", "nvfp4", "--calibrate", "text.txt"
    write_text("other.txt", 401)
    fpq("quantize", "m", *flags, "-o", "q")
    assert "text.txt" not in Path("q/config.json").read_text()
    assert (
        json.loads(Path("q/config.json").read_text())["fpq_export"]["calibration"]["tokens"] == 384
    )
    for run in (("m", *flags), ("q", "--reference", "m")):
        assert "calibration-text" in codes(report("eval", *run, "--text", "text.txt", "--steps", 3))
        assert "calibration-text" not in codes(report("eval", *run, "--text", "other.txt"))


def write_gguf(model, path, type_of):
    """Writes a Llama with llama.cpp's names and order of rows, and leaves it as it decodes."""
    import gguf

    writer, names = (
        gguf.GGUFWriter(path, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2),
    )
    writer.add_head_count(2), writer.add_head_count_kv(1)
    for name, weight in model.float().named_parameters():
        rows = np.arange(len(weight))
        if "q_proj" in name or "k_proj" in name:
            rows = rows.reshape(-1, 2, 16).swapaxes(1, 2).ravel()
        kind = gguf.GGMLQuantizationType[type_of(name) if weight.dim() == 2 else "F32"]
        stored = gguf.quantize(weight.detach().numpy()[rows], kind)
        weight.data[rows] = torch.tensor(gguf.dequantize(stored, kind))
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


def test_a_gguf_runs_with_ggmls_other_types_and_as_each_back_end_runs_it(model, ids):
    exact = log_probabilities(model, ids)
    write_gguf(
        model,
        "a.gguf",
        lambda name: "Q8_0" if "embed" in name else "MXFP4" if "mlp" in name else "Q4_1",
    )
    kl = float((exact.exp() * (exact - log_probabilities(model, ids))).sum(-1).mean())
    run = "eval", "a.gguf", "--reference", "m", *IDS
    found = report(*run, "--max", f"kl_mean={kl * 1.01}")
    on_cpu, on_blackwell = found["models"]
    assert on_cpu["kl_mean"] == pytest.approx(kl, rel=1e-3)
    assert (on_cpu["weight_only"], on_blackwell["weight_only"]) == (True, False)
    assert on_blackwell["kl_mean"] > 1.1 * kl
    assert "stored+blackwell, which no limit names" in found["not_checked"]
    fpq(*run, "--max", f"kl_mean@stored+blackwell={kl * 1.01}", status=1)
    assert list(evaluated(*run[1:4], "--weight-only")) == ["stored"]
