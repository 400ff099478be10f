import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from fpqcli.checkpoints.tensors import Plane
from fpqcli.measuring import cases
from support import oracle
from support.cli import (
    SAMPLES,
    assert_same_rows,
    codes,
    error,
    fpq,
    in_subprocess,
    report,
    rows,
    saved,
)
from support.tensors import gaussian, hard_tensor

pytestmark = pytest.mark.usefixtures("workdir")

TENSORS = {
    "layers.0.mlp.weight": hard_tensor("outliers", (100, 48), torch.bfloat16, 1),
    "layers.1.mlp.weight": gaussian(33, 70, dtype=torch.float16) + 0.5,
    "layers.0.attn.weight": gaussian(40, 64, seed=2) * 30,
}


@pytest.fixture
def model(workdir):
    others = {"norm": torch.ones(8), "ids": torch.zeros(2, 2).long(), "none": torch.ones(0, 4)}
    return saved("model.safetensors", TENSORS | others)


def assert_figures(row, expected):
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=2e-6, abs=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_rows_and_totals_match_their_definitions(model, backend):
    found = report("stats", model, "--orientation", "both", "--backend", backend)
    assert (found["schema_version"], found["command"], found["backend"]) == (1, "stats", backend)
    assert (len(found["tensors"]), len(found["totals"])) == (12, 4)
    for row in found["tensors"] + found["totals"]:
        tensors = TENSORS.values() if row["name"] == "total" else [TENSORS[row["name"]]]
        matrices = [
            (x.T if row["orientation"] == "columnwise" else x).float().numpy() for x in tensors
        ]
        assert_figures(row, oracle.metrics(matrices, row["format"]))
        assert_figures(row, oracle.value_metrics(np.concatenate([m.ravel() for m in matrices])))
        assert (
            sum(item["count"] for item in row["scale_histogram"])
            == row["block_count"] - row["zero_blocks"]
        )
    assert {item["name"]: item["reason"] for item in found["skipped"]} == {
        "norm": "fewer than two axes",
        "ids": "not a high-precision float: int64",
        "none": "empty",
    }


def test_a_row_has_exactly_the_documented_keys(model):
    row = rows("stats", model, "--format", "NVFP4")["layers.0.mlp.weight"]
    assert list(row) == [
        *("name", "shape", "numel", "dtype", "format", "orientation", "origin"),
        *("min", "max", "mean", "std", "amax", "l1_norm", "l2_norm", "dynamic_range"),
        *("kurtosis", "nonfinite", "block_count", "zero_blocks", "flushed_blocks"),
        *("scale_inv_min", "scale_inv_max", "scale_inv_mean", "scale_inv_std", "scale_log2_std"),
        *("global_scale_inv", "scale_histogram", "mse", "sqnr_db", "block_sqnr_db"),
        *("max_abs_error", "cosine", "gain", "underflow_pct", "overflow_pct"),
        *("data_bytes", "scale_bytes", "padding_bytes", "total_bytes", "bits_per_element"),
    ]
    assert list(row.values())[1:7] == [[100, 48], 4800, "bfloat16", "nvfp4", "rowwise", "simulated"]
    assert list(row.values())[-5:] == [2400, 304, 212, 2916, 8 * 2916 / 4800]
    assert row["global_scale_inv"] == pytest.approx(row["amax"] / 2688)


def test_convolutions_experts_and_activations_are_viewed_differently():
    tensors = {
        "conv.weight": gaussian(8, 5, 3, 3),
        "mlp.experts.up_proj": gaussian(3, 20, 32) * torch.tensor([1, 100, 1e4])[:, None, None],
        "moe.input": gaussian(3, 20, 32) * torch.tensor([1, 100, 1e4])[:, None, None],
    }
    found = rows("stats", saved("m.safetensors", tensors), "--format", "nvfp4")
    views = {
        "conv.weight": [tensors["conv.weight"].reshape(8, 45).numpy()],
        "mlp.experts.up_proj": list(tensors["mlp.experts.up_proj"].numpy()),
        "moe.input": [tensors["moe.input"].reshape(60, 32).numpy()],
    }
    for name, matrices in views.items():
        assert_figures(found[name], oracle.metrics(matrices, "nvfp4"))
    assert found["mlp.experts.up_proj"]["global_scale_inv"] is None
    assert found["mlp.experts.up_proj"]["scale_bytes"] == 3 * (40 + 4)


def test_optimizer_state_is_measured_only_when_named():
    path = saved(
        "m.safetensors", {"w": gaussian(4, 32), "optimizer.state.w.exp_avg": gaussian(4, 32)}
    )
    assert list(rows("stats", path, "--format", "mxfp8")) == ["w"]
    assert list(rows("stats", path, "--format", "mxfp8", "--tensor", "*w*")) == ["w"]
    assert len(rows("stats", path, "--format", "mxfp8", "--tensor", "*exp_avg")) == 1


