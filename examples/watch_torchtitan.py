"""Watches torchtitan 0.3's small DeepSeek V3, with its grouped experts and its optimizers.

    python examples/watch_torchtitan.py runs/fpq
    fpq stats runs/fpq

In torchtitan's own Trainer, put `trainer.train()` in the block, with `trainer.model_parts` and
`optimizer=trainer.optimizers`. Turn its CUDA graphs off, since no hook runs in a replay.
"""

import sys

import torch
from torchtitan.components.optimizer import default_adamw
from torchtitan.models.deepseek_v3 import model_registry

import fpqcli

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
config = model_registry("debugmodel").model
config.layers = config.layers[:2]
with torch.device("meta"):
    model = config.build()
model.to_empty(device=device)
with torch.no_grad():
    model.init_weights(buffer_device=device)
adamw = default_adamw(lr=8e-4)
adamw.implementation = "foreach"
optimizers = adamw.build(model_parts=[model])
positions = torch.arange(64, device=device).expand(2, 64)

with fpqcli.watch([model], sys.argv[1], every=2, optimizer=optimizers) as watcher:
    for _ in range(5):
        optimizers.zero_grad()
        tokens = torch.randint(2048, (2, 65), device=device)
        masks = model.get_attention_masks(positions)
        logits = model(tokens[:, :-1], positions=positions, attention_masks=masks)
        loss = torch.nn.functional.cross_entropy(logits.float().mT, tokens[:, 1:])
        loss.backward()
        optimizers.step()
        watcher.record(loss=loss)
