"""torch.compile, transformers' Trainer, TensorBoard and W&B, each the real thing."""

import json
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fpqcli
from support.models import Net, batches, language_model
from support.tensors import assert_same_bits
from support.watching import assert_same_figures, logged, sgd, trained

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("error:fpqcli")]
INPUTS = [x.requires_grad_() for x in batches(6, 64)]


@pytest.mark.parametrize(
    ("backend", "how"),
    [
        ("aot_eager", "whole"),
        *(
            pytest.param("aot_eager", how, marks=pytest.mark.exhaustive)
            for how in ("blocks", "checkpointed", "by call")
        ),
        *(
            pytest.param("inductor", how, marks=pytest.mark.exhaustive)
            for how in ("whole", "checkpointed")
        ),
    ],
)
def test_compiled_code_is_watched_with_one_more_graph(backend, how):
    def run(folder, compiler):
        torch.compiler.reset()
        model = Net()
        if how == "checkpointed":
            model.forward = lambda x, layers=model.layers: checkpoint(
                layers, x, use_reentrant=False
            )
        if compiler and how == "blocks":
            for block in model.layers:
                block.compile(backend=compiler, fullgraph=True)
        elif compiler:
            model = torch.compile(model, backend=compiler, fullgraph=True)
        optimizer = sgd(model)
        if folder is None:
            return trained(model, INPUTS, optimizer)
        model(INPUTS[0])  # A graph from before the watch has no hooks.
        stepping = None if how == "by call" else optimizer
        with fpqcli.watch(model, folder, optimizer=stepping, every=2, start_step=1):
            return trained(model, INPUTS, optimizer)

    counter = CompileCounterWithBackend(backend)
    for a, b in zip(run("log", counter), run(None, backend), strict=True):
        assert_same_bits(a, b)
    assert counter.frame_count == 3
    run("eager", None)
    for step in (2, 4, 6):
        found, expected = ([r for r in logged(f) if r["step"] == step] for f in ("log", "eager"))
        assert len(found) == 6 * 18
        if backend == "aot_eager":
            assert_same_figures(found, expected)
        else:
            assert [r["sqnr_db"] for r in found] == pytest.approx(
                [r["sqnr_db"] for r in expected], abs=0.1
            )


def test_the_trainers_steps_are_watched_and_resumed():
    import transformers

    def train(steps, resume=None):
        model = language_model(dtype=torch.float32, num_hidden_layers=1)
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        quiet = {"report_to": [], "use_cpu": True, "disable_tqdm": True}
        settings = transformers.TrainingArguments(
            "out", max_steps=steps, save_steps=2, gradient_checkpointing=True, **sizes, **quiet
        )
        data = [dict.fromkeys(("input_ids", "labels"), torch.arange(n, n + 16)) for n in range(32)]
        callback = fpqcli.WatchCallback("log", every=2, formats="mxfp8")
        transformers.Trainer(model, settings, train_dataset=data, callbacks=[callback]).train(
            resume
        )
        assert not any(module._forward_pre_hooks for module in model.modules())

    train(3)
    train(5, "out/checkpoint-2")
    rows = [r for r in logged() if (r["name"], r["role"]) == ("lm_head", "output_grad")]
    assert [(r["step"], r["shape"]) for r in rows[::2]] == [(n, [64, 64]) for n in (0, 2, 4)]
    assert len(logged()) == 3 * 8 * 9
    assert fpqcli.check("log")


def test_summaries_reach_tensorboard_and_functions_and_a_failing_one_is_dropped():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    model, got = Net(3), {}
    writer = SummaryWriter("events")
    watcher = fpqcli.watch(model, "log", every=5, log=[lambda *_: 1 / 0, writer, got.__setitem__])
    with writer, pytest.warns(RuntimeWarning, match="logger failed"), watcher:
        trained(model, INPUTS)
    rows = [r for r in watcher.rows if (r["role"], r["format"]) == ("input", "nvfp4")]
    own = [row for row in rows if row["name"].endswith("down_proj")]
    ratio = sum(r["l2_norm"] ** 2 for r in own) / sum(r["mse"] * r["numel"] for r in own)
    key = "fpq/down_proj/input/nvfp4/sqnr_db"
    assert 10 ** (got[5][key] / 10) == pytest.approx(ratio)
    assert got[5]["fpq/worst/input/nvfp4/layer"] == min(rows, key=lambda r: r["sqnr_db"])["name"]
    assert not any("layers" in name for name in got[5])
    events = EventAccumulator("events").Reload().Scalars(key)
    assert {e.step: e.value for e in events} == pytest.approx({n: got[n][key] for n in (0, 5)})


def test_wandb_gets_every_summary_and_loses_none_of_the_jobs_own(monkeypatch, workdir):
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR", "DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(workdir))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    model = Net(1)
    optimizer, settings = (
        sgd(model),
        wandb.Settings(silent=True, console="off", x_disable_stats=True),
    )
    with (
        wandb.init(mode="offline", settings=settings) as run,
        fpqcli.watch(model, "log", optimizer=optimizer, log=run),
    ):
        for step, x in enumerate(INPUTS):
            trained(model, [x], optimizer)
            if step < 3:
                run.log({"own": step}, step=step, commit=True)
    wandb.teardown()
    history = wandb_history(next(Path("wandb").glob("offline-*/*.wandb")))
    assert [entry["own"] for entry in history if "own" in entry] == [0, 1, 2]
    assert [entry["fpq/step"] for entry in history] == list(range(6))
    assert history[0]["fpq/up_proj/input/amax"] == INPUTS[0].abs().max()


def wandb_history(path):
    """Reads the records of an offline run, which are framed as in a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, payload, history = path.read_bytes(), 7, b"", []
    while (at := at + (left if (left := -at % 32768) < 7 else 0)) < len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        payload, at = payload + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            items, payload = Record.FromString(payload).history.item, b""
            history += [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}] * bool(
                items
            )
    return history
