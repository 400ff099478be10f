"""One of two ranks. It takes a step under each kind of parallelism, with a log for each."""

import sys

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import fpqcli
from support.models import Net
from support.tensors import gaussian

mesh = init_device_mesh("cpu", (2,))
rank = distributed.get_rank()
for kind in sys.argv[1:]:
    model, x = Net(), gaussian(128, 32)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif kind.startswith("fsdp"):
        for module in (model.layers[0].up_proj, *model.layers, model):
            fully_shard(module, mesh=mesh)
    else:
        styles = dict.fromkeys(("gate_proj", "up_proj"), parallel.ColwiseParallel())
        for block in model.layers:
            parallel.parallelize_module(
                block, mesh, styles | {"down_proj": parallel.RowwiseParallel()}
            )
    if kind.endswith("compiled"):
        for block in model.layers:
            block.compile(backend="aot_eager", fullgraph=kind.startswith("tp"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with fpqcli.watch(model, kind, formats="mxfp8", optimizer=optimizer) as watcher:
        model(x if kind.startswith("tp") else x.chunk(2)[rank]).square().sum().backward()
        optimizer.step()
    assert not watcher.findings, watcher.findings
distributed.destroy_process_group()
