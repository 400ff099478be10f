"""`fpq eval --server`, against stand-ins on loopback. tests/engines has the real llama-server."""

import json
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fpqcli.engines import servers
from support.cli import codes, error, fpq, report, saved
from support.models import language_model, save_language_model
from support.pages import packed
from support.quality import IDS, loaded
from support.serving import serving

RUN = ("eval", "q", "--reference", "m", *IDS, "--server")
GATE = ("--max", "kl_mean=9")


def engine():
    """The export as compressed-tensors decodes it."""
    model = loaded("q")
    model(torch.ones(1, 2, dtype=torch.int64))
    return torch.nn.Module.float(model)


@pytest.fixture(autouse=True)
def export(monkeypatch):
    monkeypatch.setattr(servers, "_PAUSES", (0.0, 0.0))
    monkeypatch.setattr("fpqcli.workflows.evaluate.served._NEW_TOKENS", 12)
    save_language_model(language_model(initializer_range=0.2), "m")
    fpq("quantize", "m", "--format", "nvfp4", "-o", "q")


@pytest.mark.parametrize("dialect", ["llama.cpp", "vllm", "sglang"])
def test_a_right_engine_has_the_checkpoints_figures_and_is_sent_only_prompts(dialect, ids):
    with serving(engine(), dialect) as (url, seen):
        found = report(*RUN, f"{url}/v1/", *GATE, "--baseline", "b.json", "--update-baseline")
    stored, served = found["models"]
    assert (served["variant"], served["tokens"], found["passed"]) == ("served", 16 * 12, True)
    assert served["kl_mean"] == pytest.approx(found["server"]["stored_kl_mean"], rel=0.03)
    assert served["kl_mean"] == pytest.approx(stored["kl_mean"], rel=0.35)
    assert codes(found) == ["baseline-update"]
    assert "served" not in Path("b.json").read_text()
    prompts = [fields["prompt"] for path, _, fields in seen if path == "/v1/completions"]
    assert all(prompt == ids[n % 4, : len(prompt)].tolist() for n, prompt in enumerate(prompts))
    assert {fields["model"] for _, _, fields in seen[1:]} == {"tiny"}


def test_the_served_kl_is_over_the_likeliest_tokens_and_one_bin_for_the_rest():
    steps = []

    def keep(path, reply):
        steps.extend([reply["choices"][0]] if "choices" in reply else [])
        return reply

    with serving(engine(), "llama.cpp", keep) as (url, seen):
        found = report(*RUN, url)["models"][1]
    original, divergences = language_model(initializer_range=0.2).float(), []
    prompts = [fields["prompt"] for path, _, fields in seen if path == "/v1/completions"]
    for prompt, choice in zip(prompts, steps, strict=True):
        content = choice["logprobs"]["content"]
        exact = original(torch.tensor([prompt + [e["id"] for e in content]])).logits[0].softmax(-1)
        for row, entry in zip(exact[len(prompt) - 1 :].detach(), content, strict=False):
            p = row[[top["id"] for top in entry["top_logprobs"]]]
            q = torch.tensor([top["logprob"] for top in entry["top_logprobs"]]).exp()
            p, q = (torch.cat([x, 1 - x.sum(0, True)]) for x in (p, q))
            divergences.append(float((p * (p / q).log()).sum()))
    assert found["kl_mean"] == pytest.approx(sum(divergences) / len(divergences), rel=1e-3)


def test_an_engine_with_another_rotary_base_differs():
    model = engine()
    model.model.rotary_emb.inv_freq *= 3
    with serving(model) as (url, _):
        assert codes(report(*RUN, url)) == ["engine-differs"]
        page = packed(*RUN, url, *GATE, status=1).data
    assert [group["code"] for group in page["findings"]["groups"]] == ["engine-differs"]
    assert [variant["name"] for variant in page["quality"]["variants"]] == ["stored", "served"]


def test_a_damaged_checkpoint_that_is_served_rightly_differs_in_its_layer():
    arrays = load_file("q/model.safetensors")
    arrays["model.layers.1.mlp.down_proj.weight_global_scale"] /= 3
    saved("q/model.safetensors", arrays, format="pt")
    with serving(engine()) as (url, _):
        (failure,) = report(*RUN, url, *GATE, status=1)["failures"]
    assert failure["code"] == "checkpoint-differs"
    assert "Most comes from model.layers.1.mlp.down_proj." in failure["message"]