def test_degenerate_tensors_give_nulls_and_warnings():
    bad = gaussian(4, 32)
    bad[0, :2] = torch.tensor([torch.nan, torch.inf])
    flushed = torch.full((32, 32), 1e-7)
    flushed[0, 0] = 1
    tensors = {
        "zeros": torch.zeros(4, 32),
        "exact": torch.ones(4, 32) * 3,
        "bad": bad,
        "flushed": flushed,
    }
    path = saved("m.safetensors", tensors)
    found = rows("stats", path, "--format", "mxfp8")
    assert [
        found["zeros"][key] for key in ("sqnr_db", "scale_inv_min", "dynamic_range", "kurtosis")
    ] == [None] * 4
    assert (found["exact"]["mse"], found["exact"]["sqnr_db"], found["exact"]["std"]) == (0, None, 0)
    assert found["bad"]["nonfinite"] == 2
    warnings = fpq("stats", path).stderr
    assert "bad: 2 NaN or Inf values" in warnings
    assert "flushed: nvfp4 flushes 63 of 64 blocks" in warnings
    for name in tensors:
        assert name in fpq("stats", path, "--tensor", name, "--block", "0").stdout


def test_rules_mix_formats_and_total_the_whole_model(model):
    found = report("stats", model, "--rule", "*.mlp.*=nvfp4", "--format", "mxfp8")
    assert [(row["format"], row["tensor_count"]) for row in found["totals"]] == [
        ("mxfp8", 1),
        ("nvfp4", 2),
    ]
    x = {name: t.float().numpy() for name, t in TENSORS.items()}
    q = [oracle.decoded(m, "nvfp4" if "mlp" in name else "mxfp8").ravel() for name, m in x.items()]
    (overall,) = found["overall"]
    expected = oracle.sqnr_db(np.concatenate([m.ravel() for m in x.values()]), np.concatenate(q))
    assert (overall["format"], overall["sqnr_db"]) == ("mixed", pytest.approx(expected))
    assert (
        "all measured" in fpq("stats", model, "--rule", "*.mlp.*=nvfp4", "--format", "mxfp8").stdout
    )


def test_several_formats_come_from_one_read(model, monkeypatch):
    reads, read = [], Plane.read
    monkeypatch.setattr(Plane, "read", lambda self, window: reads.append(1) or read(self, window))
    report("stats", model, "--format", "mxfp8,nvfp4,fp8,nvfp4:rht", "--orientation", "both")
    assert len(reads) == len(TENSORS)


def test_a_tensor_of_many_bands_gives_the_same_rows(monkeypatch):
    path = saved("m.safetensors", {"w": hard_tensor("outliers", (700, 300), torch.bfloat16, 0)})
    args = (
        "--format",
        "nvfp4:rht:sr,fp8,fp8:row,mxfp8:2d",
        "--orientation",
        "both",
        "--metrics",
        "all",
    )
    whole = report("stats", path, *args)
    monkeypatch.setattr(cases.Case.scan, "__defaults__", (1,))
    assert_same_rows(report("stats", path, *args), whole)


def test_amax_shows_what_a_stale_range_clips(model):
    x = TENSORS["layers.0.attn.weight"]
    found = report(
        "stats", model, "--tensor", "*attn*", "--format", "fp8,nvfp4,mxfp8", "--amax", "56"
    )
    fp8, nvfp4, mxfp8 = found["tensors"]
    assert fp8["overflow_pct"] == pytest.approx(100 * (x.abs() > 58).double().mean().item())
    assert_figures(nvfp4, oracle.metrics([x.numpy()], "nvfp4", amax=56))
    assert (mxfp8["overflow_pct"], codes(found)) == (0, ["amax-ignored"])
    assert "over %" in fpq("stats", model, "--format", "fp8", "--amax", "1").stdout
    assert "tensor scale" in error("stats", model, "--format", "mxfp8", "--amax", "1")


def test_the_seed_changes_only_stochastic_rows(model):
    a, again, b = (
        report("stats", model, "--format", "nvfp4,nvfp4:sr", "--seed", n)["totals"]
        for n in (1, 1, 2)
    )
    assert a == again
    assert a[0] == b[0]
    assert a[1]["mse"] != b[1]["mse"]


