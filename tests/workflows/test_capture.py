import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import silu

import fpqcli
from support.cli import codes, error, fpq, report, rows
from support.models import language_model, save_language_model, write_text

pytestmark = pytest.mark.usefixtures("workdir")
CAPTURE = ("capture", "model", "--text", "text.txt", "--output", "dump")


@pytest.fixture
def model():
    model = language_model(dtype=torch.float32)
    save_language_model(model, "model")
    write_text("text.txt", 100)
    return model


def test_the_gradients_are_those_of_the_next_token_loss(model):
    tokens = write_text("text.txt", 20)
    assert "Next: fpq plan model --dump dump" in fpq(*CAPTURE).stdout
    seen, layer = [], model.model.layers[1].mlp.up_proj
    layer.register_forward_hook(lambda _, args, y: seen.extend([args[0], y]))
    loss = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:])
    found = load_file("dump/rank_0/step_000000.safetensors")
    torch.testing.assert_close(found["model.layers.1.mlp.up_proj.input"], seen[0][0])
    (gradient,) = torch.autograd.grad(loss, seen[1])
    torch.testing.assert_close(found["model.layers.1.mlp.up_proj.output_grad"], gradient[0])
    assert len(found) == 2 * 14, "every layer but the head"


def test_limits_hold_and_the_other_commands_read_the_dump(model):
    fpq(*CAPTURE, "--steps", 3, "--length", 16, "--max-tokens", 5, "--tensor", "*down_proj")
    found = rows("stats", "dump", "--format", "nvfp4", "--tensor", "*.input")
    places = sorted((row["step"], row["rank"], row["shape"]) for row in found.values())
    assert places == [(step, 0, [5, 96]) for step in (0, 0, 1, 1, 2, 2)]
    assert report("check", "dump", "--min", "sqnr_db=12")["passed"]
    name = "rank_0/step_000002.safetensors/model.layers.0.mlp.down_proj.input"
    (block,) = report("stats", "dump", "--tensor", name, "--format", "nvfp4", "--block", 0)[
        "blocks"
    ]
    file, _, key = name.rpartition("/")
    assert block["values"] == load_file(f"dump/{file}")[key][0, :16].tolist()


def test_sequences_fit_the_model_and_a_short_text_is_reported(model):
    printed = fpq(*CAPTURE).stdout
    assert "Ran 2 sequences of 48 tokens" in printed
    assert "too short" in printed


def test_only_an_earlier_dump_is_replaced_and_only_by_force(model):
    fpq(*CAPTURE)
    assert "--force" in error(*CAPTURE)
    fpq(*CAPTURE, "--force", "--steps", 1)
    assert [path.name for path in Path("dump").rglob("*")] == ["rank_0", "step_000000.safetensors"]
    Path("dump/notes.txt").write_text("mine")
    assert "notes.txt" in error(*CAPTURE, "--force")
    assert Path("dump/notes.txt").read_text() == "mine"


def test_bad_input_is_explained_and_leaves_nothing(model):
    assert "matches no linear layer" in error(*CAPTURE, "--tensor", "nothing")
    assert "this is a file" in error("capture", "model/model.safetensors", *CAPTURE[2:])
    config = Path("model/config.json")
    settings = json.loads(config.read_text())
    config.write_text(json.dumps(settings | {"num_hidden_layers": 3}))
    assert "would be random" in error(*CAPTURE)
    config.write_text(json.dumps(settings | {"quantization_config": {"quant_method": "fp8"}}))
    assert "already quantized" in error(*CAPTURE)
    config.write_text("{")
    assert "cannot load it" in error(*CAPTURE)
    Path("text.txt").write_bytes(b"\xc3\x28")
    assert "text.txt: line 1 is not UTF-8" in error(*CAPTURE)
    Path("text.txt").write_text(" \n")
    assert "no text" in error(*CAPTURE)
    assert sorted(path.name for path in Path().iterdir()) == [".git", "model", "text.txt"]


def test_a_tokenizer_that_does_not_fit_the_model_is_explained():
    save_language_model(language_model(vocab_size=8), "model")
    write_text("text.txt", 20)
    assert "cannot run it" in error(*CAPTURE)
    assert not Path("dump").exists()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    write_text("text.txt", 20)
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "fpqcli.models.language_model", raising=False)
    assert "pip install transformers" in error(*CAPTURE)


def test_stacked_experts_are_recorded_as_the_layers_that_their_files_have():
    model = language_model("mixtral", torch.float32, num_local_experts=3, num_hidden_layers=1)
    tokens, experts = write_text("text.txt", 20)[None], model.model.layers[0].mlp.experts
    with fpqcli.capture(model, "dump"):
        model(tokens, labels=tokens).loss.backward()
    found = load_file("dump/rank_0/step_000000.safetensors")
    for n in range(3):
        (x, gate), (_, up), (hidden, down) = (
            [
                found[f"model.layers.0.mlp.experts.{n}.{role}_proj.{k}"]
                for k in ("input", "output_grad")
            ]
            for role in ("gate", "up", "down")
        )
        # A weight's gradient is its output's gradient times its input.
        torch.testing.assert_close(torch.cat([gate, up], 1).T @ x, experts.gate_up_proj.grad[n])
        torch.testing.assert_close(down.T @ hidden, experts.down_proj.grad[n])
        a, b = (x @ experts.gate_up_proj[n].T).chunk(2, 1)
        torch.testing.assert_close(hidden, silu(a) * b)
    save_language_model(model, "model")
    planned = rows("plan", "model", "--dump", "dump", "--bits", 9)
    assert planned["model.layers.0.block_sparse_moe.experts.2.w3.weight"]["damage"] > 0


def test_conv1d_layers_are_planned_down_their_columns_but_not_written():
    save_language_model(language_model("gpt2"), "model")
    write_text("text.txt", 40)
    fpq(*CAPTURE)
    assert {t.dtype for t in load_file("dump/rank_0/step_000000.safetensors").values()} == {
        torch.bfloat16
    }
    plan = report("plan", "model", "--dump", "dump", "--bits", 7, "--output", "plan.toml")
    assert {row["orientation"] for row in plan["tensors"]} == {"columnwise"}
    assert codes(plan) == ["not-writable"]
    for row in rows("stats", "model", "--config", "plan.toml", "--dump", "dump").values():
        assert row["orientation"] == "columnwise"
        assert 15 < row["output_sqnr_db"] < 32
    assert "Conv1D" in error("quantize", "model", "--format", "nvfp4", "--output", "out")
