"""Tiny random models, their dumps, and what quantization does to their layers by plain torch."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

import fpqcli
from support import oracle
from support.cli import saved
from support.tensors import gaussian


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(32, 64), nn.Linear(32, 64, bias=False)
        self.down_proj = nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Net(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.layers = nn.Sequential(*(Block() for _ in range(depth)))

    def forward(self, x):
        return self.layers(x)


def loss_of(model, x):
    return model(x).square().mean()


def batches(count=2, tokens=6):
    return [gaussian(2, tokens // 2, 32, seed=n) * (1 + n) for n in range(count)]


def captured(model, inputs, backward=True, folder="dump", **options):
    """Saves the model as net.safetensors and its dump beside it."""
    with fpqcli.capture(model, folder, **options):
        for x in inputs:
            loss = loss_of(model, x)
            if backward:
                loss.backward()
    return saved(Path(folder).with_name("net.safetensors"), model.state_dict())


def observed(model, inputs):
    """For each linear layer, its inputs and its outputs' gradients, a row for each token."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    calls = {name: [] for name in layers}
    hooks = [
        layer.register_forward_hook(lambda _, a, y, name=name: calls[name].append((a[0], y)))
        for name, layer in layers.items()
    ]
    total = sum(loss_of(model, x) for x in inputs)
    for hook in hooks:
        hook.remove()

    def rows(tensors):
        return torch.cat([tensor.detach().flatten(0, -2) for tensor in tensors])

    return {
        name: (
            rows(x for x, _ in pairs),
            rows(torch.autograd.grad(total, [y for _, y in pairs], retain_graph=True)),
        )
        for name, pairs in calls.items()
    }


def decoded(x, fmt, amax=None):
    blocks = oracle.quantized_blocks(x.detach().float().numpy(), fmt, amax)
    return torch.tensor(np.concatenate([q for _, q, _, _ in blocks]).reshape(x.shape))


def output_sums(weight, x, gradient, fmt, weight_only=False, weight_amax=None):
    """Of the squares of the output, of its error, and of gradient times error."""
    exact = x.double() @ weight.detach().double().T
    inputs = x.double() if weight_only else decoded(x, fmt)
    error = inputs @ decoded(weight, fmt, weight_amax).T - exact
    return np.array([float(v.square().sum()) for v in (exact, error, gradient * error)])


def language_model(kind="llama", dtype=torch.bfloat16, **changes):
    import transformers

    settings = {"vocab_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings |= {"hidden_size": 64, "max_position_embeddings": 48, "initializer_range": 0.1}
    settings |= {"bos_token_id": 0, "eos_token_id": 0}
    if kind != "gpt2":
        settings |= {"intermediate_size": 96, "num_key_value_heads": 1}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **settings | changes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_language_model(model, folder, **options):
    """With a tokenizer whose words are w0 to w63."""
    import tokenizers
    import transformers

    model.save_pretrained(folder, **options)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return Path(folder)


def write_text(path, count):
    tokens = torch.randint(64, (count,), generator=torch.Generator().manual_seed(count))
    Path(path).write_text(" ".join(f"w{n}" for n in tokens.tolist()))
    return tokens


#: Settings for small models of each kind, whose sizes are whole numbers of any block.
_FOUR_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "llama": {},
    "gpt_neox": {},
    "mixtral": _FOUR_EXPERTS,
    "granitemoe": _FOUR_EXPERTS,
    "gpt_oss": _FOUR_EXPERTS | {"head_dim": 64},
    "llama4_text": _FOUR_EXPERTS
    | {"intermediate_size_mlp": 128, "head_dim": 64, "pad_token_id": 0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "olmo_hybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_allow_neg_eigval": False,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
    },
}


def saved_architecture(kind, folder="model", **changes):
    """Saves a small model. Qwen3 and OLMo keep transformers' own names, and so Qwen3 its stacks."""
    sizes = {"hidden_size": 128, "intermediate_size": 192}
    model = language_model(kind, **sizes | ARCHITECTURES[kind] | changes)
    save_language_model(
        model, folder, save_original_format=kind not in ("qwen3_moe", "olmo_hybrid")
    )
    return model
