"""Two ranks, whose emulated gradients must be the mean of what each rank's batch gives alone."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import fpqcli
from support.models import Net, loss_of
from support.tensors import gaussian

dist.init_process_group("gloo")
batches, alone = [gaussian(24 + n, 32, seed=n) for n in range(2)], Net()
with fpqcli.emulate(alone, "nvfp4"):
    (sum(loss_of(alone, x) for x in batches) / 2).backward()
own = batches[dist.get_rank()]
figures = fpqcli.compare_recipes(alone, lambda x: loss_of(alone, x), [own], formats="nvfp4").recipes

sharded = Net()
for module in (*sharded.layers, sharded):
    fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
for model in (torch.nn.parallel.DistributedDataParallel(Net()), sharded):
    report = fpqcli.compare_recipes(model, lambda x, m=model: loss_of(m, x), [own], formats="nvfp4")
    assert report.recipes == figures, (report.recipes, figures)
    assert all(p.grad is None for p in model.parameters())
    with fpqcli.emulate(model, "nvfp4"):
        loss_of(model, own).backward()
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        gradient = ours.grad.full_tensor() if model is sharded else ours.grad
        torch.testing.assert_close(gradient, expected.grad)
dist.destroy_process_group()
