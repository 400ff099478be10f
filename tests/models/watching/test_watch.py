import copy
import json
import threading
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils import checkpoint
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import fpqcli
from fpq_kernels import measure, measure_blocks
from fpqcli.measuring.watch_log.writer import LogWriter
from fpqcli.models.watching import step as step_module
from support import oracle
from support.cli import error
from support.models import Net, batches, decoded, loss_of, observed
from support.tensors import assert_same_bits, gaussian
from support.watching import assert_layer_is, assert_same_figures, keyed, logged, sgd, trained

pytestmark = [
    pytest.mark.usefixtures("workdir"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
INPUTS = batches(4, 64)


def watched(model, inputs, folder="log", accumulate=1, **options):
    optimizer = sgd(model)
    with fpqcli.watch(model, folder, optimizer=optimizer, **options):
        state = trained(model, inputs, optimizer, accumulate)
    return state, logged(folder)


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_every_operand_and_product_has_the_oracles_figures(fmt):
    model, rows = Net(), watched(Net(), INPUTS[:1])[1]
    for name, (x, gradient) in observed(model, INPUTS[:1]).items():
        assert_layer_is(rows, name, x, model.get_submodule(name).weight, gradient, fmt)
    assert not any(row["sampled"] for row in rows)


def test_a_large_product_is_sampled_but_never_along_its_sum():
    torch.manual_seed(0)
    model, x = nn.Linear(256, 288), gaussian(320, 256) + 1
    with fpqcli.watch(model, "log", formats="nvfp4") as watcher:
        (y := model(x)).square().sum().backward()
        assert_layer_is(watcher.rows, "", x, model.weight, 2 * y.detach(), "nvfp4")
    assert {row["role"] for row in watcher.rows if row["sampled"]} == {"fprop", "dgrad", "wgrad"}


def test_the_training_recipe_gives_each_operand_its_options():
    rows = watched(Net(1), INPUTS[:1], formats="nvfp4:train", include="*up_proj")[1]
    recipes = ["nvfp4", "nvfp4:rht", "nvfp4:2d", "nvfp4:2d", "nvfp4:sr", "nvfp4:rht:sr"]
    assert [row["recipe"] for row in rows[:6]] == recipes
    expected = measure(INPUTS[0], "nvfp4:rht", columnwise=True, backend="reference")
    assert rows[1]["sqnr_db"] == pytest.approx(expected.sqnr_db)


def test_rules_give_layers_their_own_formats():
    rules = {"*up_proj.weight": "mxfp8,mxfp4", "*gate*": "skip", "*.1.*": "bfloat16"}
    rows = watched(Net(), INPUTS[:1], formats="nvfp4", rules=rules)[1]
    found = {(row["name"][7:], row["format"]) for row in rows}
    assert found == {
        ("0.down_proj", "nvfp4"),
        *((f"{n}.up_proj", f) for n in "01" for f in ("mxfp8", "mxfp4")),
    }


def test_accumulated_calls_pool_and_evaluation_is_left_out():
    model = Net()
    optimizer = sgd(model)
    with fpqcli.watch(model, "log", optimizer=optimizer, formats="mxfp8", every=2, start_step=4):
        with torch.no_grad():
            model(INPUTS[3] * 100)
        trained(model, [*INPUTS, *INPUTS[:2]], optimizer, accumulate=2)
    assert sorted({row["step"] for row in logged()}) == [4, 6]
    rows = keyed([row for row in logged() if row["step"] == 4])
    x, gradient = observed(Net(), INPUTS[:2])["layers.1.down_proj"]
    for role, tensor in (("input", x), ("output_grad", gradient)):
        row = rows["layers.1.down_proj", role, "mxfp8", "rowwise"]
        assert row["sqnr_db"] == pytest.approx(oracle.sqnr_db(tensor, decoded(tensor, "mxfp8")))
    assert rows["layers.1.down_proj", "weight", "mxfp8", "rowwise"]["numel"] == 64 * 32


def selective():
    return checkpoint.create_selective_checkpoint_contexts(
        [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    )


@pytest.mark.parametrize(
    "how",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": selective},
    ],
)
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_checkpointed_layers_count_once(how, with_optimizer):
    model, x = Net(), INPUTS[0].clone().requires_grad_()
    model.forward = partial(checkpoint.checkpoint, model.layers, **how)
    with fpqcli.watch(model, "found", optimizer=sgd(model) if with_optimizer else None):
        trained(model, [x])
    assert_same_figures(logged("found"), watched(Net(), [x])[1])


def test_the_job_is_bit_for_bit_the_same_and_keeps_no_hook():
    def model():
        torch.manual_seed(0)
        normed = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))
        return nn.Sequential(Net(), nn.Dropout(), normed, nn.ReLU(inplace=True))

    plain, other = model(), model()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        expected = trained(plain, INPUTS, sgd(plain))
        found, rows = watched(
            other, INPUTS, formats=["nvfp4:train", "fp8"], blocks="worst:2", every=3
        )
    for a, b in zip(found, expected, strict=True):
        assert_same_bits(a, b)
    assert {row["dtype"] for row in rows if row["amax"] is not None} == {"bfloat16"}
    assert not any(
        m._forward_hooks or m._forward_pre_hooks or m._forward_hooks_with_kwargs
        for m in other.modules()
    )


