"""The time and the memory of `fpq eval`. docs/performance.md has the method.

python benchmarks/evaluate.py [time] [memory] [shares] [explaining]
"""

import contextlib
import json
import sys
import tempfile
from fnmatch import fnmatchcase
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
#: The kinds of layer that can be quantized alone.
KINDS = "*.[qkv]_proj*", "*.o_proj*", "*.[gu]*_proj*", "*.down_proj*"


def times() -> None:
    model, text = language.downloaded(), language.texts()[0]
    ids = language.saved_ids(model, text, (8, 512), Path("ids.npy"))
    original, tokens = language.load(model), torch.from_numpy(np.load(ids))
    write = partial(fpqcli.quantize, model, formats="nvfp4", method="nearest", force=True)
    Path("text.txt").write_text(text, encoding="utf-8")
    write(calibrate="text.txt", steps=4, output="q")

    @torch.inference_mode()
    def forward() -> None:
        for row in tokens:
            original(row[None], use_cache=False)

    def independent() -> None:
        write(output="again")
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


def shares() -> None:
    """Holds the shares of `--explain` to the whole KL, and to runs that quantize one kind alone."""
    for name in (language.MODEL, language.MODEL.replace("135M", "360M")):
        model = language.downloaded(name)
        ids = language.saved_ids(model, language.texts()[1]["code"], (4, 256), Path("ids.npy"))
        run = partial(fpqcli.evaluate, model, tokens=ids, formats="nvfp4,mxfp4")
        whole = run(explain=True)
        for kind in ("*", *KINDS):
            for row in (whole if kind == "*" else run(tensors=kind)).models:
                own = (s for s in whole.document["shares"] if s["variant"] == row["variant"])
                total = sum(share["kl"] for share in own if fnmatchcase(share["name"], kind))
                ratio, most = total / row["kl_mean"], 0.1 if kind == "*" else 0.2
                work = f"{name.partition('/')[2]}, {row['variant']}, shares of {kind}"
                figures = f"{total:.4f}", f"a KL of {row['kl_mean']:.4f}", f"{ratio:.2f}"
                timing.line(work, *figures, f"1 +- {most}", abs(ratio - 1) <= most)


def explaining() -> None:
    model = language.downloaded()
    ids = language.saved_ids(model, language.texts()[0], (4, 512), Path("ids.npy"))
    original, tokens = language.load(model), torch.from_numpy(np.load(ids))
    run = partial(fpqcli.evaluate, model, tokens=ids, formats="nvfp4")
    jobs = {
        "plain": torch.inference_mode()(lambda: [original(row[None]) for row in tokens]),
        "without": run,
        "with": partial(run, explain=True),
    }
    plain, without, explained = timing.timed(jobs, 3).values()
    timing.within("What --explain adds", explained - without, "a plain forward pass", plain, 4)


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
    size = sum(file.stat().st_size for file in folder.iterdir()) / 1e9
    for flags, most in (([], 2000), (["--explain"], 3000)):
        peak = peak_megabytes("eval", folder, "--tokens", "ids.npy", "--format", "nvfp4", *flags)
        figures = f"{peak:,.0f} MB", f"a model of {size:.1f} GB", "", f"{most:,} MB"
        timing.line(" with ".join(["Peak memory", *flags]), *figures, peak <= most)


if __name__ == "__main__":
    sections = {"time": times, "memory": memory, "shares": shares, "explaining": explaining}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for section in sys.argv[1:] or sections:
            sections[section]()
    sys.exit(bool(timing.missed))
