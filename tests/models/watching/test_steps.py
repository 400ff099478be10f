"""Steps that a job ends by hand, pipeline stages, wrappers, and recorded numbers."""

import pytest
import torch
from torch import nn

import fpqcli
from support.cli import fpq
from support.models import Net, batches, loss_of
from support.watching import assert_same_figures, logged, sgd, trained

pytestmark = [
    pytest.mark.usefixtures("workdir"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
INPUTS = batches(6, 64)


@pytest.mark.parametrize("every", [1, 2])
def test_steps_ended_by_hand_equal_those_of_the_optimizer(every):
    model = Net()
    with fpqcli.watch(model, "expected", optimizer=(optimizer := sgd(model)), every=every):
        trained(model, INPUTS, optimizer, accumulate=2)
    model = Net()
    with fpqcli.watch(model, "log", every=every) as watcher:
        for n in range(3):
            trained(model, INPUTS[2 * n : 2 * n + 2])
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.add_(parameter.grad, alpha=-0.05).grad = None
            watcher.step()
    assert {row["step"] for row in logged()} == set(range(0, 3, every))
    for step in range(0, 3, every):
        found, expected = ([r for r in logged(f) if r["step"] == step] for f in ("log", "expected"))
        assert_same_figures(found, expected)


def test_a_step_by_hand_is_refused_beside_an_optimizer():
    model = Net(1)
    watch = fpqcli.watch(model, "log", optimizer=sgd(model))
    with watch as watcher, pytest.raises(fpqcli.FpqError, match="optimizer"):
        watcher.step()


@pytest.mark.parametrize("is_late", [False, True])
def test_recorded_numbers_belong_to_the_step_that_just_ran(is_late):
    model, losses = Net(1), []
    with fpqcli.watch(model, "log", optimizer=(optimizer := sgd(model)), every=2) as watcher:
        for x in INPUTS:
            (loss := loss_of(model, x)).backward()
            losses.append(loss.item())
            is_late or watcher.record(loss=loss)
            optimizer.step()
            is_late and watcher.record(loss=loss)
    (found,) = fpqcli.stats("log").document["scalars"]
    assert (found["name"], found["steps"]) == ("loss", [0, 2, 4])
    assert found["values"] == pytest.approx(losses[::2])
    assert "loss" in fpq("stats", "log").stdout


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


@pytest.mark.parametrize("kind", [list, nn.ModuleList])
def test_wrapped_stages_keep_the_names_of_the_whole_model(kind):
    def stage(n):
        part = nn.Sequential()
        part.add_module(f"layer{n}", nn.Linear(32, 32))
        return Wrapper(Wrapper(part))

    stages = kind([stage(0), stage(1)])
    optimizer = sgd(nn.ModuleList(stages))
    with fpqcli.watch(stages, "log", optimizer=optimizer):
        for x in INPUTS[:2]:
            stages[1](stages[0](x)).sum().backward()
        optimizer.step()
    inputs = {(r["step"], r["name"], r["numel"]) for r in logged() if r["role"] == "input"}
    assert inputs == {(0, "layer0", 2 * 64 * 32), (0, "layer1", 2 * 64 * 32)}
