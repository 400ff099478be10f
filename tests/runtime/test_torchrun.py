"""Two gloo ranks on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fpqcli.measuring.gpu import choice
from fpqcli.runtime import devices
from fpqcli.runtime.ranks import Ranks, shares
from support.cli import SAMPLES, fpq, in_subprocess, saved
from support.models import saved_architecture, write_text
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")

MODEL, MIXED = SAMPLES / "model.safetensors", SAMPLES / "mixed"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
PIPED = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(*args):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = [*launcher, "-m", "--", "fpqcli", *map(str, args)]
    return subprocess.run(command, env=os.environ | LOOPBACK, timeout=200, **PIPED)


def job_variables(rank, port):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
    return LOOPBACK | place | {"RANK": str(rank), "WORLD_SIZE": "2"}


def two_machines(*args, script="pass"):
    """Each rank has a folder of its own, 0 or 1, and nothing ends one when the other fails."""
    port = free_port()
    body = f"{script}\nfrom fpqcli.__main__ import run; run()"
    command = [sys.executable, "-c", body, *map(str, args)]
    ranks = [
        subprocess.Popen(command, cwd=str(n), env=os.environ | job_variables(n, port), **PIPED)
        for n in range(2)
    ]
    return [(*rank.communicate(timeout=200), rank.returncode) for rank in ranks]


@pytest.fixture
def machines(workdir):
    for rank in "01":
        Path(rank).mkdir()
        shutil.copy(MODEL, f"{rank}/m.safetensors")


def test_torchrun_writes_the_report_of_a_single_process():
    args = "stats", MODEL, "--orientation", "both", "--block", "worst:2", "--json"
    done = torchrun(*args, "--output", "two.csv")
    assert done.returncode == 0, done.stderr
    assert done.stdout == fpq(*args, "--output", "one.csv").stdout
    assert Path("two.csv").read_bytes() == Path("one.csv").read_bytes()


@pytest.mark.usefixtures("machines")
@pytest.mark.parametrize(
    "args",
    [("check", MODEL, "--min", "sqnr_db=25"), ("lint", MIXED, "--reference", MODEL, "--tp", 4)],
    ids=["check", "lint"],
)
@pytest.mark.exhaustive
def test_each_rank_reads_a_share_and_exits_with_the_verdict(args):
    count = (
        "import atexit, sys, fpqcli.measuring.cases as c; real, seen = c.Case.scan, set()\n"
        "c.Case.scan = lambda self, *a: seen.add(self.tensor.name) or real(self, *a)\n"
        "atexit.register(lambda: open('seen', 'w').write(' '.join(seen)))"
    )
    Path("0/only").mkdir()
    first, second = two_machines(*args, "--json", "--output", "only/r.xml", script=count)
    assert (first[0], first[2]) == (fpq(*args, "--json", "--output", "r.xml", status=1).stdout, 1)
    assert second == ("", "", 1)
    assert Path("0/only/r.xml").read_bytes() == Path("r.xml").read_bytes()
    ours, theirs = (set(Path(rank, "seen").read_text().split()) for rank in "01")
    assert not ours & theirs
    assert min(len(ours), len(theirs)) >= 12


@pytest.mark.usefixtures("machines")
@pytest.mark.parametrize("fault", ["truncated", "other tensors", "killed"])
@pytest.mark.exhaustive
def test_no_gate_passes_on_part_of_the_work(fault):
    script = "pass"
    if fault == "truncated":
        os.truncate("1/m.safetensors", 100_000)
    elif fault == "other tensors":
        saved("1/m.safetensors", {"w": gaussian(4, 32)})
    else:
        script = (
            "import os, fpqcli.measuring.cases as c\n"
            "if os.environ['RANK'] == '1': c.Case.scan = lambda *_: os.kill(os.getpid(), 9)"
        )
    gate = "check", "m.safetensors", "--min", "sqnr_db=1", "--output", "r.json"
    (printed, message, status), second = two_machines(*gate, script=script)
    assert (printed, status) == ("", 2)
    assert second[2] != 0
    assert {
        "truncated": "error: rank 1: m.safetensors: the file is truncated",
        "other tensors": "rank 1 has other tensors",
        "killed": "another rank ended before its share was done",
    }[fault] in message
    assert not Path("0/r.json").exists()


def test_a_command_that_is_not_divided_runs_once():
    printed = [in_subprocess("inspect", MODEL, env=job_variables(n, "1")).stdout for n in range(2)]
    assert list(map(bool, printed)) == [True, False]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_fpq_started_by_one_rank_of_a_training_job_runs_alone():
    command = [sys.executable, "-m", "fpqcli", "check", str(MODEL), "--min", "sqnr_db=1"]
    trainer = [sys.executable, "-c", f"import subprocess; subprocess.run({command})"]
    done = subprocess.run(
        trainer, env=os.environ | job_variables(0, free_port()), timeout=60, **PIPED
    )
    assert "PASSED: 29 tensors." in done.stdout


def test_shares_are_even_in_bytes():
    assert shares([8, 1, 1, 5, 3, 2], 2) == [[0, 5], [1, 2, 3, 4]]
    many = shares([1] * 6400, 2)
    assert (len(many[0]), many[0][:101]) == (3200, [*range(100), 200])
    assert shares([4], 3) == [[0], [], []]


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("auto", ["cuda:0", "cuda:1", None]),
        ("cuda", ["cuda:0", "cuda:1", "cuda:0"]),
        ("cpu", [None] * 3),
    ],
)
def test_each_rank_takes_its_own_gpu(monkeypatch, device, expected):
    monkeypatch.setattr(choice, "gpu_count", lambda: 2)
    chosen = []
    for n in range(3):
        ranks = Ranks()
        ranks.size, ranks.local_rank = 3, n
        chosen.append(choice._device_for(devices.Compute(device, ranks=ranks), []))
    assert chosen == expected


@pytest.mark.parametrize("kind", ["qwen3_moe", pytest.param("llama", marks=pytest.mark.exhaustive)])
def test_two_ranks_calibrate_and_evaluate_as_one_does(kind):
    saved_architecture(kind)
    write_text("text.txt", 3000)
    flags = "--format", "nvfp4", "--method", "gptq", "--calibrate", "text.txt", "--kv-cache", "fp8"
    done = torchrun("quantize", "model", *flags, "-o", "two")
    assert done.returncode == 0, done.stderr
    fpq("quantize", "model", *flags, "-o", "one")
    ours, theirs = (load_file(f"{name}/model.safetensors") for name in ("one", "two"))
    for name in (name for name in ours if name.endswith(("input_global_scale", "k_scale"))):
        assert float(theirs[name]) == pytest.approx(float(ours[name]), rel=1e-2)

    run = "--reference", "model", "--text", "text.txt", "--steps", 5, "--json"
    done = torchrun("eval", "two", *run, "--max", "kl_mean=0")
    assert done.returncode == 1, done.stderr
    shared = json.loads(done.stdout)
    alone, other = (json.loads(fpq("eval", name, *run).stdout) for name in ("two", "one"))
    for key in ("kl_mean", "kl_stderr", "perplexity", "tokens"):
        assert shared["models"][0][key] == pytest.approx(alone["models"][0][key], rel=0.02)
    assert len(shared["layers"]) == len(alone["layers"])
    assert alone["models"][0]["kl_mean"] == pytest.approx(other["models"][0]["kl_mean"], rel=0.15)


@pytest.mark.exhaustive
def test_a_rank_with_no_sequence_still_helps():
    saved_architecture("llama")
    write_text("text.txt", 3000)
    flags = "--format", "nvfp4", "--method", "gptq", "--calibrate", "text.txt", "--steps", 1
    done = torchrun("eval", "model", *flags, "--text", "text.txt", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["models"][0]["tokens"] == 48
