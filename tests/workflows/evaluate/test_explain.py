"""`--explain`, and the plans that stand on it."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fpqcli.models import sources
from fpqcli.models.streaming import explaining
from support.cli import codes, error, fpq, report
from support.models import ARCHITECTURES, decoded, language_model, save_language_model, write_text
from support.pages import packed
from support.quality import IDS, evaluated, log_probabilities


def total(found, **wanted):
    return sum(r["kl"] for r in found["shares"] if all(v in r[k] for k, v in wanted.items()))


@pytest.mark.parametrize("is_banded", [False, True])
def test_each_share_is_a_slope_of_the_kl_halfway_to_the_quantized_model(
    is_banded, ids, monkeypatch
):
    if is_banded:
        monkeypatch.setattr(sources, "_BAND_ITEMS", 1024)
        monkeypatch.setattr(explaining, "_WAITING_BYTES", 1)
    save_language_model(model := language_model(dtype=torch.float32), "m")
    exact, factors = log_probabilities(model, ids), {}
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, nn.Linear):
            fused = re.sub("[qkv]_proj", "[qkv]_proj", re.sub("gate|up", "(gate|up)", name))
            amax = max(
                float(p.detach().abs().max())
                for n, p in model.named_parameters()
                if re.match(fused, n)
            )

            def forward(x, name=name, weight=layer.weight.data, amax=amax):
                t = [
                    factors.setdefault((name, p), torch.tensor(0.5, requires_grad=True))
                    for p in ("input", "weight")
                ]
                rounded = torch.stack([decoded(rows, "nvfp4") for rows in x]).float()
                return (x + t[0] * (rounded - x).detach()) @ (
                    weight + t[1] * (decoded(weight, "nvfp4", amax).float() - weight)
                ).T

            layer.forward = forward
    (exact.exp() * (exact - model(torch.tensor(ids)).logits.log_softmax(-1))).sum(
        -1
    ).mean().backward()
    found = report("eval", "m", *IDS, "--format", "nvfp4", "--explain")
    shares = {(row["name"], row["part"]): row["kl"] for row in found["shares"]}
    largest = max(shares.values())
    assert shares == pytest.approx(
        {key: float(t.grad) for key, t in factors.items()}, abs=0.03 * largest
    )


@pytest.fixture
def many_ids():
    np.save("ids.npy", np.random.default_rng(0).integers(1, 60, (48, 40)))
    write_text("text.txt", 800)


@pytest.mark.usefixtures("many_ids")
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt2", "falcon"])
def test_the_shares_add_up_and_are_what_each_part_does_alone(kind):
    changes = ARCHITECTURES.get(kind, {}) | ({"num_experts_per_tok": 4} if "moe" in kind else {})
    save_language_model(language_model(kind, initializer_range=0.05, **changes), "m")
    found = report("eval", "m", *IDS, "--format", "nvfp4", "--explain")
    assert total(found) == pytest.approx(found["models"][0]["kl_mean"], rel=0.1)
    alone = evaluated("m", "--format", "nvfp4", "--weight-only")["nvfp4"]["kl_mean"]
    assert total(found, part="weight") == pytest.approx(alone, rel=0.15)


@pytest.mark.usefixtures("many_ids")
def test_a_smoothed_checkpoint_with_a_kv_cache_is_explained_as_its_simulation_is():
    save_language_model(language_model(initializer_range=0.05), "m")
    flags = "--format", "nvfp4", "--calibrate", "text.txt"
    fpq("quantize", "m", *flags, "-o", "q")
    found = report(
        "eval", "q", "--reference", "m", *IDS, *flags, "--kv-cache", "nvfp4", "--explain"
    )
    for row in found["models"]:
        assert total(found, variant=row["variant"]) == pytest.approx(row["kl_mean"], rel=0.15)
    cache = evaluated("m", "--format", "bfloat16", "--kv-cache", "nvfp4")["bfloat16"]["kl_mean"]
    for name in ("stored", "nvfp4"):
        assert total(found, variant=name, part="kv_cache") == pytest.approx(cache, rel=0.25)
    ours, theirs = (
        total(found, variant=n, name="up_proj", part="weight") for n in ("stored", "nvfp4")
    )
    assert ours == pytest.approx(theirs, rel=0.15)


@pytest.mark.usefixtures("many_ids")
def test_the_rules_on_the_screen_spare_what_they_say():
    save_language_model(language_model(initializer_range=0.05), "m")
    run = "eval", "m", *IDS, "--format", "nvfp4"
    screen, found = fpq(*run, "--explain").stdout, report(*run, "--explain")
    assert re.search(r"comes from: \w+ [0-9]+%, \w+ [0-9]+%", screen)
    pasted = shlex.split(screen.split("quantize with:")[1].replace("\\\n", ""))
    spared = evaluated(*run[1:], *pasted)["plan"]["kl_mean"] / found["models"][0]["kl_mean"]
    assert spared == pytest.approx(1 - sum(rule["share"] for rule in found["rules"]), abs=0.06)
    page = packed(*run, "--explain").data
    assert page["map"]["keys"][:3] == ["kl_pct", "weight_kl_pct", "input_kl_pct"]


def test_shares_that_do_not_add_up_are_said_not_to():
    save_language_model(model := language_model(), "m")
    model.model.norm.weight.data *= 2
    save_language_model(model, "other")
    assert "shares-inexact" in codes(report("eval", "other", "--reference", "m", *IDS, "--explain"))


@pytest.mark.usefixtures("many_ids")
@pytest.mark.parametrize("method", [(), ("--method", "nearest", "--weight-only")])
def test_a_plan_from_a_text_predicts_its_kl_and_keeps_to_one(method):
    save_language_model(language_model(initializer_range=0.05), "m")
    text = "--calibrate", "text.txt"
    found = report("plan", "m", *text, *method, "--bits", 7.5, "-o", "plan.toml")
    assert ("method" in Path("plan.toml").read_text()) == bool(method)
    assert {row["format"] for row in found["tensors"]} == {"nvfp4", "mxfp8"}
    fpq("quantize", "m", "--config", "plan.toml", *text, "-o", "q")
    (row,) = report("eval", "q", "--reference", "m", "--text", "text.txt")["models"]
    assert row["method"] == found["method"] == ("nearest" if method else "gptq")
    assert found["predicted_kl"] == pytest.approx(row["kl_mean"], rel=0.2)
    within = report("plan", "m", *text, *method, "--kl", found["predicted_kl"] * 1.001)
    assert [r["format"] for r in within["tensors"]] == [r["format"] for r in found["tensors"]]


def test_a_kl_that_no_plan_reaches_is_refused():
    save_language_model(language_model(), "m")
    write_text("text.txt", 200)
    run = "plan", "m", "--calibrate", "text.txt", "--method", "nearest", "--kl", 0
    assert "Offer bfloat16 too" in error(*run)
    assert report(*run, "--format", "nvfp4,bfloat16")["predicted_kl"] == 0
    assert "one budget" in error(*run, "--bits", 5)
