"""No run of `fpq quantize` or `fpq eval` gives a damaged model as if it were sound."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fpqcli
from fpq_kernels import fake_quantize
from fpqcli.quantizing import writer
from fpqcli.quantizing.methods import METHODS
from fpqcli.quantizing.saved_work import SavedWork
from fpqcli.results.format_rows import format_catalogue
from fpqcli.workflows import quantize
from support.cli import codes, error, fpq, in_subprocess, report, saved
from support.models import language_model, save_language_model, write_text
from support.quality import IDS, figures, log_probabilities
from support.tensors import gaussian

GPTQ = "quantize", "m", "--format", "nvfp4", "--method", "gptq", "--calibrate", "text.txt"


@pytest.fixture(autouse=True)
def model(workdir):
    save_language_model(model := language_model(hidden_size=128, intermediate_size=128), "m")
    write_text("text.txt", 768)
    np.save("ids.npy", np.random.default_rng(0).integers(0, 64, (8, 48)))
    return model


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def hidden_files():
    return sorted(path.name for path in Path().glob(".*") if path.name != ".git")


def after_each_block(monkeypatch, action):
    save = SavedWork.save

    def saving(self, number, *rest):
        save(self, number, *rest)
        action(number)

    monkeypatch.setattr(SavedWork, "save", saving)


def interrupt_before_writing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantize, "write_checkpoint", lambda *_: 1 / 0)
        fpq(*GPTQ, "--output", "q", status=2)
    return Path(".q.fpq-resume")


def test_a_second_run_on_an_output_is_refused_and_harms_nothing(monkeypatch):
    fpq(*GPTQ, "--output", "alone")
    refusals = []

    def race(_):
        second = in_subprocess("quantize", "m", "--format", "mxfp8", "--output", "./q", "--force")
        refusals.append((second.returncode, "another run is writing this" in second.stderr))

    after_each_block(monkeypatch, race)
    fpq(*GPTQ, "--output", "q")
    assert refusals == [(2, True)] * 2
    assert weights("q") == weights("alone")
    assert hidden_files() == []


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("pattern", ["*/*.npz", "*/*.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b""), flip_a_bit])
def test_saved_work_that_is_missing_or_damaged_is_done_again(pattern, damage):
    fpq(*GPTQ, "--output", "alone")
    damage(min(interrupt_before_writing().glob(pattern)))
    assert codes(report(*GPTQ, "--output", "q")) == ["resumed"]
    assert weights("q") == weights("alone")


def test_work_that_is_lost_during_a_run_is_done_again_or_else_stops_it(monkeypatch):
    fpq(*GPTQ, "--output", "alone")
    numbers = []

    def lose(*_):
        for file in Path().glob(".*.fpq-resume/*/*.npz"):
            file.unlink()

    after_each_block(monkeypatch, lambda n: numbers.append(n) or (numbers == [0] and lose()))
    fpq(*GPTQ, "--output", "q")
    assert numbers == [0, 1, 0]
    assert weights("q") == weights("alone")
    monkeypatch.setattr(writer, "_copy", lose)
    assert "was lost or changed during the run" in error(*GPTQ, "--output", "late")
    assert not Path("late").exists()


def test_work_from_another_tokenizer_is_not_resumed():
    interrupt_before_writing()
    tokenizer = json.loads((file := Path("m/tokenizer.json")).read_text())
    tokenizer["model"]["vocab"] = {f"w{n}": 63 - n for n in range(64)}
    file.write_text(json.dumps(tokenizer))
    assert codes(report(*GPTQ, "--output", "q")) == []
    fpq(*GPTQ, "--output", "fresh")
    assert weights("q") == weights("fresh")


@pytest.mark.parametrize(
    "args", [("quantize", "m", "--format", "nvfp4", "-o", "q"), ("stats", "m", "-o", "r.json")]
)
def test_a_rerun_removes_what_a_kill_left(args):
    kill = "import os, pathlib; pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)"
    assert in_subprocess(*args, before=kill).returncode == -signal.SIGKILL
    assert any(name.endswith(".tmp") for name in hidden_files())
    fpq(*args)
    assert hidden_files() == []


FORMATS = [row["format"] for row in format_catalogue()]
FAST = ("mxfp6", "mxfp8:e5m2", "nvfp4:rht", "fp8:128x128")


@pytest.mark.parametrize(
    "fmt", [pytest.param(f, marks=[] if f in FAST else pytest.mark.exhaustive) for f in FORMATS]
)
def test_every_method_is_right_for_a_format_or_refuses_it(fmt, model):
    """Right means what the kernels give for `nearest`, and no worse than that for the others."""
    ids, only = np.load("ids.npy"), ("--tensor", "*o_proj*", "--tensor", "*down_proj*")
    exact = log_probabilities(model, ids)
    for name, layer in model.named_modules():
        if name.endswith(("o_proj", "down_proj")):
            layer.weight.data = fake_quantize(layer.weight.data, fmt, seed=0)
    nearest = figures(exact, log_probabilities(model, ids), ids)["kl_mean"]
    flags = "eval", "m", *IDS, "--format", fmt, *only, "--calibrate", "text.txt"
    for method in METHODS:
        run = fpq(*flags, "--method", method, "--weight-only", "--json", status=None)
        if run.exit_code:
            assert method != "nearest"
            assert f"the method {method} cannot go with {fmt}" in run.stderr
            continue
        kl = json.loads(run.stdout)["models"][0]["kl_mean"]
        if method == "nearest":
            assert kl == pytest.approx(nearest, rel=1e-3)
            with_inputs = report(*flags, "--method", method)["models"][0]["kl_mean"]
            assert kl < with_inputs < 4 * kl
        else:
            assert 0.1 * nearest < kl < (1 if method == "gptq" else 1.05) * nearest


@pytest.mark.parametrize(("size", "words"), [(1e6, "overflows float16"), (1e-9, "towards zero")])
def test_decoding_refuses_a_dtype_that_cannot_hold_the_weights(size, words):
    saved("net.safetensors", {"fc.weight": size * gaussian(32, 32)})
    fpq("quantize", "net.safetensors", "--format", "mxfp8", "-o", "q")
    assert words in error("quantize", "q", "--requantize", "--format", "float16", "-o", "plain")
    assert not Path("plain").exists()
    fpq("quantize", "q", "--requantize", "--format", "bfloat16", "-o", "plain")
    found = load_file("plain/model.safetensors")["fc.weight"].float()
    assert torch.allclose(found, size * gaussian(32, 32), rtol=0.07, atol=size * 1e-3)


def test_decoding_says_what_is_no_longer_quantized():
    fpq(*GPTQ, "--kv-cache", "fp8", "--output", "q")
    said = fpq("quantize", "q", "--requantize", "--format", "bfloat16", "-o", "plain").stderr
    assert "quantized its inputs and its KV cache" in " ".join(said.split())
    fpq("quantize", "m", "--format", "nvfp4", "--output", "weights")
    assert (
        fpqcli.quantize("weights", requantize=True, formats="bfloat16", output="p").findings == []
    )


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("w1 w2 w3", ["nvfp4"], "only 3 tokens, and calibrating input scales takes at least 64"),
        ("w1 w2 w3", ["mxfp8", "--kv-cache", "fp8"], "the KV cache takes at least 64"),
        ("w1 w2 w3", ["mxfp8", "--method", "gptq"], "the method gptq takes at least 64"),
        ("w1 w2 w3\n" * 500, ["nvfp4"], "repeats about 3 tokens"),
        (None, ["nvfp4", "--steps", 1, "--length", 8], "raise --steps and --length"),
    ],
    ids=["inputs", "cache", "gptq", "repeated", "cut"],
)
def test_a_text_that_is_too_short_is_refused_with_what_is_needed(text, flags, words):
    if text:
        Path("text.txt").write_text(text)
    assert words in error("quantize", "m", "--calibrate", "text.txt", "-o", "q", "--format", *flags)
    assert hidden_files() == []


def test_a_dump_of_a_short_text_is_refused_unless_nothing_is_learnt_from_it():
    write_text("text.txt", 10)
    fpq("capture", "m", "--text", "text.txt", "--no-gradients", "--output", "dump")
    command = "quantize", "m", "--dump", "dump", "--output", "q", "--format"
    assert "saw only 10 tokens" in error(*command, "nvfp4")
    fpq(*command, "mxfp8")  # MX inputs are scaled at run time.
