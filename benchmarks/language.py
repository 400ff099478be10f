"""The model, the texts and the independent path that the benchmarks of model quality share."""

import io
import sysconfig
from contextlib import redirect_stderr
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from fpqcli.models.text.corpus import open_corpus
from fpqcli.models.text.sequences import sequences

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def downloaded(name: str = MODEL) -> str:
    return snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


def texts() -> tuple[str, dict[str, str]]:
    """What calibration sees, and two other kinds of text. All come with Python."""
    library = Path(sysconfig.get_path("stdlib"))
    unseen = {"licence": library / "LICENSE.txt", "code": library / "argparse.py"}
    manual = "\n\n".join(text for _, text in sorted(topics.items()))
    return manual, {kind: file.read_text(encoding="utf-8") for kind, file in unseen.items()}


def saved_ids(model: str, text: str, shape: tuple[int, int], path: Path) -> Path:
    path.with_suffix(".txt").write_text(text, encoding="utf-8")
    corpus = open_corpus([path.with_suffix(".txt")])
    np.save(path, sequences(AutoTokenizer.from_pretrained(model), corpus, *shape))
    return path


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
def independent_figures(original: torch.nn.Module, folder: Path, ids: Path) -> tuple[float, float]:
    """The mean KL divergence and the perplexity of a checkpoint, with no code of fpq's."""
    quantized, divergences, losses = load(folder), [], []
    for tokens in torch.from_numpy(np.load(ids)):
        p, q = (
            m(tokens[None], use_cache=False).logits[0].log_softmax(-1)
            for m in (original, quantized)
        )
        divergences.append((p.exp() * (p - q)).sum(-1))
        losses.append(-q[:-1].gather(1, tokens[1:, None]))
    return float(torch.cat(divergences).mean()), float(torch.cat(losses).mean().exp())
