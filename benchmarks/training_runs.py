"""The healthy and the harmed training runs by which the alarms of `fpqcli.watch` are judged.

Every run trains on real text with AdamW, warm-up and clipping. A run's number gives its seed. The
rule was set on those with even numbers, so only the odd ones say how well it works.
"""

import argparse
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
from torch import Tensor, nn

import fpqcli

PRETRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
}
VOCABULARY = 2048
BOTH, TRAINING = ("mxfp8", "nvfp4"), ("mxfp8", "nvfp4:train")


@dataclass(frozen=True)
class Run:
    model: str
    width: int = 64
    steps: int = 300
    every: int = 10
    rate: float = 2e-3
    schedule: str = "cosine"
    formats: tuple[str, ...] = BOTH
    lora: bool = False
    dtype: torch.dtype = torch.float32
    #: The share of each sequence, from its start, that the loss leaves out.
    masked: float = 0.0
    #: How many tokens the text is cut to, so that the model can learn it by heart.
    text_tokens: int | None = None
    fault: str | None = None
    #: Where the fault is planted, from which step, and how large it is.
    layer: str | None = None
    start: int = 0
    size: float = 0.0


def tuned(model: str, **options: object) -> Run:
    return Run(model, **{"steps": 36, "every": 3, "rate": 5e-5} | options)


RUNS = [
    Run("llama"),
    Run("llama", 128, formats=TRAINING),
    Run("gpt2", formats=TRAINING),
    Run("gpt2", 128, every=20, steps=500, rate=1e-3),
    Run("moe"),
    Run("moe", 96, formats=TRAINING, rate=3e-3, every=15),
    Run("llama", 256, steps=200, rate=1e-3, schedule="linear"),
    Run("llama", steps=1000, every=50, rate=3e-3, schedule="constant"),
    Run("llama", rate=0.0, steps=100),
    Run("gpt2", rate=0.0, steps=100, every=5),
    Run("llama", steps=60, every=1, formats=TRAINING),
    Run("moe", steps=60, every=2, schedule="constant"),
    Run("gpt2", 96, rate=5e-3, dtype=torch.bfloat16, steps=200),
    Run("llama", 96, rate=5e-3, masked=0.6, schedule="linear"),
    Run("llama", text_tokens=4000, steps=500, every=20, rate=3e-3),
    Run("gpt2", text_tokens=6000, steps=500, every=25, formats=TRAINING),
    tuned("smollm2"),
    tuned("smollm2", lora=True, rate=5e-4, formats=TRAINING),
    tuned("distilgpt2", lora=True, rate=1e-3),
    tuned("distilgpt2", masked=0.5, formats=TRAINING),
    Run("llama", lora=True, rate=5e-3, formats=TRAINING),
    Run("gpt2", 128, lora=True, rate=5e-3, every=25),
    Run("moe", 128, steps=400, every=20, rate=4e-3, masked=0.3),
    Run("gpt2", 192, steps=250, rate=3e-3, schedule="constant"),
    Run("llama", fault="channel", layer="layers.1.mlp.down_proj", start=120, size=4000),
    Run("gpt2", 128, formats=TRAINING, fault="channel", layer="h.2.mlp.c_fc", start=100, size=1500),
    Run(
        "llama",
        128,
        fault="scaled channel",
        layer="layers.2.self_attn.o_proj",
        start=150,
        size=2000,
    ),
    Run(
        "moe",
        every=15,
        fault="scaled channel",
        layer="layers.1.self_attn.q_proj",
        start=90,
        size=5000,
    ),
    Run("gpt2", fault="loud gradient", layer="h.1.mlp.c_fc", start=180, size=1e8),
    Run(
        "llama",
        96,
        formats=TRAINING,
        fault="loud gradient",
        layer="layers.3.mlp.up_proj",
        start=0,
        size=1e6,
    ),
    Run("llama", fault="loud input", layer="layers.2.mlp.down_proj", start=0, size=1e6),
    Run("gpt2", every=20, fault="loud input", layer="h.0.mlp.c_proj", start=140, size=3e5),
    Run("llama", fault="heavy tails", layer="layers.1.self_attn.v_proj", start=150, size=5),
    Run("gpt2", 96, fault="heavy tails", layer="h.3.mlp.c_proj", start=100, size=4),
    Run("gpt2", fault="vanishing", layer="h.2.attn.c_proj", start=200, size=1e-5),
    Run(
        "llama",
        formats=TRAINING,
        fault="vanishing",
        layer="layers.0.mlp.gate_proj",
        start=110,
        size=3e-6,
    ),
    Run("llama", fault="diverging", start=120, size=300),
    Run("gpt2", 128, fault="diverging", start=150, size=200),
    Run("moe", fault="diverging", start=100, size=1000, every=15),
    Run("llama", 128, fault="diverging", start=0, size=100, formats=TRAINING),
    Run("llama", fault="NaN", layer="layers.2.mlp.down_proj", start=140),
    Run("gpt2", fault="NaN", layer="h.1.attn.c_proj", start=210),
]


@cache
def corpus() -> str:
    return "".join(topics.values()) + inspect.getsource(argparse)


