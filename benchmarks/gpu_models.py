"""Runs `eval`, GPTQ and a watched step on a GPU, and checks each against the CPU.

python benchmarks/gpu_models.py [--device cuda] [--width N]
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

import fpqcli

Figures = dict[str, float]


def evaluated(device: str) -> Figures:
    rows = fpqcli.evaluate("model", tokens="ids.npy", device=device).models
    return {row["variant"]: row["kl_mean"] for row in rows}


def calibrated(device: str) -> Figures:
    how = {"formats": "nvfp4", "method": "gptq", "calibrate": "text.txt", "weight_only": True}
    fpqcli.quantize("model", output="q", force=True, device=device, **how)
    (row,) = fpqcli.evaluate("q", reference="model", tokens="ids.npy", device="cpu").models
    return {"KL": row["kl_mean"]}


def watched(device: str) -> Figures:
    model = transformers.AutoModelForCausalLM.from_pretrained("model").to(device)
    ids = torch.from_numpy(np.load("ids.npy")).to(device)
    with fpqcli.watch(model, "log", formats="nvfp4:train") as watcher:
        model(ids, labels=ids).loss.backward()
    return {f"{r['name']} {r['role']} {r['orientation']}": r["sqnr_db"] for r in watcher.rows}


def agrees(title: str, run: Callable[[str], Figures], device: str, tolerance: float) -> bool:
    """The first run on the device compiles its kernels, so the second is the one that is timed."""
    seconds, figures = [], []
    for where in (device, device, "cpu"):
        start = time.perf_counter()
        figures.append(run(where))
        seconds.append(time.perf_counter() - start)
    gap = max(abs(figures[1][key] / expected - 1) for key, expected in figures[2].items())
    times = f"{seconds[1]:.2f} s, and {seconds[2]:.2f} s on the CPU"
    print(f"{title}: {times}. The figures differ by {gap:.2%}{', WRONG' * (not gap <= tolerance)}")
    return gap <= tolerance


def save_model(width: int) -> None:
    import tokenizers

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=512, num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(512)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("model")
    random = np.random.default_rng(0)
    np.save("ids.npy", random.integers(512, size=(4, 256)))
    Path("text.txt").write_text(" ".join(map(str, random.integers(512, size=4 * width))))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=1024)
    options = parser.parse_args(argv)
    # Products round otherwise on a GPU, which moves some values across a rounding boundary.
    runs = ("eval", evaluated, 0.05), ("GPTQ", calibrated, 0.1), ("watch", watched, 0.02)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        save_model(options.width)
        return sum(not agrees(title, run, options.device, most) for title, run, most in runs)


if __name__ == "__main__":
    raise SystemExit(main())
