"""Says how closely an embedding model's output stays to its own in MXFP8 and in NVFP4.

python examples/emulate_embeddings.py sentence-transformers/all-MiniLM-L6-v2
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import fpqcli

SENTENCES = [
    "The train to the coast leaves at nine.",
    "Each block of sixteen values shares one scale.",
    "She planted tomatoes along the south wall.",
]

model, tokenizer = (kind.from_pretrained(sys.argv[1]) for kind in (AutoModel, AutoTokenizer))


@torch.no_grad()
def embeddings() -> torch.Tensor:
    """Runs each sentence alone, so that no other sentence and no padding sets its tensor scales."""
    states = (model(**tokenizer(text, return_tensors="pt"))[0] for text in SENTENCES)
    return torch.cat([state.mean(1) for state in states])


exact, cosines = embeddings(), {}
for fmt in ("mxfp8", "nvfp4"):
    with fpqcli.emulate(model, fmt):
        cosines[fmt] = float(torch.cosine_similarity(embeddings(), exact).mean())
    print(f"{fmt}: the mean cosine with the exact embeddings is {cosines[fmt]:.4f}")
