"""The time and the memory of GPTQ and `fpq eval` on blocks of real size.

python benchmarks/at_size.py [dense] [experts] [length] [text]
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import language
import synthetic
import timing
from scale import peak_megabytes

HIDDEN, INNER, TOKENS = 4096, 14336, 2048
GPTQ = "--format", "nvfp4", "--method", "gptq", "--calibrate", "manual.txt", "--steps", "4"


def one_block(name: str, arrays: synthetic.Arrays, config: dict[str, object]) -> Path:
    """A model with SmolLM2's tokenizer, a tied head and these arrays for its one block."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(language.downloaded())
    norms = "model.layers.0.post_attention_layernorm.weight", "model.norm.weight"
    arrays = {**arrays, **dict.fromkeys(norms, ("BF16", (HIDDEN,)))}
    arrays["model.embed_tokens.weight"] = "BF16", (len(tokenizer), HIDDEN)
    tokenizer.save_pretrained(folder := synthetic.write(Path(name), arrays))
    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "vocab_size": len(tokenizer)}
    config = sizes | {"num_key_value_heads": 8, "tie_word_embeddings": True} | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def held(work: str, peak: float, most: int) -> None:
    timing.line(f"{work}, peak memory", f"{peak:,.0f} MB", "", "", f"{most:,} MB", peak <= most)


def dense() -> None:
    folder = one_block(
        "dense", synthetic.dense(1), {"model_type": "llama", "intermediate_size": INNER}
    )
    start = time.perf_counter()
    peak = peak_megabytes("quantize", folder, *GPTQ, "--output", "dense-q")
    seconds, square = time.perf_counter() - start, torch.randn(3072, 3072)
    rate = 2 * 3072**3 / timing.timed({"": lambda: square @ square}, 3)[""]
    # The forward pass, half of the moments, a Cholesky factor, and the spreading of the errors.
    shapes = (6144, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)
    flops = sum(2 * TOKENS * m * n + TOKENS * n * n + n**3 / 3 + m * n * n for m, n in shapes)
    work = "GPTQ on a block of Llama 3 8B"
    timing.within(work, seconds, "its matrix products at full speed", flops / rate, 2)
    held(work, peak, 3000)


def experts() -> None:
    for count in (32, 256):
        arrays = {n: a for n, a in synthetic.dense(1).items() if ".mlp." not in n}
        arrays["model.layers.0.mlp.gate.weight"] = "BF16", (count, HIDDEN)
        for name in synthetic.experts(3 * count, (128, HIDDEN)):
            arrays[name] = "BF16", (HIDDEN, 128) if "down" in name else (128, HIDDEN)
        config = {"model_type": "mixtral", "num_local_experts": count, "intermediate_size": 128}
        folder = one_block(f"experts{count}", arrays, config | {"num_experts_per_tok": 8})
        peak = peak_megabytes("quantize", folder, *GPTQ, "--output", f"{folder}-q")
        held(f"GPTQ on a block of {count} experts", peak, 4000)


def length() -> None:
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 32768}
    for kind, own in (("gemma2", {}), ("gpt_oss", {"num_local_experts": 4})):
        config = transformers.AutoConfig.for_model(kind, vocab_size=512, **sizes, **own)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(kind)
        for count in (5120, 32768) if kind == "gemma2" else (5120, 16384):
            np.save("ids.npy", np.random.default_rng(0).integers(512, size=(1, count)))
            peak = peak_megabytes("eval", kind, "--tokens", "ids.npy", "--format", "mxfp8")
            held(f"`eval` of {kind} at {count:,} tokens", peak, 1500)


def text() -> None:
    manual = Path("manual.txt").read_text()
    Path("long.txt").write_text(manual * (200_000_000 // len(manual)))
    run = "eval", language.downloaded(), "--steps", "2", "--length", "64", "--format", "mxfp8"
    short, long = (peak_megabytes(*run, "--text", name) for name in ("manual.txt", "long.txt"))
    held("`eval` on a text of 200 MB", long, round(1.1 * short))


if __name__ == "__main__":
    sections = {section.__name__: section for section in (dense, experts, length, text)}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("manual.txt").write_text(language.texts()[0], encoding="utf-8")
        for name in sys.argv[1:] or sections:
            sections[name]()
    sys.exit(bool(timing.missed))
