"""Two real ranks over gloo, whose pooled figures must be those of one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import fpqcli
from support.cli import ROOT, codes, report
from support.models import Net
from support.tensors import gaussian
from support.watching import assert_same_figures, keyed

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


@pytest.mark.usefixtures("workdir")
@pytest.mark.parametrize(
    "kinds",
    [
        ("ddp", "fsdp", "tp"),
        pytest.param(("tp-compiled", "fsdp-compiled"), marks=pytest.mark.exhaustive),
    ],
)
def test_the_ranks_figures_pool_to_those_of_one_process(kinds):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    job = [*launcher, str(Path(__file__).with_name("parallel_job.py")), *kinds]
    env = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(job, env=env, timeout=400, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]

    model = Net()
    with fpqcli.watch(model, "alone", formats="mxfp8") as watcher:
        model(gaussian(128, 32)).square().sum().backward()
    tensors = [row for row in watcher.rows if row["amax"] is not None]
    sizes = ("padding_bytes", "total_bytes", "bits_per_element")  # Each rank pads its own part.
    sizes += ("dynamic_range",)  # The least magnitude depends on the order of a sum.
    sizes += ("token_ratio", "channel_ratio")  # These are the largest of any rank.
    for kind in kinds:
        found = fpqcli.stats(kind).tensors
        assert_same_figures([r for r in found if r["amax"] is not None], tensors, 1e-3, sizes)
        place = "layers.1.up_proj", "fprop", "mxfp8", "rowwise"
        assert keyed(found)[place]["mse"] == pytest.approx(keyed(watcher.rows)[place]["mse"], 1e-3)
        assert len(found) == len(watcher.rows)
    Path(kinds[0], "rank_1.jsonl").unlink()
    assert codes(report("stats", kinds[0])) == ["missing-ranks"]
