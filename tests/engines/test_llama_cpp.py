"""The way from `fpq quantize` to a running `llama-server`, with llama.cpp's own programs.

`make test-all` installs them, and the converter, under .venv/llama.cpp.
"""

import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

import fpqcli
from support.cli import ROOT, codes, fpq, report
from support.models import language_model

HOME = ROOT / ".venv/llama.cpp"
pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.usefixtures("workdir"),
    pytest.mark.skipif(not (HOME / "bin").exists(), reason="llama.cpp is not installed"),
]


@pytest.fixture
def smollm():
    from huggingface_hub import snapshot_download

    Path("text.txt").write_text(topics["execmodel"])
    Path("calibration.txt").write_text(topics["specialnames"])
    patterns = ["*.json", "merges.txt", "model.safetensors"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)


def converted(folder):
    """Every model here has SmolLM's tokenizer, which the converter does not expect of Qwen2."""
    (home,) = HOME.glob("llama_cpp_python-*/vendor/llama.cpp")
    program = (
        f"import sys; sys.path.insert(0, {str(home)!r}); import convert_hf_to_gguf as script\n"
        "from conversion.base import TextModel\n"
        "TextModel.get_vocab_base_pre = lambda *_: 'smollm'; script.main()"
    )
    options = [folder, "--outfile", f"{folder}.gguf", "--outtype", "f32"]
    command = [sys.executable, "-c", program, *options]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def assert_same_perplexity(gguf, tokenizer_folder, export):
    """llama-perplexity scores the second half of each chunk, as transformers does here."""
    import transformers

    command = [
        HOME / "bin/llama-perplexity",
        "-m",
        gguf,
        "-f",
        "text.txt",
        "-c",
        "128",
        "--chunks",
        "4",
    ]
    said = subprocess.run(
        [*command, "--no-escape"], capture_output=True, text=True, check=True
    ).stderr
    fpqcli.quantize(export, output="decoded", formats="float32", requantize=True, force=True)
    model = transformers.AutoModelForCausalLM.from_pretrained("decoded", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    ids = torch.tensor(tokenizer.encode(Path("text.txt").read_text())[:512]).view(4, 128)
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(model(ids).logits[:, 64:-1].mT, ids[:, 65:])
    assert float(re.search(r"PPL = ([0-9.]+)", said)[1]) == pytest.approx(
        float(loss.exp()), rel=0.03
    )


@contextmanager
def llama_server(gguf, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        HOME / "bin/llama-server",
        "-m",
        gguf,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        *flags,
    ]
    url, opener = (
        f"http://127.0.0.1:{port}",
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    with subprocess.Popen([*command, "-t", "1", "-c", "2048"], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with suppress(OSError), opener.open(f"{url}/health"):
                    break
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_converter_takes_what_quantize_says_it_does(kind, smollm):
    sizes = {"vocab_size": 49152, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    language_model(kind, max_position_embeddings=256, **sizes).save_pretrained("m")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(smollm, name), "m")
    recipes = [("--format", "nvfp4"), ("--rule", "*attn*=fp8:row")] * (kind != "qwen2")
    recipes += [("--format", "fp8:row")]
    recipes += [
        ("--format", "fp8"),
        ("--format", "mxfp8"),
        ("--format", "mxfp4"),
        ("--rule", "*attn*=mxfp8"),
    ] * (kind == "llama")
    for flags in recipes:
        usual = ("--format", "nvfp4") * (flags[0] == "--rule")
        verdict = report("quantize", "m", *flags, *usual, "-o", "q", "--force")["engines"][-1]
        assert (verdict["engine"], verdict["loads"]) == ("llama.cpp", converted("q")), flags
        if verdict["loads"]:
            assert_same_perplexity("q.gguf", smollm, "q")


def test_a_calibrated_export_is_served_and_each_kind_of_fault_is_told_from_the_others(smollm):
    import gguf

    calibration = "--calibrate", "calibration.txt", "--steps", 4
    fpq("quantize", smollm, "--format", "nvfp4", *calibration, "--engine", "llama.cpp", "-o", "q")
    assert converted("q")
    assert_same_perplexity("q.gguf", smollm, "q")
    assert "error" not in {
        f["severity"] for f in report("lint", "q.gguf", "--reference", smollm)["findings"]
    }
    fpq("diff", "q", "q.gguf", "--tensor", "*proj.weight")

    def verdict(file, *flags, status=1):
        run = (
            "--reference",
            smollm,
            "--text",
            "text.txt",
            "--steps",
            4,
            "--length",
            96,
            "--weight-only",
        )
        with llama_server(file, *flags) as url:
            return report("eval", file, *run, "--server", url, "--max", "kl_mean=9", status=status)

    assert codes(verdict("q.gguf", status=0)) == []
    assert codes(verdict("q.gguf", "--rope-freq-base", "10000")) == ["engine-differs"]
    shutil.copy("q.gguf", "damaged.gguf")
    for tensor in gguf.GGUFReader("damaged.gguf", "r+").tensors:
        if tensor.name == "blk.7.ffn_down.scale":
            np.multiply(tensor.data, 4, out=tensor.data)
    (failure,) = verdict("damaged.gguf")["failures"]
    assert failure["code"] == "checkpoint-differs"
    assert "Most comes from model.layers.7.mlp.down_proj." in failure["message"]
