import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import fpqcli
from fpqcli.errors import FpqError
from support.models import Net, batches, captured, loss_of, observed
from support.tensors import assert_same_bits, gaussian

pytestmark = pytest.mark.usefixtures("workdir")


def step(number=0, rank=0):
    return load_file(f"dump/rank_{rank}/step_{number:06}.safetensors")


def layers_of(number=0):
    with safe_open(f"dump/rank_0/step_{number:06}.safetensors", "pt") as file:
        assert file.metadata()["fpq_dump"] == "1"
        return json.loads(file.metadata()["layers"])


def files():
    return sorted(path.name for path in Path("dump").rglob("*") if path.is_file())


def hook_count(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def assert_step_is(expected, number=0):
    found = step(number)
    assert len(found) == 2 * len(expected)
    for name, (x, gradient) in expected.items():
        assert_same_bits(found[f"{name}.input"], x, name)
        torch.testing.assert_close(found[f"{name}.output_grad"], gradient, rtol=1e-5, atol=1e-9)


def test_each_step_holds_the_inputs_and_the_gradients_that_autograd_gives():
    model, inputs = Net(), batches()
    captured(model, inputs)
    for number, x in enumerate(inputs):
        assert_step_is(observed(model, [x]), number)


def test_no_result_changes_not_even_the_random_state():
    def train(model):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in batches(3, 40):
            optimizer.zero_grad()
            loss_of(model, x).backward()
            optimizer.step()
        return [*model.state_dict().values(), torch.rand(3)]

    plain, watched = (nn.Sequential(Net(), nn.Dropout()) for _ in range(2))
    with fpqcli.capture(watched, "dump", max_tokens=5):
        found = train(watched)
    for a, b in zip(found, train(plain), strict=True):
        assert_same_bits(a, b)
    assert hook_count(watched) == 0


def test_steps_are_written_as_they_end_and_only_one_in_every():
    model = Net()
    with fpqcli.capture(model, "dump", every=2):
        for x in batches(5):
            loss_of(model, x).backward()
        assert files() == ["step_000000.safetensors", "step_000002.safetensors"]
    assert len(files()) == 3
    assert_step_is(observed(model, batches(5)[4:]), 4)


def test_a_cap_keeps_matching_rows_and_the_range_of_all_of_them():
    model, (x,) = Net(), batches(1, 200)
    captured(model, [x], max_tokens=7)
    for name, (inputs, gradients) in observed(model, [x]).items():
        kept = step()[f"{name}.input"]
        rows = [int((inputs == row).all(1).nonzero()) for row in kept]
        assert len(set(rows)) == 7
        torch.testing.assert_close(step()[f"{name}.output_grad"], gradients[rows])
        assert layers_of()[name]["tokens"] == 200
        assert layers_of()[name]["amax"] == inputs.abs().max()


def test_patterns_choose_layers_by_their_own_or_their_weights_names():
    captured(Net(), batches(1), False, include=["*.1.*", "*up_proj.weight"], exclude="*down*")
    names = ["layers.0.up_proj", "layers.1.gate_proj", "layers.1.up_proj"]
    assert sorted(step()) == [f"{name}.input" for name in names]


@pytest.mark.parametrize("stop", [ValueError, KeyboardInterrupt])
def test_an_exception_removes_the_hooks_and_keeps_only_whole_steps(stop):
    def fail(*_):
        raise stop

    def run():
        with fpqcli.capture(model, "dump"):
            loss_of(model, batches()[0]).backward()
            with model.layers[1].register_forward_pre_hook(fail):
                model(batches()[1])

    model = Net()
    with pytest.raises(stop):
        run()
    assert hook_count(model) == 0
    assert files() == ["step_000000.safetensors"]


def test_a_backward_pass_after_the_block_records_nothing_and_still_works():
    model = Net()
    with fpqcli.capture(model, "dump"):
        loss = loss_of(model, batches()[0])
    loss.backward()
    assert model.layers[0].up_proj.weight.grad.any()
    assert all(name.endswith(".input") for name in step())


def test_one_backward_pass_over_several_steps_reaches_each():
    model, inputs = Net(), batches(3)
    with fpqcli.capture(model, "dump"):
        sum(loss_of(model, x) for x in inputs).backward()
    for number, x in enumerate(inputs):
        assert_step_is(observed(model, [x]), number)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_layers_count_once(reentrant):
    model, (x,) = Net(), batches(1)
    expected = observed(model, [x])
    model.forward = lambda x: checkpoint(model.layers, x, use_reentrant=reentrant)
    captured(model, [x.requires_grad_()])
    assert_step_is(expected)
    assert layers_of()["layers.0.up_proj"]["tokens"] == 6


def test_an_operation_in_place_changes_neither_the_input_nor_the_gradient():
    first, second, (x,) = nn.Linear(32, 32), nn.Linear(32, 8), batches(1)
    expected = observed(nn.Sequential(first, nn.ReLU(), second), [x])
    captured(nn.Sequential(first, nn.ReLU(inplace=True), second), [x])
    assert_step_is(expected)


def test_a_layer_that_is_used_twice_has_the_rows_of_both():
    layer, (x,) = nn.Linear(32, 32), batches(1)
    model = nn.Sequential(layer, nn.Tanh(), layer)
    captured(model, [x])
    assert_step_is(observed(model, [x]))


def test_autocast_records_what_the_gemm_gets():
    model, (x,) = Net(), batches(1)
    with torch.autocast("cpu", torch.bfloat16):
        captured(model, [x])
    assert_same_bits(step()["layers.0.up_proj.input"], x.flatten(0, 1).bfloat16())


def test_names_are_the_checkpoints_and_each_rank_has_its_folder(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    captured(torch.compile(nn.DataParallel(Net(1)), backend="eager"), batches(1), False)
    assert {name.replace("input", "weight") for name in step(rank=3)} < set(Net(1).state_dict())


def test_a_copy_of_the_model_is_not_recorded():
    model, (x, other) = Net(), batches()
    with fpqcli.capture(model, "dump"):
        loss_of(model, x).backward()
        copy.deepcopy(model)(other)
    assert len(files()) == 1
    assert_step_is(observed(model, [x]))


def test_a_copy_or_a_pickle_holds_nothing_of_fpq():
    model, (x,) = nn.Sequential(nn.Linear(32, 8)), batches(1)
    with fpqcli.capture(model, "dump"):
        expected, twin, data = model(x), copy.deepcopy(model), pickle.dumps(model)
    assert b"fpq" not in data + pickle.dumps(twin)
    for other in (twin, pickle.loads(data)):
        assert_same_bits(other(x), expected)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_drops_its_padding_is_recorded_without_it():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 1).eval()
    x, mask = gaussian(2, 5, 32), torch.arange(5) >= torch.tensor([[3], [5]])
    layer = model.layers[0]
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=mask)
        inputs = layer.norm1(x + layer.self_attn(x, x, x, key_padding_mask=mask)[0])[~mask]
        with fpqcli.capture(model, "dump"):
            torch.testing.assert_close(model(x, src_key_padding_mask=mask), expected)
    torch.testing.assert_close(step()["layers.0.linear1.input"], inputs)


