import json
from pathlib import Path

import junitparser
import numpy as np
import pytest
import torch

import fpqcli
from support import oracle
from support.cli import codes, error, fpq, report
from support.models import decoded, language_model, save_language_model, write_text
from support.quality import IDS, evaluated, figures, log_probabilities


@pytest.fixture(autouse=True)
def model():
    save_language_model(model := language_model(), "m")
    return model


def test_the_drift_the_worst_token_and_the_noise_floor_are_those_of_plain_torch(model, ids):
    with torch.no_grad():
        in_bf16 = model(torch.tensor(ids)).logits.double().log_softmax(-1)
    states = []
    model.model.layers[0].register_forward_hook(lambda *call: states.append(call[2].clone()))
    exact = log_probabilities(model, ids)
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight.data = decoded(weight, "nvfp4").float()
    kl = (exact.exp() * (exact - log_probabilities(model, ids))).sum(-1)

    flags = "--format", "nvfp4", "--weight-only", "--tensor", "*o_proj*", "--tensor", "*down*"
    found = report("eval", "m", *IDS, *flags)
    assert found["layers"][0]["sqnr_db"] == pytest.approx(oracle.sqnr_db(*states), abs=0.01)
    assert found["noise_floor_kl"] == pytest.approx(
        figures(exact, in_bf16, ids)["kl_mean"], rel=0.3
    )
    worst, (sequence, position) = found["worst_tokens"][0], divmod(int(kl.argmax()), 24)
    assert (worst["sequence"], worst["position"]) == (sequence, position)
    assert worst["context"].endswith(f"w{ids[sequence, position]}")
    assert worst["reference_token"] == f"w{exact[sequence, position].argmax()}"
    assert found == report("eval", "m", *IDS, *flags)


def test_formats_rules_and_plans_are_variants_of_one_run():
    Path("plan.toml").write_text(
        'weight_only = true\n[[rule]]\nmatch = "*.mlp.*"\nformat = "nvfp4"\n'
    )
    alone = evaluated("m")
    assert list(alone) == ["mxfp8", "nvfp4"]
    assert alone["nvfp4"] == evaluated("m", "--format", "nvfp4")["nvfp4"]
    both = evaluated("m", "--config", "plan.toml", "--format", "fp8:row")
    assert list(both) == ["fp8:row", "plan"]
    assert both["plan"] == evaluated("m", "--rule", "*.mlp.*=nvfp4", "--weight-only")["plan"]
    assert alone["nvfp4"]["bits_per_element"] < both["plan"]["bits_per_element"] < 16


def test_too_little_text_to_tell_variants_apart_warns():
    assert codes(report("eval", "m", *IDS)) == []
    assert codes(report("eval", "m", *IDS, "--steps", 1)) == ["text-too-short"]
    close = report("eval", "m", *IDS, "--steps", 2, "--format", "nvfp4,nvfp4:4over6")
    assert (codes(close), close["comparisons"][0]["distinguishable"]) == (["text-too-short"], False)


def test_with_no_text_it_samples_the_same_one_each_time_and_says_so():
    state = torch.get_rng_state()
    first, again, other = (
        fpqcli.evaluate("m", formats="mxfp8", steps=4, length=16, seed=n) for n in (0, 0, 1)
    )
    assert first.models == again.models != other.models
    assert [finding.code for finding in first.findings] == ["sampled-text"]
    assert first.models[0]["reference_perplexity"] < evaluated("m")["mxfp8"]["reference_perplexity"]
    assert torch.equal(state, torch.get_rng_state())


def test_a_gate_writes_junit_markdown_and_annotations(monkeypatch):
    write_text("text.txt", 100)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    outputs = "--output", "r.xml", "--output", "r.md", "--output", "r.csv"
    done = fpq(
        "eval",
        "m",
        "--text",
        "text.txt",
        "--length",
        20,
        "--max",
        "kl_mean=0.02",
        *outputs,
        status=1,
    )
    assert "FAILED: 1 of 2 variants." in done.stdout
    assert "::error title=fpq eval (limit)::nvfp4: kl_mean is" in done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 80
    (suite,) = junitparser.JUnitXml.fromfile("r.xml")
    assert {case.name: case.is_passed for case in suite} == {"mxfp8": True, "nvfp4": False}
    assert "| `nvfp4` |" in Path("r.md").read_text()
    assert Path("r.csv").read_text().startswith("variant,weight_only,")
    assert fpqcli.evaluate("m", tokens="ids.npy", max={"kl_mean@mxfp8": 0.02})


def test_a_baseline_knows_its_tokens_and_its_variants():
    gate = "eval", "m", *IDS, "--baseline", "b.json"
    fpq(*gate, "--update-baseline")
    assert report(*gate)["passed"]
    assert "made on other tokens" in error(*gate, "--steps", 3)
    assert codes(report(*gate, "--format", "mxfp8", status=1)) == ["baseline-missing"]
    document = json.loads(Path("b.json").read_text())
    document["baseline"][1]["kl_mean"] /= 1.1
    Path("b.json").write_text(json.dumps(document))
    assert codes(report(*gate, status=1)) == ["baseline-fell"]
    assert report(*gate, "--tolerance-pct", 11)["passed"]
    assert "baseline of `fpq eval`" in error(
        "check", "m", "--baseline", "b.json", "--update-baseline"
    )


@pytest.mark.parametrize(
    ("tokens", "flags", "message"),
    [
        (np.ones((2, 8)), [], "not ids of [sequences, length]"),
        (np.full((2, 8), 64), [], "gives the id 64"),
        (np.ones((2, 99), int), [], "longer than the model's 48 positions"),
        (np.ones((2, 8), int), ["--max", "sqnr_db=1"], "there is no 'sqnr_db'"),
        (np.ones((2, 8), int), ["--max", "kl_mean@plan=1"], "none of the variants"),
        (np.ones((2, 8), int), ["--text", "ids.npy"], "not both"),
        (np.ones((2, 8), int), ["--output", "r.xml"], "could not fail"),
        (np.ones((2, 8), int), ["--dtype", "int8"], "there is no 'int8'"),
    ],
)
def test_bad_input_names_its_cause(tokens, flags, message):
    np.save("ids.npy", tokens)
    assert message in error("eval", "m", *IDS, *flags)