def test_a_server_of_the_original_is_said_to_be_closer():
    with serving(language_model(initializer_range=0.2).float()) as (url, _):
        assert codes(report(*RUN, url, *GATE)) == ["served-closer"]
        screen = fpq("eval", "m", *IDS, "--server", url, "--max", "perplexity_ratio=1.1").stdout
    assert "the format's own" in " ".join(screen.split())


def changed(**fields):
    def change(path, reply):
        if "choices" in reply:
            reply["choices"][0] |= {k: v(reply["choices"][0][k]) for k, v in fields.items()}
        return reply

    return change


def each_top(change):
    return changed(logprobs=lambda x: x | {"top_logprobs": list(map(change, x["top_logprobs"]))})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda *_: (503, "busy \x1b[2J" + "x" * 999, {}), r"HTTP 503 (busy \x1b[2J"),
        (lambda *_: (401, "no such key: s3cret", {}), "Set FPQ_SERVER_KEY"),
        (lambda *_: (307, "", {"Location": "/elsewhere"}), "follows no redirect"),
        (lambda *_: (200, "<html>", {}), "no JSON object"),
        (lambda *_: {"choices": []}, "lacks tokens' ids"),
        (lambda *_: {"data": [{"id": "a"}, {"id": "b"}]}, "--served-model"),
        (lambda *_: time.sleep(0.6) or {}, "no reply in 0.5 s"),
        (changed(logprobs=lambda _: None), "lacks tokens' ids"),
        (
            changed(token_ids=lambda x: x[:2], logprobs=lambda x: {k: x[k][:2] for k in x}),
            "only 32 of the 192",
        ),
        (each_top(lambda top: dict.fromkeys(top, float("nan"))), "NaN"),
        (each_top(lambda top: dict.fromkeys(top)), "NaN"),
        (each_top(lambda top: {}), "only 0 of"),
        (each_top(lambda top: top | {"token_id:64": 0.0}), "tokenizer is not this model's"),
        (changed(text=lambda _: "the quick brown fox"), "tokenizer is not this model's"),
    ],
)
def test_a_bad_reply_is_an_error_that_keeps_the_key_to_itself(change, message, monkeypatch):
    monkeypatch.setenv("FPQ_SERVER_KEY", "s3cret")
    monkeypatch.setenv("FPQ_SERVER_TIMEOUT", "0.5" if "no reply" in message else "60")
    with serving(language_model().float(), change=change) as (url, seen):
        said = error(*RUN, url, *GATE)
    assert message in said
    assert "s3cret" not in said
    assert len(said) < 400
    assert "/elsewhere" not in [path for path, _, _ in seen]


def test_a_busy_server_is_tried_again_with_the_key_and_through_no_proxy(monkeypatch):
    monkeypatch.setenv("FPQ_SERVER_KEY", "s3cret")
    statuses = iter([429, 500])

    def busy(path, reply):
        status = 404 if path == "/tokenize" else next(statuses, None)
        return (status, "", {}) if status else reply

    with serving(engine(), change=busy) as (url, seen), serving(None) as (proxy, proxied):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        found = report(*RUN, url, "--served-model", "other", *GATE)
    assert proxied == []
    assert {(own["Authorization"], fields["model"]) for _, own, fields in seen} == {
        ("Bearer s3cret", "other")
    }
    assert "s3cret" not in json.dumps(found)
    assert "/tokenize" in found["not_checked"][0]


def test_a_server_that_cuts_text_otherwise_fails():
    def split(path, reply):
        return {"tokens": [n + 1 for n in reply["tokens"]]} if path == "/tokenize" else reply

    with serving(engine(), change=split) as (url, _):
        assert codes(report(*RUN, url, status=1)) == ["changed-tokenizer"]


def test_llama_cpps_reply_is_cut_where_it_left_out_a_part_of_a_character():
    def without_a_token(path, reply):
        if "choices" in reply:
            content = reply["choices"][0]["logprobs"]["content"]
            content[9]["bytes"] = list("é".encode())
            del content[8]
        return reply

    with serving(engine(), "llama.cpp", without_a_token) as (url, _):
        found = report(*RUN, url)
    assert (found["models"][1]["tokens"], codes(found)) == (16 * 8, [])


@pytest.mark.parametrize(
    "url", ["file:///etc/passwd", "http://me:s3cret@127.0.0.1", "http://[", ""]
)
def test_only_a_plain_url_is_taken(url):
    said = error(*RUN, url)
    assert "--server" in said
    assert "s3cret" not in said
