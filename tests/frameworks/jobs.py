"""Jobs in the real frameworks, each of which asserts what `fpqcli.watch` logged."""

import json
import math
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fpqcli
from frameworks import on_cpu
from support.cli import ROOT
from support.models import Net
from support.tensors import gaussian
from support.watching import assert_layer_is, keyed, logged


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def steps_of(folder):
    return sorted({row["step"] for row in logged(folder, rank())})


def example(framework):
    getattr(on_cpu, framework, lambda: None)()
    sys.argv[1:] = ["log"]
    return runpy.run_path(str(ROOT / "examples" / f"watch_{framework}.py"))


def megatron_model(dtype=torch.bfloat16, **parallel):
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    if not dist.is_initialized():
        on_cpu.megatron()
        dist.init_process_group("gloo")
        parallel_state.initialize_model_parallel(**parallel)
    torch.manual_seed(0)
    precision = {"bf16" if dtype == torch.bfloat16 else "fp16": True, "params_dtype": dtype}
    sizes = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "pipeline_dtype": dtype}
    config = TransformerConfig(**sizes, **precision, **parallel, use_cpu_initialization=True)
    ends = {"pre_process": parallel_state.is_pipeline_first_stage()}
    ends["post_process"] = parallel_state.is_pipeline_last_stage()
    model = Float16Module(config, GPTModel(config, get_gpt_layer_local_spec(), 128, 32, **ends))
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    settings = OptimizerConfig(lr=1e-3, clip_grad=0.0, initial_loss_scale=64, **precision)
    return model, get_megatron_optimizer(settings, [model])


def megatron_step(model, optimizer, *factors):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    for factor in factors:
        ids, mask = torch.randint(128, (2, 32)), torch.ones(1, 1, 32, 32, dtype=torch.bool).triu(1)
        loss = model(ids, torch.arange(32).expand(2, 32), mask, labels=ids).mean()
        optimizer.scale_loss(loss * factor).backward()
    model.finish_grad_sync()
    optimizer.step()


def megatron_overflows():
    for dtype, factor in ((torch.bfloat16, torch.nan), (torch.float16, 1e9)):
        model, optimizer = megatron_model(dtype)
        with fpqcli.watch(model, folder := str(dtype), optimizer=optimizer):
            for factors in ((1, 1), (factor, 1), (1, 1))[: 2 + (dtype == torch.float16)]:
                megatron_step(model, optimizer, *factors)
        assert fpqcli.check(folder).passed == (dtype == torch.float16)
    assert (steps_of("torch.bfloat16"), steps_of("torch.float16")) == ([0, 1], [0, 2])


def megatron_stages():
    model, _ = megatron_model(pipeline_model_parallel_size=2)
    with fpqcli.watch([model], "log") as watcher:
        model.module.module.set_input_tensor(gaussian(32, 2, 64).bfloat16())
        ids, mask = torch.randint(128, (2, 32)), torch.ones(1, 1, 32, 32, dtype=torch.bool).triu(1)
        model(ids, torch.arange(32).expand(2, 32), mask).float().square().mean().backward()
        watcher.step()
    assert f"decoder.layers.{rank()}.mlp.linear_fc1" in {row["name"] for row in watcher.rows}


def megatron_sequence_parallel():
    on_cpu.megatron()
    from megatron.core import ModelParallelConfig, parallel_state
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(2)
    config = ModelParallelConfig(2, sequence_parallel=True, use_cpu_initialization=True)
    options = {"config": config, "init_method": torch.nn.init.normal_, "bias": False}
    first = ColumnParallelLinear(32, 64, **options)
    second = RowParallelLinear(64, 32, input_is_parallel=True, skip_bias_add=False, **options)
    model = torch.nn.ModuleDict({"first": first, "second": second})
    x, gradient = gaussian(32, 2, 32), gaussian(32, 2, 32, seed=1)
    x[20] *= 50  # Only rank 1 holds the token that sets the tensor scale.

    def run():
        hidden = first(x.chunk(2)[rank()].clone().requires_grad_())[0]
        hidden.retain_grad()
        second(hidden)[0].backward(gradient.chunk(2)[rank()])
        return hidden

    with fpqcli.watch(model, "log", formats="nvfp4") as watcher:
        hidden = run()
        watcher.step()
    for name, inputs, outputs in (("first", x, hidden.grad), ("second", hidden.detach(), gradient)):
        operands = inputs.flatten(0, 1), model[name].weight, outputs.flatten(0, 1)
        assert_layer_is(watcher.rows, name, *operands, "nvfp4")
    # A rank that watches alone must not wait for the other.
    if rank():
        run()
    else:
        with pytest.warns(RuntimeWarning, match="no wgrad"), fpqcli.watch(model, "alone"):
            run()
    dist.barrier()


def torchtitan_experts():
    from torchtitan.models.common.moe import GroupedExperts

    torch.manual_seed(0)
    experts = GroupedExperts.Config(dim=64, hidden_dim=32, num_experts=3).build()
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    x, gradient = (gaussian(96, 64, seed=n).bfloat16() for n in range(2))
    with fpqcli.watch(experts, "log", formats="mxfp8") as watcher:
        experts(x, torch.tensor([32, 0, 64])).backward(gradient)
    w1, w3, w2 = (
        w[2].detach().bfloat16() for w in (experts.w1_EFD, experts.w3_EFD, experts.w2_EDF)
    )
    gate, up = ((x[32:] @ w.T).requires_grad_() for w in (w1, w3))
    ((hidden := torch.nn.functional.silu(gate) * up) @ w2.T).backward(gradient[32:])
    assert {row["name"] for row in watcher.rows} == {f"{n}.w{k}" for n in "02" for k in "123"}
    assert_layer_is(watcher.rows, "2.w3", x[32:].float(), w3.float(), up.grad.float())
    assert_layer_is(
        watcher.rows, "2.w2", *(t.detach().float() for t in (hidden, w2, gradient[32:]))
    )


