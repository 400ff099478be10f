"""A watch that cannot see the job fails the gate, and two runs never mix."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import fpqcli
from support.models import Net, batches, loss_of
from support.watching import logged, sgd, trained

pytestmark = [
    pytest.mark.usefixtures("workdir"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
INPUTS = batches(6, 64)


def failed(folder="log"):
    return {failure.code for failure in fpqcli.check(folder).failures}


def watched(inputs, **options):
    model = Net(1)
    with fpqcli.watch(model, "log", optimizer=(optimizer := sgd(model)), **options):
        trained(model, inputs, optimizer)


def test_nan_in_one_bf16_microbatch_fails_where_gradients_are_kept_elsewhere():
    model = Net(1).bfloat16()
    with fpqcli.watch(model, "log", optimizer=(optimizer := sgd(model))):
        for factor in (1, torch.nan, 1):
            (loss_of(model, INPUTS[0].bfloat16()) * factor).backward()
            model.zero_grad()
        optimizer.step()
    assert "nonfinite" in failed()


def test_nan_between_watched_steps_fails():
    watched([INPUTS[0], INPUTS[1] * torch.nan], every=5)
    assert failed() == {"nonfinite-weights"}


def test_nothing_runs_during_a_capture_and_each_replayed_step_is_reported(monkeypatch):
    model = Net(1)
    with fpqcli.watch(model, "log", optimizer=(optimizer := sgd(model))) as watcher:
        trained(model, INPUTS[:1], optimizer)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            trained(model, INPUTS[:1])
        optimizer.step(), optimizer.step()
    assert {row["step"] for row in logged()} == {0}
    assert [f.code for f in watcher.findings] == ["no-calls"] * 2
    assert failed() == {"no-calls"}


@pytest.mark.parametrize("is_healthy", [False, True])
def test_a_new_run_is_judged_alone_and_the_old_log_is_kept(is_healthy):
    watched([*INPUTS[:5], INPUTS[5] * (torch.nan if is_healthy else 1)])
    old = logged()
    watched([INPUTS[0], INPUTS[1] * (1 if is_healthy else torch.nan)])
    assert (bool(fpqcli.check("log")), {row["step"] for row in logged()}) == (is_healthy, {0, 1})
    (kept,) = Path("log/replaced").iterdir()
    assert logged(kept) == old


def test_a_rollback_with_another_interval_drops_every_later_step():
    watched([*INPUTS[:5], INPUTS[5] * torch.nan])
    watched(INPUTS[:3], start_step=2, every=2)
    assert sorted({row["step"] for row in logged()}) == [0, 1, 2, 4]
    assert fpqcli.check("log")


def test_a_job_that_resumes_on_fewer_ranks_replaces_the_steps_of_all():
    watched(INPUTS)
    header, *rows = map(json.loads, Path("log/rank_0.jsonl").read_text().splitlines())
    lines = [header | {"rank": 1}, *(row | {"nonfinite": int(row["step"] > 2)} for row in rows)]
    Path("log/rank_1.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    watched(INPUTS[:3], start_step=3)
    assert {row["step"] for row in logged(rank=1)} == {0, 1, 2}
    assert fpqcli.check("log")


@pytest.mark.parametrize(("rows", "codes"), [(8, set()), (4096, {"unwatched"})])
def test_the_verdict_depends_on_how_much_is_not_attached(rows, codes):
    model = Net(1)
    model.table = nn.Parameter(torch.ones(rows, 32))
    with fpqcli.watch(model, "log"):
        trained(model, INPUTS[:2])
    assert failed() == codes
    assert "table" in " ".join(fpqcli.check("log").document["not_checked"])


def test_an_optimizer_that_never_steps_fails():
    model = Net(1)
    with fpqcli.watch(model, "log", optimizer=sgd(Net(1))):
        trained(model, INPUTS * 4, sgd(model))
    with pytest.raises(fpqcli.FpqError, match="trained by another optimizer"):
        fpqcli.check("log")
