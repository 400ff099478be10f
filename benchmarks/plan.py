"""Measures a plan against keeping the last layers in MXFP8. docs/planning.md has the method.

python benchmarks/plan.py
"""

import io
import json
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BITS, TARGET = 5.45, 0.65
SEQUENCES, LENGTH = 8, 512
#: Where a layer runs within its block. Those with one number are fused.
ORDER = {"q": 0, "k": 0, "v": 0, "o": 1, "gate": 2, "up": 2, "down": 3}


def fpq(*words: object) -> str:
    command = [sys.executable, "-m", "fpqcli", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def timed(*words: object) -> None:
    start = time.perf_counter()
    printed = fpq(*words)
    print(f"fpq {words[0]}: {time.perf_counter() - start:.1f} s\n{printed}", flush=True)


def texts() -> tuple[str, dict[str, str]]:
    """What calibration sees, and what it does not. Some topics repeat others' paragraphs."""
    paragraphs = (
        " ".join(p.split()) for _, text in sorted(topics.items()) for p in text.split("\n\n")
    )
    prose = [
        paragraph
        for paragraph in dict.fromkeys(paragraphs)
        if len(paragraph) > 120 and len(re.findall(r"[^\W\d_]| ", paragraph)) > 0.9 * len(paragraph)
    ]
    third = len(prose) // 3
    licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text()
    held_out = {"manual": "\n\n".join(prose[2 * third :]), "licence": licence}
    return "\n\n".join(prose[:third]), held_out


def last_layers(model: str) -> list[str]:
    """Rules for as many of the last layers in MXFP8 as the budget has room for."""
    rows = json.loads(fpq("size", model, "--tensor", "*_proj.weight", "--json"))["tensors"]
    sizes = {(row["name"], row["format"]): row["total_bytes"] for row in rows}
    small = [row for row in rows if row["format"] == "nvfp4"]
    room = sum(BITS * row["numel"] / 8 - row["total_bytes"] for row in small)
    units: dict[tuple[int, int], list[str]] = {}
    for row in small:
        block, role = re.search(r"\.([0-9]+)\.\w+\.([a-z]+)_proj", row["name"]).groups()
        units.setdefault((int(block), ORDER[role]), []).append(row["name"])
    rules = []
    for _, names in sorted(units.items(), reverse=True):
        if (cost := sum(sizes[n, "mxfp8"] - sizes[n, "nvfp4"] for n in names)) <= room:
            room -= cost
            rules += [f"--rule={name}=mxfp8" for name in names]
    return rules


def load(folder: str | Path) -> torch.nn.Module:
    """compressed-tensors decodes the weights to bf16 and quantizes the inputs as they come."""
    with redirect_stderr(io.StringIO()):  # progress bars
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if quantizer := getattr(model, "hf_quantizer", None):
            quantizer.compressor.decompress_model(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    return model


@torch.no_grad()
def log_probabilities(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens[None], use_cache=False).logits[0].log_softmax(-1)


def mean_kl(model: torch.nn.Module, held_out: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> float:
    divergences = [
        (original.exp() * (original - log_probabilities(model, tokens))).sum(-1)
        for tokens, original in held_out
    ]
    return float(torch.cat(divergences).mean())


def references(model: str, text: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    original = load(model)
    spread = rows[:: max(1, len(rows) // SEQUENCES)][:SEQUENCES]
    return [(row, log_probabilities(original, row)) for row in spread]


def main(work: Path) -> bool:
    model = snapshot_download(MODEL, allow_patterns=["config.json", "*token*", "model.safetensors"])
    calibration, unseen = texts()
    text, dump, plan = work / "calibration.txt", work / "dump", work / "plan.toml"
    text.write_text(calibration, encoding="utf-8")
    (work / "empty.toml").touch()
    timed("capture", model, "--text", text, "--output", dump)
    empty = ("--config", work / "empty.toml")
    timed("plan", model, "--dump", dump, "--bits", BITS, "--output", plan, *empty)
    choices = {
        "all NVFP4": ["--format", "nvfp4", *empty],
        "last layers": ["--format", "nvfp4", *empty, *last_layers(model)],
        "plan": ["--config", plan],
    }
    held_out = {name: references(model, text) for name, text in unseen.items()}
    print(f"\n{'':12} {'MXFP8':>6}", *(f"{'KL, ' + name:>12}" for name in held_out))
    found = {}
    for choice, flags in choices.items():
        out = work / choice
        written = json.loads(
            fpq("quantize", model, "--dump", dump, "--output", out, "--json", *flags)
        )
        fpq("lint", out, "--reference", model, *empty)
        counts = {total["format"]: total["numel"] for total in written["totals"]}
        quantized = load(out)
        found[choice] = [mean_kl(quantized, pairs) for pairs in held_out.values()]
        share = counts.get("mxfp8", 0) / sum(counts.values())
        print(f"{choice:12} {share:6.1%}", *(f"{kl:12.4f}" for kl in found[choice]), flush=True)
    ratios = [a / b for a, b in zip(found["plan"], found["last layers"], strict=True)]
    print(f"{'plan / last':19}", *(f"{ratio:12.3f}" for ratio in ratios))
    print(
        f"{f'at most {TARGET}':19}", *(f"{'met' if r <= TARGET else 'MISSED':>12}" for r in ratios)
    )
    return max(ratios) <= TARGET


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(Path(folder)))
