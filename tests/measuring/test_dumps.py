"""`fpq stats` with a dump, and of one."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from fpq_kernels import dequantize, quantize
from fpqcli.measuring.output_error import products
from support import oracle
from support.cli import codes, error, fpq, in_subprocess, report, rows, saved
from support.models import Net, batches, captured, decoded, observed, output_sums
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
STATS = ("stats", "net.safetensors", "--dump", "dump")
FIRST = "dump/rank_0/step_000000.safetensors"


def assert_figures(row, sums, steps):
    assert row["output_sqnr_db"] == pytest.approx(10 * np.log10(sums[0] / sums[1]), abs=1e-3)
    assert row["sensitivity"] == pytest.approx(sums[2] / steps / row["numel"], rel=1e-3, abs=0)


def rewrite(change):
    with safe_open(FIRST, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(FIRST).items()}
    change(tensors, metadata)
    saved(FIRST, tensors, **metadata)


@pytest.mark.parametrize("weight_only", [False, True])
@pytest.mark.parametrize(("fmt", "backend"), [("nvfp4", "cpu"), ("mxfp8", "reference")])
def test_output_metrics_are_those_of_a_plain_product(fmt, backend, weight_only):
    model = Net()
    captured(model, batches())
    found = report(*STATS, "--format", fmt, "--backend", backend, *["--weight-only"] * weight_only)
    seen, total = observed(model, batches()), 0
    assert len(found["tensors"]) == 6
    for row in found["tensors"]:
        x, gradient = seen[row["name"].removesuffix(".weight")]
        sums = output_sums(model.get_parameter(row["name"]), x, gradient, fmt, weight_only)
        assert_figures(row, sums, steps=2)
        total += sums
    assert_figures(found["totals"][0], total, steps=2)


@pytest.mark.parametrize(
    ("fmt", "for_inputs", "way"),
    [
        ("nvfp4:4over6:2d", "nvfp4", "rowwise"),
        ("fp8:128x128", "fp8:1x128", "rowwise"),
        ("fp8:row", "fp8:row", "columnwise"),
        ("mxfp4", "mxfp4", "columnwise"),
    ],
)
def test_bands_chunks_and_threads_change_nothing(monkeypatch, fmt, for_inputs, way):
    monkeypatch.setattr(products, "_WEIGHT_ITEMS", 1)
    monkeypatch.setattr(products, "_MAX_TOKENS", 5)
    model = nn.Sequential(nn.Linear(32, 300))
    captured(model, batches())
    options = (*STATS, "--format", fmt, "--orientation", way, "--threads")
    (row,) = report(*options, 1)["tensors"]
    assert report(*options, 3)["tensors"] == [row]

    def round_trip(x, fmt, **options):
        parts = quantize(x, fmt, backend="reference", **options)
        return dequantize(*parts, fmt, shape=x.shape, backend="reference", **options).double()

    (x, gradient), weight = observed(model, batches())["0"], model[0].weight.detach()
    exact = x.double() @ weight.double().T
    e = round_trip(x, for_inputs) @ round_trip(weight, fmt, columnwise=way != "rowwise").T - exact
    assert_figures(row, [float(v.square().sum()) for v in (exact, e, gradient * e)], steps=2)


def test_kept_tokens_stand_for_all_that_the_layer_saw():
    model, same = Net(1), [gaussian(1, 32).expand(40, 32)]
    captured(model, same, max_tokens=4)
    x, gradient = observed(model, same)["layers.0.up_proj"]
    row = rows(*STATS, "--format", "mxfp8")["layers.0.up_proj.weight"]
    assert_figures(row, output_sums(model.layers[0].up_proj.weight, x, gradient, "mxfp8"), steps=1)


def test_stored_weights_are_compared_with_their_reference():
    model = Net(1)
    captured(model, batches())
    fpq("quantize", "net.safetensors", "--format", "mxfp8", "--output", "out")
    name, (x, gradient) = "layers.0.up_proj.weight", observed(model, batches())["layers.0.up_proj"]
    assert rows("stats", "out", "--dump", "dump")[name]["output_sqnr_db"] is None
    row = rows("stats", "out", "--dump", "dump", "--reference", "net.safetensors")[name]
    assert_figures(row, output_sums(model.get_parameter(name), x, gradient, "mxfp8"), steps=2)


def test_the_keys_sort_and_fill_columns_but_only_with_a_dump():
    captured(Net(), batches(), exclude="*.1.down_proj")
    found = report(*STATS, "--format", "nvfp4", "--sort", "sensitivity", "--output", "a.csv")
    *values, last = (row["sensitivity"] for row in found["tensors"])
    assert values == sorted(values, reverse=True)
    assert last is None
    first = next(csv.DictReader(Path("a.csv").read_text().splitlines()))
    assert float(first["sensitivity"]) == values[0]
    assert "output dB  sensitivity" in fpq(*STATS).stdout
    plain = report(*STATS[:2], "--metrics", "all", "--output", "a.csv")
    assert "sensitivity" not in json.dumps(plain) + Path("a.csv").read_text()
    for flags in (("--sort", "sensitivity"), ("--metrics", "output_sqnr_db"), ("--weight-only",)):
        assert f"{flags[-1]} needs --dump" in error(*STATS[:2], *flags)


def test_without_gradients_there_is_no_sensitivity():
    captured(Net(1), batches(), backward=False)
    found = report(*STATS)
    assert codes(found) == ["no-gradients"]
    assert all(row["sensitivity"] is None and row["output_sqnr_db"] for row in found["tensors"])
    assert "needs gradients" in error(*STATS, "--sort", "sensitivity")


def test_nan_in_a_dump_is_counted_and_measured_as_zero():
    model, name = Net(1), "layers.0.up_proj"
    captured(model, batches(1))
    x, gradient = observed(model, batches(1))[name]
    x[0, 0] = gradient[1, 1] = 0

    def plant(tensors, _):
        tensors[f"{name}.input"][0, 0], tensors[f"{name}.output_grad"][1, 1] = np.nan, np.inf

    rewrite(plant)
    found = report(*STATS, "--format", "mxfp8", "--tensor", f"{name}.weight")
    assert codes(found) == ["nonfinite-dump"]
    assert "2 NaN or Inf" in found["findings"][0]["message"]
    sums = output_sums(model.layers[0].up_proj.weight, x, gradient, "mxfp8")
    assert_figures(found["tensors"][0], sums, steps=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, metadata: metadata.update(fpq_dump="2"), "version 2"),
        (lambda _, metadata: metadata.pop("fpq_dump"), "not a file of a dump"),
        (lambda _, metadata: metadata.update(layers="["), "damaged"),
        (lambda tensors, _: tensors.pop("layers.0.up_proj.input"), "does not fit"),
        (lambda t, _: t.update({"layers.0.up_proj.input": torch.ones(6, 16)}), "[64, 32]"),
    ],
)
def test_a_dump_that_cannot_be_trusted_is_refused(change, message):
    captured(Net(1), batches(1))
    rewrite(change)
    assert message in error(*STATS)


def test_a_missing_or_foreign_dump_is_explained():
    saved("net.safetensors", {"other.weight": gaussian(4, 32)})
    assert "fpq capture" in error(*STATS)
    captured(Net(1), batches(1), folder="b/dump")
    assert "none of its layers" in error(*STATS[:3], "b/dump")


def test_the_three_commands_leave_torch_alone():
    captured(Net(1), batches(1))
    for command in (
        STATS,
        ("plan", *STATS[1:], "--bits", 99, "--output", "plan.toml"),
        ("quantize", *STATS[1:], "--config", "plan.toml", "--output", "out"),
    ):
        done = in_subprocess(*command, after="assert 'torch' not in sys.modules")
        assert done.returncode == 0, done.stderr


def drifting(step):
    """Channel 5 is always hot and grows, 9 is hot in three of four steps, and 20 in one."""
    x = gaussian(24, 64, seed=step)
    x[:, 5] *= 30 * (1 + step)
    x[:, 9] *= 10 if step else 1
    x[:, 20] *= 1 if step else 500
    return x


@pytest.mark.parametrize("layout", ["fpq", "transformer-engine", "flat"])
def test_trends_follow_each_tensor_and_name_the_channels_that_stay_hot(layout):
    inputs, steps = [drifting(n) for n in range(4)], [0, 1, 2, 3]
    if layout == "fpq":
        captured(nn.Sequential(nn.Linear(64, 4)), inputs, backward=False)
    else:
        steps = [5, 20, 100, 1000]
        for step, x in zip(steps, inputs, strict=True):
            name = f"rank_0/iter_{step}/fc1.pt" if layout != "flat" else f"fc1_rank0_step{step}.pt"
            Path("dump", name).parent.mkdir(parents=True, exist_ok=True)
            torch.save(x, Path("dump", name))
    (trend,) = report("stats", "dump", "--format", "nvfp4")["trends"]
    assert trend["name"] == ("0.input" if layout == "fpq" else "fc1.pt")
    assert (trend["steps"], trend["rank"], trend["format"]) == (steps, 0, "nvfp4")
    assert trend["amax"] == [float(x.abs().max()) for x in inputs]
    assert trend["sqnr_db"] == pytest.approx(
        [oracle.sqnr_db(x, decoded(x, "nvfp4")) for x in inputs]
    )
    assert [(c["index"], c["steps"]) for c in trend["hot_channels"]] == [(5, 4), (9, 3)]
    rms = np.array([x.square().mean(0).sqrt().numpy() for x in inputs])
    ratio = np.median(rms[:, 5] / np.median(rms, axis=1))
    assert trend["hot_channels"][0]["rms_ratio"] == pytest.approx(ratio, rel=1e-5)
    assert f"5 ({ratio:.0f}x), 9 (" in fpq("stats", "dump").stdout


def test_an_inputs_trend_has_the_spike_that_no_kept_token_has():
    inputs = [gaussian(512, 32, seed=n) for n in range(3)]
    for n, x in enumerate(inputs):
        x[0, 3] = 10 ** (n + 1)
    captured(nn.Sequential(nn.Linear(32, 4)), inputs, max_tokens=4)
    found = report("stats", "dump", "--format", "nvfp4")
    assert max(row["amax"] for row in found["tensors"]) < 10
    trends = {trend["name"]: trend["amax"] for trend in found["trends"]}
    assert trends["0.input"] == [10, 100, 1000]
    assert trends["0.output_grad"][0] == load_file(FIRST)["0.output_grad"].abs().max()
    assert "of those kept" in fpq("stats", "dump").stdout


@pytest.mark.parametrize("unit", [1e-30, 1.0, 1e30])
def test_hot_channels_are_found_at_any_magnitude_and_beside_nan(unit):
    for step in range(4):
        x = drifting(step) * unit
        x[0, :2] = torch.tensor([torch.nan, torch.inf])
        saved(f"dump/step_{step}.safetensors", {"x": x})
    (trend,) = report("stats", "dump", "--format", "mxfp8")["trends"]
    assert [channel["index"] for channel in trend["hot_channels"]] == [5, 9]


def test_ranks_have_trends_of_their_own_within_one_screen(monkeypatch):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        captured(Net(), batches(3))
    trends = report("stats", "dump")["trends"]
    assert len(trends) == 2 * 12 * 2
    assert all(trend["steps"] == [0, 1, 2] for trend in trends)
    printed = fpq("stats", "dump").stdout
    assert "From step 0 to step 2" in printed
    assert len(printed.splitlines()) < 24
    assert "layers.1.up_proj.input (rank 1)" in fpq("stats", "dump", "--all").stdout
    assert "trends" not in report("stats", FIRST)


def test_transformer_engines_own_dump_has_a_trend(conformance):
    found = report("stats", conformance / "checkpoints/te-dump", "--format", "mxfp8")
    (trend,) = found["trends"]
    own = [row for row in found["tensors"] if "decoder_0_mxfp8_fc1_activation" in row["name"]]
    assert (trend["steps"], trend["sqnr_db"]) == ([100, 200], [row["sqnr_db"] for row in own])