def emulating(framework):
    """An example's model has the same loss under a recipe for the backward pass alone."""
    if framework == "megatron":
        model, _ = megatron_model(tensor_model_parallel_size=dist_size())
        ids, mask = torch.randint(128, (2, 32)), torch.ones(1, 1, 32, 32, dtype=torch.bool).triu(1)

        def loss_of(ids):
            return model(ids, torch.arange(32).expand(2, 32), mask, labels=ids).mean()

        model.eval()
    else:
        found = example(framework)
        model, ids, positions = found["model"], found["tokens"], found["positions"]

        def loss_of(ids):
            logits = model(ids[:, :-1], positions=positions, attention_masks=found["masks"])
            return torch.nn.functional.cross_entropy(logits.float().mT, ids[:, 1:])

    backward = fpqcli.Recipe("backward", base="mxfp8", fprop=("bfloat16", "bfloat16"))
    exact, wide, narrow = fpqcli.compare_recipes(
        model, loss_of, [ids], formats=[backward, "mxfp8", "nvfp4:train"]
    ).recipes
    assert exact["loss"] == pytest.approx(float(loss_of(ids)), rel=2e-3)
    assert exact["loss_gap"] == 0
    assert 1 > exact["grad_cosine"] > wide["grad_cosine"] > 0.95
    assert wide["grad_cosine"] > narrow["grad_cosine"] > 0.5

    def weight_gradients():
        getattr(model, "zero_grad_buffer", model.zero_grad)()
        loss_of(ids).backward()
        matrices = (p for p in model.parameters() if p.dim() > 1)
        return [getattr(p, "main_grad", p.grad).flatten().float().clone() for p in matrices]

    own = weight_gradients()
    with fpqcli.emulate(model, backward):
        for ours, theirs in zip(weight_gradients(), own, strict=True):
            assert (ours - theirs).norm() <= 0.15 * theirs.norm()


def lm_eval_scores():
    sys.argv[1:] = ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    found = runpy.run_path(str(ROOT / "examples/emulate_lm_eval.py"))
    model, encode = found["model"].model, found["model"].tokenizer.encode

    def loss(country, city):
        start = len(encode(prompt := f"The capital of {country} is"))
        ids = torch.tensor([encode(f"{prompt} {city}")])
        logits = model(ids[:, :-1]).logits[0, start - 1 :]
        return float(torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="sum"))

    assert len({scores["perplexity"] for scores in found["scores"].values()}) == 3
    for fmt, scores in found["scores"].items():
        with torch.no_grad(), fpqcli.emulate(model, fmt, exclude="lm_head"):
            losses = [loss(*pair) for pair in found["CAPITALS"].items()]
        assert math.log(scores["perplexity"]) == pytest.approx(sum(losses) / len(losses), rel=0.01)


def dist_size():
    return int(os.environ["WORLD_SIZE"])


def deepspeed_steps():
    import deepspeed

    for stage in (1, 2, 3):
        model = Net()
        adamw = torch.optim.AdamW([{"params": block.parameters()} for block in model.layers])
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
        config["zero_optimization"] = {"stage": stage}
        engine, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=config)
        with pytest.raises(fpqcli.FpqError, match="several times in a step"):
            fpqcli.watch(model, "refused", optimizer=adamw)
        given = [adamw, engine, engine.optimizer][stage - 1]
        with fpqcli.watch(engine, folder := str(stage), optimizer=given, start_step=1001, every=10):
            for n in range(40):
                engine.backward(engine(gaussian(32, 32, seed=n)).square().mean())
                engine.step()
        assert steps_of(folder) == [1010, 1020]
        rows = keyed([row for row in logged(folder, rank()) if row["step"] == 1010])
        assert rows["layers.0.up_proj", "input", "mxfp8", "rowwise"]["shape"] == [64, 32]
        assert rows["layers.1.down_proj", "dgrad", "mxfp8", "rowwise"]["sqnr_db"] > 20


def lightning_steps():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(1)

        def training_step(self, x):
            self.losses.append(float((loss := self.net(x).square().mean()).detach()))
            return loss

        def validation_step(self, x):
            self.net(1000 * x)

        def configure_optimizers(self):
            self.losses = []
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(module, *callbacks):
        data = torch.utils.data.DataLoader([gaussian(32, 32, seed=n) for n in range(10)], None)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            max_epochs=1, accumulate_grad_batches=2, callbacks=list(callbacks), **quiet
        )
        trainer.fit(module, data, data)

    fit(first := Module(), fpqcli.LightningWatch("callback", every=2))
    with fpqcli.watch(module := Module(), "around", every=2):
        fit(module)
    for folder in ("callback", "around"):
        inputs = [
            r for r in logged(folder) if (r["name"], r["role"]) == ("net.layers.0.up_proj", "input")
        ]
        assert [(row["step"], row["shape"]) for row in inputs[::4]] == [
            (n, [64, 32]) for n in (0, 2, 4)
        ]
        assert fpqcli.check(folder)
    recorded = map(json.loads, Path("callback/scalars/rank_0.txt").read_text().splitlines())
    assert [row["loss"] for row in recorded if row["step"] == 2] == pytest.approx(first.losses[4:6])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