def test_jagged_tensors_are_recorded_by_their_tokens():
    model, x = nn.Sequential(nn.Linear(32, 8)), gaussian(8, 32)
    with fpqcli.capture(model, "dump"):
        jagged = torch.nested.nested_tensor([x[:3], x[3:]], layout=torch.jagged)
        model(jagged).values().square().mean().backward()
    assert_step_is(observed(model, [x]))


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: torch.vmap(model)(x),
        lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
        lambda model, x: model(x.to_sparse()),
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    ],
)
def test_what_cannot_be_read_is_skipped_with_one_warning(run):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 2)), gaussian(4, 32)
    with pytest.warns(UserWarning, match="skipped") as said, fpqcli.capture(model, "dump"):
        found = run(model, x)
    assert sum("capture" in str(warning.message) for warning in said) == 1
    assert_same_bits(found, run(model, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_layer_never_joins_a_later_step(reentrant, recwarn):
    model, inputs = Net(), batches()
    first, second = (observed(model, [x]) for x in inputs)
    model.forward = lambda x: checkpoint(model.layers, x, use_reentrant=reentrant)
    with fpqcli.capture(model, "dump"):
        sum(loss_of(model, x.requires_grad_()) for x in inputs).backward()
    assert_step_is(second, 1)
    assert len(step()) == len(first) * (1 if reentrant else 2)
    for name, (x, _) in first.items():
        assert_same_bits(step()[f"{name}.input"], x, name)
    assert sum("use_reentrant=False" in str(warning.message) for warning in recwarn) == reentrant


def test_an_earlier_dump_is_never_written_over():
    model = Net()
    captured(model, batches(1))
    before = Path("dump/rank_0", *files()).read_bytes()
    with pytest.raises(FpqError, match="already holds a dump"):
        captured(model, [gaussian(4, 32, seed=9)])
    assert Path("dump/rank_0", *files()).read_bytes() == before
    assert hook_count(model) == 0


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.ReLU(), {}, "no linear layer"),
        ("model", {}, "needs a torch.nn.Module"),
        (Net(), {"include": "up_proj"}, "'up_proj' matches no linear layer"),
        (Net(), {"exclude": "*"}, "leave no linear layer"),
        (Net(), {"every": 0}, "every must be"),
        (Net(), {"max_tokens": 1.5}, "max_tokens must be"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_made(model, options, message):
    with pytest.raises(FpqError, match=message):
        fpqcli.capture(model, "dump", **options)
    assert not Path("dump").exists()


def test_a_block_in_which_nothing_runs_warns():
    with pytest.warns(UserWarning, match="wrote nothing"), fpqcli.capture(Net(), "dump"):
        pass
    assert not Path("dump").exists()
