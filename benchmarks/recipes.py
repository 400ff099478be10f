"""What an emulated step costs, and whether `compare_recipes` predicts how a run will end.

python benchmarks/recipes.py [cost] [prediction]

`prediction` trains a Llama of 1.1 million weights on Python's standard library, for less than one
pass, under each recipe with each of three seeds. A seed sets the weights and the batches. Recipes
are compared on the exact run's weights after a fifth of its steps.
"""

import argparse
import math
import sysconfig
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from torch import Tensor, nn

import fpqcli
import timing
from fpqcli import Recipe
from language import MODEL

STEPS, BATCH, LENGTH, VOCABULARY, SEEDS, COMPARED_BATCHES = 600, 16, 64, 1024, 3, 32
RECIPES = [
    "mxfp8",
    "nvfp4:train",
    "nvfp4",
    "mxfp4",
    Recipe("no-sr", base="nvfp4:train", dgrad=("nvfp4", "nvfp4:2d"), wgrad=("nvfp4:rht",) * 2),
    Recipe("backward", base="nvfp4:train", fprop=("bfloat16", "bfloat16")),
]
#: Each maps a figure to a number that is larger for a worse recipe.
FIGURES = {
    "loss_gap": lambda x: x,
    "grad_cosine": lambda x: -x,
    "grad_gain": lambda x: abs(1 - x),
    "summed_cosine": lambda x: -x,
    "summed_gain": lambda x: abs(1 - x),
    "noise_ratio": lambda x: x,
}


def with_torchao(layer: nn.Linear, undo: ExitStack) -> None:
    from torchao.prototype.moe_training.mxfp8_linear import mx_mm
    from torchao.prototype.mx_formats import config
    from torchao.quantization.quantize_.common.kernel_preference import KernelPreference

    casts = config.MXFP8Dim0CastKernelChoice.TORCH, config.MXFP8Dim1CastKernelChoice.TORCH
    how = 32, KernelPreference.EMULATED, *casts, config.ScaleCalculationMode.RCEIL, False
    layer.forward = lambda x: mx_mm.apply(x, layer.weight, *[torch.float8_e4m3fn] * 3, *how)
    undo.callback(delattr, layer, "forward")


def cost() -> None:
    """A step is both passes and AdamW, on 1,024 tokens in fp32. The head stays exact."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    ids = torch.randint(1000, (2, 512))

    def step() -> None:
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()

    def emulated(recipe: str) -> None:
        with fpqcli.emulate(model, recipe, exclude="lm_head"):
            step()

    def by_torchao() -> None:
        with ExitStack() as undo:
            for layer in (m for m in model.model.modules() if isinstance(m, nn.Linear)):
                with_torchao(layer, undo)
            step()

    jobs = {name: lambda name=name: emulated(name) for name in ("nvfp4:train", "mxfp8")}
    times = timing.timed({"plain": step, **jobs, "torchao": by_torchao}, 3)
    for name in jobs:
        timing.within(f"A step in {name}", times[name], "a plain step", times["plain"], 1.4)
    timing.faster("A step in mxfp8", times["mxfp8"], "torchao's emulation", times["torchao"], 3)


@cache
def text_ids() -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [file.read_text(encoding="utf-8") for file in files]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCABULARY, show_progress=False)
    ids = torch.tensor([n for encoded in tokenizer.encode_batch(texts) for n in encoded.ids])
    return ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)


def train(recipe: str | Recipe, seed: int) -> tuple[float, list[dict]]:
    """The loss on unseen text at the end, under the recipe, and an exact run's early comparison."""
    torch.manual_seed(seed)
    batches = text_ids()[torch.randperm(len(text_ids()))].split(BATCH)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, **sizes)
    model, early = transformers.LlamaForCausalLM(config), []
    optimizer = torch.optim.AdamW(model.parameters(), 0, (0.9, 0.95), weight_decay=0.1, fused=True)
    unseen = batches[STEPS : STEPS + 2 * COMPARED_BATCHES]

    def loss_of(ids: Tensor) -> Tensor:
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    with fpqcli.emulate(model, recipe, exclude="lm_head", seed=seed):
        for step in range(STEPS):
            if recipe == "bfloat16" and step == STEPS // 5:
                options = {"formats": RECIPES, "exclude": "lm_head"}
                early = fpqcli.compare_recipes(model, loss_of, unseen[::2], **options).recipes
            decay = 0.55 + 0.45 * math.cos(math.pi * step / STEPS)
            optimizer.param_groups[0]["lr"] = 2e-3 * min(1, (step + 1) / 50) * decay
            loss_of(batches[step]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return float(np.mean([float(loss_of(ids)) for ids in unseen])), early


def prediction() -> None:
    exact, early = zip(*(train("bfloat16", seed) for seed in range(SEEDS)), strict=True)
    print(f"The exact runs end at a loss of {np.mean(exact):.3f}.")
    print("| Recipe | Final loss gap |", " | ".join(FIGURES), "|")
    finals, said = [], []
    for n, recipe in enumerate(RECIPES):
        gaps = np.array([train(recipe, seed)[0] for seed in range(SEEDS)]) - exact
        finals.append(gaps.mean())
        said.append({key: np.mean([rows[n][key] for rows in early]) for key in FIGURES})
        final = f"{gaps.mean():.4f} +- {gaps.std(ddof=1) / math.sqrt(SEEDS):.4f}"
        print(f"| {recipe} | {final} |", *(f"{x:.4f} |" for x in said[-1].values()), flush=True)
    pairs = [(a, b) for a in range(len(finals)) for b in range(a)]
    for key, badness in FIGURES.items():
        right = sum(
            (badness(said[a][key]) - badness(said[b][key])) * (finals[a] - finals[b]) > 0
            for a, b in pairs
        )
        print(f"{key} puts {right} of {len(pairs)} pairs in the final order.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "prediction"])
    for part in parser.parse_args().parts:
        {"cost": cost, "prediction": prediction}[part]()
