"""`fpqcli.watch` in the real Megatron, torchtitan, DeepSpeed and Lightning, on a CPU."""

import os
import subprocess
from pathlib import Path

import pytest

import fpqcli
from support.cli import ROOT

PYTHON = ROOT / ".venv/frameworks/bin/python"
pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.usefixtures("workdir"),
    pytest.mark.skipif(not PYTHON.exists(), reason="`make test-all` installs the frameworks"),
]


def run(ranks, *job):
    launcher = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {
        "PYTHONPATH": str(ROOT / "tests"),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHDYNAMO_DISABLE": "1",
    }
    env |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    command = [*(launcher if ranks else [PYTHON]), Path(__file__).with_name("jobs.py"), *job]
    done = subprocess.run(
        command, env=os.environ | env, timeout=400, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[:6000]


@pytest.mark.parametrize(
    ("framework", "ranks", "experts", "count"),
    [
        ("megatron", 2, "decoder.layers.1.mlp.experts.local_experts.{}.linear_fc2", 4),
        ("torchtitan", 0, "layers.1.moe.routed_experts.inner_experts.{}.w2", 8),
        ("deepspeed", 2, "model.layers.1.mlp.experts.{}.down_proj", 4),
    ],
)
def test_each_example_logs_every_expert_under_its_own_number(framework, ranks, experts, count):
    run(ranks, "example", framework)
    report = fpqcli.check("log", min={"sqnr_db": 5})
    assert report, report
    assert report.document["run"]["step_count"] == 3
    assert report.document["scalars"][0]["steps"] == [0, 2, 4]
    roles = {(row["name"], row["role"]) for row in report.tensors}
    assert {(experts.format(n), "wgrad") for n in range(count)} <= roles


@pytest.mark.parametrize(
    ("job", "ranks"),
    [
        ("megatron_overflows", 1),
        ("megatron_stages", 2),
        ("megatron_sequence_parallel", 2),
        ("torchtitan_experts", 0),
        ("deepspeed_steps", 2),
        ("lightning_steps", 0),
    ],
)
def test_a_job_logs_what_it_should(job, ranks):
    run(ranks, job)


@pytest.mark.parametrize(("framework", "ranks"), [("megatron", 2), ("torchtitan", 0)])
def test_emulation_keeps_a_frameworks_own_loss_and_gradients(framework, ranks):
    run(ranks, "emulating", framework)


def test_the_example_gets_task_scores_from_lm_eval():
    run(0, "lm_eval_scores")