def token_ids(model: str) -> Tensor:
    if model in PRETRAINED:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED[model])
        return torch.tensor(tokenizer(corpus(), verbose=False)["input_ids"])
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([corpus()], VOCABULARY, show_progress=False)
    return torch.tensor(tokenizer.encode(corpus()).ids)


def build(run: Run) -> nn.Module:
    if run.model in PRETRAINED:
        return transformers.AutoModelForCausalLM.from_pretrained(
            PRETRAINED[run.model], dtype=torch.float32
        )
    sizes = {
        "hidden_size": run.width,
        "num_hidden_layers": 4,
        "num_attention_heads": run.width // 16,
    }
    sizes |= {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    gated = {"intermediate_size": 3 * run.width, "num_key_value_heads": 2}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": run.width}
    config = {
        "llama": lambda: transformers.LlamaConfig(**sizes, **gated),
        "gpt2": lambda: transformers.GPT2Config(**sizes, n_positions=64),
        "moe": lambda: transformers.Qwen3MoeConfig(**sizes, **gated, **experts),
    }[run.model]()
    return transformers.AutoModelForCausalLM.from_config(config)


class Lora(nn.Module):
    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        outputs, inputs = base.weight.shape[:: 1 if isinstance(base, nn.Linear) else -1]
        self.base_layer = base
        self.lora_A, self.lora_B = nn.Linear(inputs, 16, False), nn.Linear(16, outputs, False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base_layer(x) + 2 * self.lora_B(self.lora_A(x))


def add_lora(model: nn.Module) -> None:
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if name.endswith(("q_proj", "v_proj", "down_proj", "c_attn", "c_fc")):
            model.set_submodule(name, Lora(module))


def plant(run: Run, layer: nn.Module, step: Callable[[], int]) -> None:
    """Hooks the layer, so that from `run.start` on its input or its gradient has the fault."""
    channel = nn.functional.one_hot(
        torch.tensor(37), layer.weight.shape[isinstance(layer, nn.Linear)]
    )

    def grown() -> float:
        """From 8 at the start of the fault to its size at the end of the run."""
        return 8 * (run.size / 8) ** ((step() - run.start) / (run.steps - run.start))

    def first_token(x: Tensor) -> Tensor:
        return nn.functional.one_hot(torch.tensor(0), x[..., 0].numel()).view(*x.shape[:-1], 1)

    def before(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        (x,) = args
        if step() < run.start:
            return x
        if run.fault == "channel":
            return x + channel * grown() * x.detach().std()
        if run.fault == "scaled channel":
            return x * (1 + channel * (grown() - 1))
        if run.fault == "loud input":
            return x * (1 + first_token(x) * run.size)
        return (
            x * torch.where(first_token(x) * channel == 1, torch.nan, 1)
            if run.fault == "NaN"
            else x
        )

    def harmed(gradient: Tensor) -> Tensor:
        if run.fault == "loud gradient":
            return gradient * (first_token(gradient) + 1 / run.size)
        if run.fault == "heavy tails":
            factors = (run.size * torch.randn_like(gradient)).exp()
            return gradient * factors / factors.square().mean().sqrt()
        return (gradient * run.size).half().to(gradient.dtype) / run.size

    def after(_: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor:
        """A channel's fault is taken out of the output, so the loss gives no sign of it."""
        if step() >= run.start and run.fault in ("loud gradient", "heavy tails", "vanishing"):
            y.register_hook(harmed)
        if step() >= run.start and "channel" in run.fault:
            weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
            return y - (args[0] - clean.pop()) @ weight
        return y

    clean: list[Tensor] = []
    layer.register_forward_pre_hook(lambda _, args: clean.__setitem__(slice(None), args))
    layer.register_forward_pre_hook(before)
    layer.register_forward_hook(after)


def train(number: int, folder: Path) -> None:
    run, step = RUNS[number], 0
    torch.manual_seed(number)
    text, model = token_ids(run.model)[: run.text_tokens], build(run).train()
    if run.lora:
        add_lora(model)
    if run.layer:
        plant(run, model.base_model.get_submodule(run.layer), lambda: step)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, run.rate, (0.9, 0.95), weight_decay=0.1)
    batch = 2 if run.model in PRETRAINED else 8
    options = {"formats": run.formats, "every": run.every, "optimizer": optimizer}
    with fpqcli.watch(model, folder, **options) as watcher:
        for step in range(run.steps):
            done = step / run.steps
            decay = {"cosine": 0.55 + 0.45 * math.cos(math.pi * done), "linear": 1 - done}
            rate = run.rate * min(1, 10 * done + 0.01) * decay.get(run.schedule, 1)
            is_diverging = run.fault == "diverging" and step >= run.start
            optimizer.param_groups[0]["lr"] = rate * (run.size if is_diverging else 1)
            ids = text[torch.randint(len(text) - 64, (batch, 1)) + torch.arange(64)]
            labels = ids.masked_fill(torch.arange(64) < 64 * run.masked, -100)
            with torch.autocast("cpu", run.dtype, enabled=run.dtype != torch.float32):
                loss = model(input_ids=ids, labels=labels, use_cache=False).loss
            loss.backward()
            nn.utils.clip_grad_norm_(trainable, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            watcher.record(loss=loss)