def scaled_run(factors, fused=False, by_method=False, every=1):
    """Each factor multiplies the loss of one attempt. Returns the codes of the findings."""
    model, scaler = Net(1), torch.amp.GradScaler("cpu", 1024.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=fused)
    with fpqcli.watch(model, "log", optimizer=optimizer, every=every) as watcher:
        for factor in factors:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model.forward if by_method else model, INPUTS[0])
            scaler.scale(loss * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    return [finding.code for finding in watcher.findings]


@pytest.mark.parametrize("fused", [False, True])
def test_a_run_whose_scaler_skips_every_step_fails(fused):
    with pytest.warns(RuntimeWarning, match="stopped stepping"):
        scaled_run([1] * 3 + [torch.nan] * 17, fused, every=5)
    assert "stalled" in {failure.code for failure in fpqcli.check("log").failures}


def test_an_input_that_a_kernel_overwrites_is_measured_again():
    model, x = nn.ModuleDict({"a": nn.Linear(32, 32), "b": nn.Linear(32, 32)}), torch.ones(32, 32)
    with fpqcli.watch(model, "log", optimizer=sgd(model)):
        model.a(x), x.data.add_(6), model.b(x)
    assert {(r["name"], r["amax"]) for r in logged() if r["role"] == "input"} == {
        ("a", 1),
        ("b", 7),
    }


def test_a_stop_fails_the_gate_even_if_no_note_can_be_written(monkeypatch):
    model = Net(1)
    with (
        warnings.catch_warnings(action="ignore"),
        fpqcli.watch(model, "log", optimizer=(optimizer := sgd(model))),
        monkeypatch.context() as patch,
    ):
        trained(model, INPUTS[:2], optimizer)
        full = Mock(side_effect=OSError(28, "No space left on device"))
        patch.setattr(LogWriter, "add", full), patch.setattr(Path, "open", full)
        trained(model, INPUTS[2:], optimizer)
    assert [failure.code for failure in fpqcli.check("log").failures] == ["watch-stopped"]


@pytest.mark.parametrize("factors", [(2.0**30, 1), (1, 2.0**30)])
@pytest.mark.parametrize("how", [{}, {"fused": True}, {"by_method": True}])
def test_a_step_that_the_loss_scaler_skips_is_left_out(factors, how):
    assert scaled_run(factors, **how) == ["overflow-skipped"]
    assert {row["numel"] for row in logged() if row["role"] == "input"} == {64 * 32, 64 * 64}
    assert fpqcli.check("log")


@pytest.mark.parametrize("has_master", [False, True])
def test_a_quantized_weight_is_measured_as_stored(has_master):
    class Quantized(nn.Linear):
        def forward(self, x):
            return x @ self.weight.dequantize(torch.float32).T

    model, original = Quantized(64, 32), gaussian(32, 64)
    optimizer = sgd(model)
    model.weight = nn.Parameter(NVFP4Tensor.to_nvfp4(original), False)
    optimizer.state[model.weight] = {"master_param": original} if has_master else {}
    x = gaussian(32, 64, seed=1).requires_grad_()
    with fpqcli.watch(model, "log", formats="nvfp4", optimizer=optimizer):
        model(x).sum().backward()
    rows, stored = {row["role"]: row for row in logged()}, model.weight.dequantize(torch.float32)
    assert (rows["weight"]["origin"], rows["weight"]["block_count"]) == ("stored", 32 * 4)
    assert rows["wgrad"]["sqnr_db"] > 10
    if has_master:
        assert rows["weight"]["sqnr_db"] == pytest.approx(oracle.sqnr_db(original, stored))
        y, q = x.detach() @ original.T, decoded(x, "nvfp4") @ stored.double().T
        assert rows["fprop"]["sqnr_db"] == pytest.approx(oracle.sqnr_db(y, q), abs=1e-3)
    else:
        assert rows["weight"]["sqnr_db"] is rows["fprop"]["sqnr_db"] is None
        assert "needs its original" in error("check", "log", "--min", "sqnr_db=5")


@pytest.mark.parametrize("choice", [True, "worst:1"])
def test_blocks_are_saved(choice):
    model, x = nn.Linear(64, 32), gaussian(32, 64)
    with fpqcli.watch(model, "log", formats="nvfp4", blocks=choice):
        model(x)
    block = json.loads(Path("log/blocks/rank_0_step_000000.json").read_text())["blocks"]
    (block,) = (b for b in block if (b["role"], b["orientation"]) == ("input", "rowwise"))
    errors = (x - decoded(x, "nvfp4")).square().view(-1, 16).sum(1)
    assert block["index"] == (index := 0 if choice is True else int(errors.argmax()))
    assert block["values"] == x.view(-1, 16)[index].tolist()
    assert (
        block["scale_inv"]
        == measure_blocks(x, "nvfp4", backend="reference").scale_inv.flatten()[index]
    )


def test_a_broken_limit_is_a_finding_at_its_step_and_warns_once():
    model = Net(1)
    with (
        pytest.warns(RuntimeWarning) as said,
        fpqcli.watch(model, "log", max={"amax": 9}, include="*up*") as watcher,
    ):
        trained(model, INPUTS)
    steps = {n for n, x in enumerate(INPUTS) if x.abs().max() > 9}
    assert {int(f.message.split()[2].strip(",")) for f in watcher.findings} == steps != set()
    assert (len(said), {f.name for f in watcher.findings}) == (1, {"layers.0.up_proj.input"})


@pytest.mark.parametrize("fault", ["disk", "forward", "backward"])
def test_a_fault_warns_once_and_the_job_goes_on(fault, monkeypatch):
    def failing(real):
        def call(*args):
            if fault == "disk" and "step" in next(iter(args[1])):
                raise OSError(28, "No space left on device")
            if (
                fault != "disk"
                and args[3] == {"forward": "input", "backward": "output_grad"}[fault]
            ):
                raise KeyError("a fault")
            return real(*args)

        return call

    owner, name = (LogWriter, "add") if fault == "disk" else (step_module, "measure_operand")
    monkeypatch.setattr(owner, name, failing(getattr(owner, name)))
    with pytest.warns(RuntimeWarning, match="stopped at step 0") as said:
        found, rows = watched(Net(), INPUTS)
    assert (len(said), rows) == (1, [])
    assert_same_bits(found[0], trained(plain := Net(), INPUTS, sgd(plain))[0])
    assert watched(Net(), INPUTS, "strict")[1] == []  # Here warnings are errors.


def test_a_resumed_run_drops_a_cut_line_and_replaces_the_steps_that_it_repeats():
    watched(Net(1), INPUTS)
    with Path("log/rank_0.jsonl").open("a") as file:
        file.write('{"step":4,"name":"lay')
    assert fpqcli.stats("log").document["run"]["last_step"] == 3
    watched(Net(1), [x * 100 for x in INPUTS[:3]], start_step=2)
    trends = fpqcli.stats("log", tensors="*up_proj.input").document["trends"]
    expected = [*INPUTS[:2], *(x * 100 for x in INPUTS[:3])]
    assert trends[0]["amax"] == [float(x.abs().max()) for x in expected]


@pytest.mark.parametrize("function", ["watch", "capture"])
def test_calls_from_many_threads_lose_nothing(function):
    model, inputs, errors = Net(), batches(32, 8), []

    def work(own):
        try:
            for x in own:
                torch.autograd.grad(loss_of(model, x), list(model.parameters()))
        except Exception as caught:
            errors.append(caught)

    with getattr(fpqcli, function)(model, "log"):
        threads = [threading.Thread(target=work, args=[inputs[n::8]]) for n in range(8)]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
    if function == "watch":
        assert len(logged()) == 32 * 6 * 18
        found = {
            r["amax"] for r in logged() if (r["name"], r["role"]) == ("layers.0.up_proj", "input")
        }
    else:
        files = list(map(load_file, Path("log/rank_0").iterdir()))
        assert [len(file) for file in files] == [12] * 32
        found = {float(file["layers.0.up_proj.input"].abs().max()) for file in files}
    assert (errors, found) == ([], {float(x.abs().max()) for x in inputs})


def test_a_copy_of_the_model_is_not_watched():
    model = Net(1)
    with fpqcli.watch(model, "log", optimizer=sgd(model)):
        trained(copy.deepcopy(model), INPUTS)
        trained(model, INPUTS[:1])
    assert logged()[0]["numel"] == INPUTS[0].numel()


def test_a_layer_that_never_runs_or_cannot_be_read_is_named():
    model = nn.ModuleList(
        [nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32, dtype=torch.cfloat)]
    )
    with warnings.catch_warnings(action="ignore"), fpqcli.watch(model, "log"):
        model[2](model[0](INPUTS[0]).cfloat())
    unreadable, idle = fpqcli.stats("log").findings
    assert (unreadable.name, "such as '1'" in idle.message) == ("2", True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be"),
        ({"start_step": 1.5}, "start_step cannot be 1.5"),
        ({"formats": "nvfp5"}, "Did you mean 'nvfp4'"),
        ({"formats": "bfloat16"}, "no layer with a format"),
        ({"blocks": "some"}, "write an index"),
        ({"min": {"sensitivity": 1}}, "have no sensitivity"),
        ({"optimizer": "adam"}, "must be a torch optimizer"),
        ({"log": 3}, "log must be"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_made(options, message):
    with pytest.raises(fpqcli.FpqError, match=message):
        fpqcli.watch(Net(), "log", **options)
    assert not Path("log").exists()


def test_another_programs_file_is_left_alone():
    Path("log").mkdir()
    Path("log/rank_0.jsonl").write_text('{"loss": 1}')
    with pytest.raises(fpqcli.FpqError, match="not a log"), fpqcli.watch(Net(), "log"):
        pass
    assert Path("log/rank_0.jsonl").read_text() == '{"loss": 1}'
