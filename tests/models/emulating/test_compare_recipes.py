import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fpqcli import FpqError, Recipe, compare_recipes, emulate
from support.cli import ROOT, codes, error, fpq, report
from support.models import ARCHITECTURES, Net, language_model, loss_of, save_language_model
from support.pages import Packed, packed
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
BATCHES = [gaussian(24 + n, 32, seed=n) for n in range(4)]


def compared(model, batches=BATCHES, **options):
    return compare_recipes(model, lambda x: loss_of(model, x), batches, **options)


def passes(model, pattern):
    """The loss of each batch, and its gradient for the weights whose names have the pattern."""
    weights = [p for name, p in model.named_parameters() if pattern in name and p.dim() == 2]
    losses = [loss_of(model, x) for x in BATCHES]
    found = [torch.cat([g.flatten() for g in torch.autograd.grad(x, weights)]) for x in losses]
    return torch.stack(losses).detach().double(), torch.stack(found).double()


@pytest.mark.parametrize("layer", ["", "layers.1.up_proj"])
def test_the_figures_are_those_of_the_gradients_that_emulate_gives(layer):
    losses, exact = passes(model := Net(), layer)
    with emulate(model, "nvfp4"):
        emulated_losses, emulated = passes(model, layer)
    gaps, total, emulated_total = emulated_losses - losses, exact.sum(0), emulated.sum(0)
    expected = {
        "grad_cosine": torch.cosine_similarity(exact, emulated).mean(),
        "grad_gain": ((exact * emulated).sum(1) / exact.square().sum(1)).mean(),
        "summed_cosine": torch.cosine_similarity(total, emulated_total, 0),
        "summed_gain": total @ emulated_total / (total @ total),
        "noise_ratio": (emulated - exact).var(0).sum() / exact.var(0).sum(),
    } | ({} if layer else {"loss_gap": gaps.mean(), "loss_gap_stderr": gaps.std() / 2})
    found = compared(model, iter(BATCHES), formats=["mxfp8", "nvfp4"])
    rows = [row for row in found.layers if row["name"] == layer] if layer else found.recipes
    assert [row["recipe"] for row in rows] == ["mxfp8", "nvfp4"]
    for key, value in expected.items():
        assert rows[1][key] == pytest.approx(float(value), rel=1e-3), key


def test_a_layers_share_is_the_harm_that_it_does_and_its_rule_removes_that(tmp_path):
    model = Net()
    model.layers[1].down_proj.weight.data *= 8
    pairs = [(x, model(x).detach()) for x in BATCHES]

    def run(**options):
        return compare_recipes(
            model,
            lambda pair: (model(pair[0]) - pair[1]).square().mean(),
            pairs,
            formats="nvfp4",
            **options,
        )

    found = run(output=tmp_path / "page.html")
    assert Packed(tmp_path / "page.html").data["map"]["keys"][0] == "share_pct"
    gap, worst = found.recipes[0]["loss_gap"], found.layers[0]
    assert sum(row["loss_gap"] for row in found.layers) == pytest.approx(gap, rel=0.03)
    assert worst["loss_gap"] == pytest.approx(
        run(include=worst["name"]).recipes[0]["loss_gap"], rel=0.15
    )
    rules = found.document["rules"][:2]
    spared = run(rules={rule["match"]: rule["format"] for rule in rules}).recipes[0]["loss_gap"]
    assert spared / gap == pytest.approx(1 - sum(rule["share"] for rule in rules), abs=0.05)