def test_metrics_picks_the_columns(model):
    args = "stats", model, "--format", "nvfp4", "--metrics", "kurtosis,max_blockwise_dynamic_range"
    assert "total  kurtosis  block range\n" in fpq(*args, "--output", "r.csv").stdout
    table = list(csv.DictReader(Path("r.csv").read_text().splitlines()))
    assert list(table[0])[7:] == ["kurtosis", "max_blockwise_dynamic_range"]
    blocks = TENSORS["layers.0.attn.weight"].abs().reshape(-1, 16).double()
    expected = (blocks.amax(1) / blocks.amin(1)).log2().max().item()
    assert float(table[0]["max_blockwise_dynamic_range"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("key", "rising"), [("sqnr_db", True), ("mse", False), ("numel", False), ("name", True)]
)
def test_sort_puts_the_worst_first(model, key, rising):
    values = [row[key] for row in report("stats", model, "--sort", key)["tensors"]]
    assert values == sorted(values, reverse=not rising)
    assert "layers." in fpq("stats", model, "--sort", key).stdout


def test_a_sort_key_that_no_row_has_changes_nothing(model):
    assert report("stats", model, "--sort", "step") == report("stats", model)
    assert "layers." in fpq("stats", model, "--sort", "step").stdout


def test_files_hold_what_json_prints(model):
    printed = report("stats", model, "--output", "r.json", "--output", "r.CSV")
    assert json.loads(Path("r.json").read_text()) == printed
    table = list(csv.DictReader(Path("r.CSV").read_text().splitlines()))
    for cells, row in zip(table, printed["tensors"], strict=True):
        del row["scale_histogram"]
        row["shape"] = "x".join(map(str, row["shape"]))
        assert cells == {key: "" if value is None else str(value) for key, value in row.items()}


def test_one_command_finds_the_outlier_channels_of_the_sample():
    dump = SAMPLES / "activations.safetensors"
    assert (
        "Outlier columns, by RMS over the median: 411 (66x), 37 (39x), 200 (26x)"
        in fpq("stats", dump).stdout
    )
    spots = report("stats", dump, "--format", "nvfp4")["hotspots"]
    assert {spot["index"] for spot in spots if spot["outlier"]} == {37, 200, 411}


@pytest.mark.parametrize("size", [1.0, 1e-30, 1e30])
def test_hotspots_give_each_line_its_share_of_the_error(size):
    x = hard_tensor("outliers", (300, 4000), torch.float32, 4) * size
    squares = (x.double().numpy() - oracle.decoded(x.numpy(), "mxfp8")) ** 2
    spots = report("stats", saved("m.safetensors", {"x": x}), "--format", "mxfp8")["hotspots"]
    for axis, name in enumerate(("row", "column")):
        shares = 100 * squares.sum(axis=1 - axis) / squares.sum()
        found = {spot["index"]: spot["error_pct"] for spot in spots if spot["axis"] == name}
        assert set(np.argsort(-shares)[:5]) <= found.keys()
        assert list(found.values()) == pytest.approx(shares[list(found)], rel=1e-4)


def test_the_cpu_path_never_imports_torch():
    check = "assert not {'torch', 'ml_dtypes'} & set(sys.modules)"
    mixed = SAMPLES / "mixed", "--reference", SAMPLES / "model.safetensors"
    for args in (("stats", SAMPLES / "activations.safetensors", "--block", "0"), ("check", *mixed)):
        done = in_subprocess(*args, after=check)
        assert done.returncode == 0, done.stderr


def test_without_the_extension_the_reference_runs_and_says_so_once(model):
    done = in_subprocess(
        "stats", model, "--json", before="sys.modules['fpq_kernels.cpu._native'] = None"
    )
    assert json.loads(done.stdout)["backend"] == "reference"
    assert done.stderr.count("did not load") == 1


def test_formats_lists_bits_per_element():
    bits = {row["format"]: row["bits_per_element"] for row in report("formats")["formats"]}
    expected = {
        "mxfp8": 8.25,
        "mxfp6": 6.25,
        "mxfp4": 4.25,
        "nvfp4": 4.5,
        "nvfp4:1x32": 4.25,
        "fp8": 8,
    }
    assert bits.items() >= expected.items()
    assert "nvfp4:4over6:mse" in fpq("formats").stdout


def test_gpt2s_masks_and_transposed_weights_are_pointed_out():
    x = gaussian(32, 96)
    mask = torch.ones(96, 96)
    model = {"h.0.attn.c_attn.weight": x, "h.0.attn.c_attn.bias": x[0], "h.0.attn.bias": mask}
    found = report("stats", saved("m.safetensors", model))["findings"]
    assert [(f["code"], f["name"]) for f in found] == [
        ("input-first", "h.0.attn.c_attn.weight"),
        ("lossless-in-total", "h.0.attn.bias"),
    ]
    lift = 10 * torch.log10(1 + mask.sum() / x.square().sum())
    assert f"by {lift:.1f} dB" in found[1]["message"]
    model["h.0.attn.c_attn.bias"] = x[:, 0]
    assert codes(report("stats", saved("m.safetensors", model), "--exclude", "*.attn.bias")) == []
