"""The time and the memory of `fpq eval`. docs/performance.md has the method.

python benchmarks/evaluate.py [time] [memory]
"""

import contextlib
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import fpqcli
import language
import synthetic
import timing
from scale import peak_megabytes

LAYERS, VOCABULARY, HIDDEN = 16, 64_000, 4096


def times() -> None:
    model, text = language.downloaded(), language.texts()[0]
    ids = language.saved_ids(model, text, (8, 512), Path("ids.npy"))
    original, tokens = language.load(model), torch.from_numpy(np.load(ids))
    fpqcli.quantize(model, formats="nvfp4", calibrate="self", steps=8, length=8, output="q")

    @torch.inference_mode()
    def forward() -> None:
        for row in tokens:
            original(row[None], use_cache=False)

    def independent() -> None:
        fpqcli.quantize(model, formats="nvfp4", output="again", force=True)
        language.independent_figures(original, Path("q"), ids)

    run = partial(fpqcli.evaluate, model, tokens=ids)
    jobs = {
        "plain": forward,
        "one": partial(run, formats="nvfp4"),
        "two": partial(run, formats="nvfp4,nvfp4:1x32"),
        "quarter": partial(run, formats="nvfp4", steps=2),
        "independent": independent,
    }
    plain, one, two, quarter, peer = timing.timed(jobs, 3).values()
    timing.within(
        "One more NVFP4 variant, with its inputs", two - one, "a plain forward pass", plain, 1.5
    )
    timing.faster("The same", two - one, "the independent path, less its original", peer - plain, 3)
    timing.faster("A whole run with one variant", one, "the whole independent path", peer, 3)
    timing.within("Four times the tokens", one, "1,024 tokens", quarter, 4)


def memory() -> None:
    """A model of 8 GB, with the blocks of Llama 3 8B."""
    arrays = dict(synthetic.dense(LAYERS))
    norms = [f"model.layers.{n}.post_attention_layernorm.weight" for n in range(LAYERS)]
    arrays |= dict.fromkeys([*norms, "model.norm.weight"], ("BF16", (HIDDEN,)))
    arrays |= dict.fromkeys(
        ("model.embed_tokens.weight", "lm_head.weight"), ("BF16", (VOCABULARY, HIDDEN))
    )
    folder = synthetic.write(Path("large"), arrays)
    config = {"model_type": "llama", "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    config |= {"hidden_size": HIDDEN, "intermediate_size": 14336, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps(config))
    np.save("ids.npy", np.random.default_rng(0).integers(VOCABULARY, size=(2, 64)))
    peak = peak_megabytes("eval", folder, "--tokens", "ids.npy", "--format", "nvfp4")
    size = sum(file.stat().st_size for file in folder.iterdir()) / 1e9
    timing.line(
        "Peak memory", f"{peak:,.0f} MB", f"a model of {size:.1f} GB", "", "2,000 MB", peak <= 2000
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for section in sys.argv[1:] or ("time", "memory"):
            {"time": times, "memory": memory}[section]()
    sys.exit(bool(timing.missed))