def test_a_gap_that_is_only_chance_has_no_shares_and_no_rules():
    """A loss that is linear in each layer's output is as often lowered by rounding as raised."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(40))
    found = compare_recipes(
        layers, lambda x: sum(layer(x).mean() for layer in layers), [gaussian(32, 64)] * 2
    )
    assert found.document["rules"] == []
    assert {row["share"] for row in found.layers} == {None}
    cosines = [row["grad_cosine"] for row in found.layers if row["recipe"] == "nvfp4:train"]
    assert cosines == sorted(cosines)


def test_it_repeats_the_dropout_and_changes_no_state():
    model = nn.Sequential(Net(), nn.Dropout(), nn.BatchNorm1d(32), nn.Linear(32, 32))
    loss_of(model, BATCHES[0]).backward()

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        return [t.tolist() for t in (*tensors, torch.get_rng_state())]

    before, backward = state(), Recipe("backward", base="nvfp4:train", fprop=("bfloat16",) * 2)
    found = compared(model, formats=[Recipe("exact"), backward])
    assert state() == before
    assert [row["loss_gap"] for row in found.recipes] == [0, 0]
    assert (found.recipes[0]["grad_cosine"], found.recipes[0]["noise_ratio"]) == (
        pytest.approx(1),
        0,
    )
    assert 0.8 < found.recipes[1]["grad_cosine"] < 0.999
    assert found.document["rules"] == []
    assert found.recipes == compared(model, formats=[Recipe("exact"), backward]).recipes


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_figure(reentrant):
    model = Net()

    def loss(x):
        x = x.clone().requires_grad_()
        return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=reentrant).square().mean()

    found = compare_recipes(model, loss, BATCHES, formats="nvfp4")
    assert found.recipes[0] == pytest.approx(compared(model, formats="nvfp4").recipes[0])
    assert all(p.grad is None for p in model.parameters())


def test_what_cannot_be_compared_is_an_error():
    model = Net()
    for batches, message in (([], "no batches"), ([BATCHES[0] * torch.nan], "exact loss")):
        with pytest.raises(FpqError, match=message):
            compared(model, batches)
    with pytest.raises(FpqError, match="one number"):
        compare_recipes(model, model, BATCHES)
    with pytest.raises(FpqError, match="has no noise_ratio"):
        compared(model, BATCHES[:1], max={"noise_ratio": 1})


def test_emulation_works_under_ddp_and_fsdp2():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {"PYTHONPATH": str(ROOT / "tests")}
    env["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    job = [*launcher, Path(__file__).with_name("emulating_job.py")]
    done = subprocess.run(job, env=os.environ | env, timeout=400, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:6000]


@pytest.fixture
def train():
    save_language_model(language_model(), "m")
    np.save("ids.npy", np.random.default_rng(0).integers(1, 60, (3, 24)))
    return "eval", "m", "--train", "--tokens", "ids.npy"


def test_eval_train_is_compare_recipes_on_the_next_token_loss(train):
    Path("fpq.toml").write_text('[recipe.Forward]\nfprop = ["nvfp4", "nvfp4:2d"]\n')
    model, rows = language_model().float(), torch.from_numpy(np.load("ids.npy"))[:, None]
    options = {"formats": ["nvfp4:train", "forward"], "exclude": "lm_head"}
    expected = compare_recipes(
        model, lambda ids: model(input_ids=ids, labels=ids).loss, rows, **options
    )
    found = report(*train, "--format", "nvfp4:train,forward")
    for key in ("loss", "loss_gap", "grad_cosine", "noise_ratio"):
        assert [r[key] for r in found["recipes"]] == pytest.approx(
            [r[key] for r in expected.recipes], rel=0.05
        )
    assert [row["recipe"] for row in found["recipes"]] == ["nvfp4:train", "Forward"]
    assert found["recipes"][0]["loss_gap"] == found["recipes"][1]["loss_gap"]
    assert len(found["layers"]) == 2 * 14
    assert "a recipe for training" in error(
        "eval", "m", "--tokens", "ids.npy", "--format", "forward"
    )


def test_eval_train_is_a_gate_with_every_view(train):
    outputs = [word for suffix in ("md", "xml", "csv") for word in ("-o", f"out.{suffix}")]
    screen = fpq(*train, "--min", "grad_cosine=0.97", *outputs, status=1).stdout
    assert "FAILED: 1 of 2 recipes." in screen
    assert "nvfp4:train: grad_cosine is 0." in screen
    assert "| `mxfp8` |" in Path("out.md").read_text()
    assert Path("out.xml").read_text().count("<failure") == 1
    page = packed(*train, "--min", "grad_cosine@mxfp8=0.97")
    assert [row[0] for row in page.data["recipes"]["rows"]] == ["mxfp8", "nvfp4:train"]
    assert "grad_cosine" in page.data["map"]["keys"]
    assert "grad_cosine" in error(*train, "--max", "kl_mean=1")
    assert "--calibrate cannot go with --train" in error(*train, "--calibrate", "self")


@pytest.mark.parametrize(("rows", "flags"), [("recipes", ["--train"]), ("models", [])])
def test_rules_that_only_keep_layers_wide_leave_the_others_quantized(train, rows, flags):
    run = "eval", "m", "--tokens", "ids.npy", *flags, "--rule"
    found = report(*run, "*.0.mlp.down_proj*=bfloat16")[rows]
    assert len(found) == 2
    assert all(row["loss_gap" if flags else "kl_mean"] for row in found)
    assert "quantize" in error(*run, "absent=nvfp4")


def test_eval_train_keeps_a_mixtures_routers_wide_and_ranks_its_experts(train):
    save_language_model(language_model("qwen3_moe", **ARCHITECTURES["qwen3_moe"]), "moe")
    found = report("eval", "moe", *train[2:], "--format", "mxfp8")
    assert codes(found) == []
    assert "model.layers.1.mlp.experts.*.down_proj" in {row["name"] for row in found["layers"]}


def test_a_recipe_is_refused_where_one_format_is_needed():
    from support.models import batches, captured

    path = captured(Net(), batches())
    for command in (
        ("plan", "--dump", "dump", "--bits", 5),
        ("stats",),
        ("size",),
        ("quantize", "-o", "q"),
    ):
        assert "a recipe for training" in error(
            command[0], path, *command[1:], "--format", "nvfp4:train"
        )
