"""A model's figures by plain transformers, which shares no code with `fpq eval`."""

import torch

from support.cli import report

IDS = ("--tokens", "ids.npy")


def evaluated(*args, status=0):
    """By variant."""
    return {row["variant"]: row for row in report("eval", *args, *IDS, status=status)["models"]}


def log_probabilities(model, ids):
    with torch.no_grad():
        return torch.nn.Module.float(model)(torch.tensor(ids)).logits.double().log_softmax(-1)


def figures(exact, other, ids):
    kl = (exact.exp() * (exact - other)).sum(-1)
    following = torch.tensor(ids)[:, 1:, None]
    ours, theirs = (float((-p[:, :-1].gather(2, following).mean()).exp()) for p in (other, exact))
    return {
        "kl_mean": float(kl.mean()),
        "kl_p99": float(kl.quantile(0.99)),
        "kl_max": float(kl.max()),
        "perplexity": ours,
        "reference_perplexity": theirs,
        "top1_agreement_pct": 100 * float((exact.argmax(-1) == other.argmax(-1)).double().mean()),
    }


def loaded(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
