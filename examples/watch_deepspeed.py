"""Watches a small Qwen3 mixture of experts under DeepSpeed's ZeRO-3.

torchrun --nproc-per-node 2 examples/watch_deepspeed.py runs/fpq
fpq stats runs/fpq
"""

import sys

import deepspeed
import torch
import transformers
from deepspeed.utils import set_z3_leaf_modules

import fpqcli

sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 256}
experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **experts))
set_z3_leaf_modules(model, [type(model.model.layers[0].mlp)])
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 3},
}
adamw = torch.optim.AdamW(model.parameters(), 1e-3)
engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=config)

options = {"every": 2, "optimizer": optimizer, "start_step": engine.global_steps}
with fpqcli.watch(engine, sys.argv[1], **options) as watcher:
    for _ in range(10):
        tokens = torch.randint(256, (2, 64), device=engine.device)
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        watcher.record(loss=loss)
torch.distributed.destroy_process_group()
