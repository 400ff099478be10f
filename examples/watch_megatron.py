"""Watches a small mixture of experts in Megatron, with its experts divided among the ranks.

    torchrun --nproc-per-node 2 examples/watch_megatron.py runs/fpq
    fpq stats runs/fpq

In Megatron-LM's own loop, pass the list of model chunks, and `start_step=args.iteration`.
"""

import os
import sys

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import fpqcli

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
parallel = {"expert_model_parallel_size": torch.distributed.get_world_size()}
parallel_state.initialize_model_parallel(**parallel)
tensor_parallel.model_parallel_cuda_manual_seed(0)

bf16 = {"bf16": True, "params_dtype": torch.bfloat16}
sizes = {"num_layers": 2, "hidden_size": 128, "num_attention_heads": 4, "num_moe_experts": 4}
config = TransformerConfig(
    **sizes, **bf16, **parallel, add_bias_linear=False, use_cpu_initialization=True
)
model = GPTModel(config, get_gpt_layer_local_spec(num_experts=4), 256, 64).cuda()
model = DistributedDataParallel(
    config, DistributedDataParallelConfig(), Float16Module(config, model)
)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, clip_grad=0.0, **bf16), [model])
positions = torch.arange(64).expand(4, 64).cuda()
mask = torch.ones(1, 1, 64, 64, dtype=torch.bool).triu(1).cuda()

with fpqcli.watch([model], sys.argv[1], every=2, optimizer=optimizer) as watcher:
    for _ in range(5):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        tokens = torch.randint(256, (4, 65)).cuda()
        loss = model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:]).mean()
        loss.backward()
        model.finish_grad_sync()
        optimizer.step()
        watcher.record(loss=loss)
torch.distributed.destroy_process_group()
