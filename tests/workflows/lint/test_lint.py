"""What needs no exporter's files. test_planted_faults.py plants faults in those."""

import json
from pathlib import Path

import pytest
import torch

from fpq_kernels import dequantize, quantize
from fpqcli.judging import bits
from support.cli import SAMPLES, codes, error, fpq, report, saved
from support.tensors import gaussian
from support.writers import CONTAINERS, modelopt_nvfp4, write

pytestmark = pytest.mark.usefixtures("workdir")

X = gaussian(32, 64) / 50


def errors(*args):
    found = report("lint", *args, status=1)["findings"]
    return [(f["code"], f["name"], f["message"]) for f in found if f["severity"] == "error"]


def experts(count, **changes):
    tensors = {}
    for n in range(count):
        tensors |= modelopt_nvfp4(f"mlp.experts.{n}.down_proj.weight", X[:2])
        tensors[f"mlp.experts.{n}.down_proj.input_scale"] = torch.tensor(-float(n))
    return saved("m.safetensors", tensors | changes)


def test_many_experts_take_one_entry_and_json_keeps_each():
    shown = fpq("lint", experts(256), status=1).stdout
    assert len(shown.splitlines()) < 16
    assert "256 tensors in all: mlp.experts.*.down_proj.input_scale" in " ".join(shown.split())
    assert "FAILED: 256 errors." in shown
    assert len(errors("m.safetensors")) == 256
    assert fpq("lint", "m.safetensors", "--all", status=1).stdout.count(": this scale is") == 256


def test_ignoring_a_code_is_said_and_a_wrong_one_is_refused():
    args = "lint", experts(2), "--ignore"
    assert (
        "Ignored 2 bad-global-scale, 2 unchecked."
        in fpq(*args, "bad-global-scale,unchecked").stdout
    )
    assert report(*args, "bad-global-scale")["ignored"] == {"bad-global-scale": 2}
    assert "Did you mean 'bad-global-scale'" in error(*args, "bad-global-scales")


def test_flags_narrow_it_and_rules_do_not():
    Path("fpq.toml").write_text('[[rule]]\nmatch = "*"\nskip = true')
    assert len(errors(experts(3))) == 3
    assert len(errors("m.safetensors", "--exclude", "*.1.*")) == 2
    assert "matches no tensor" in error("lint", "m.safetensors", "--tensor", "absent")


def test_what_could_not_be_checked_is_said():
    gptq = {"g.qweight": torch.ones(4, 4, dtype=torch.int32), "g.scales": torch.ones(1, 4)}
    path = saved(
        "m.safetensors", modelopt_nvfp4("a.weight", X) | modelopt_nvfp4("b.weight", X) | gptq
    )
    shown = " ".join(fpq("lint", path).stdout.split())
    for words in ("cannot read it: GPTQ", "Pass --reference", "no quantization config"):
        assert words in shown
    partial = saved("r.safetensors", {"a.weight": X, "c": X[0]})
    assert "b.weight: it was not compared" in fpq("lint", path, "--reference", partial).stdout
    other = saved("o.safetensors", {"x": X, "y": X})
    assert "no tensor could be compared" in error("lint", path, "--reference", other)
    assert "no scale was checked" in " ".join(fpq("lint", other).stdout.split())


@pytest.mark.parametrize("kind", CONTAINERS)
def test_nan_is_found_in_every_container(kind):
    x = gaussian(6, 64)
    x[4, 9], x[5, 0] = torch.nan, torch.inf
    ((code, _, message),) = errors(write(kind, {"w": x})[0])
    assert code == "nonfinite-value"
    assert "in 2 of its float32 values, the first at [4, 9]" in message


@pytest.mark.parametrize("dtype", sorted(set(bits.CAN_BE_NONFINITE) - {"float32", "float64"}))
def test_every_pattern_of_a_small_float_is_judged_as_torch_judges_it(dtype):
    kind = getattr(torch, dtype)
    whole = torch.int16 if kind.itemsize == 2 else torch.int8
    patterns = torch.arange(torch.iinfo(whole).min, torch.iinfo(whole).max + 1).to(whole)
    bad = ~patterns.view(kind).float().isfinite()
    assert (bits.nonfinite(patterns.numpy(), dtype) == bad.numpy()).all()
    assert not bits.any_nonfinite(patterns[~bad].numpy, dtype)
    assert all(bits.any_nonfinite(one.numpy, dtype) for one in patterns[bad].split(1))


@pytest.mark.parametrize("place", [(0, 0), (37, 64), (299, 129)])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T.contiguous().T, lambda x: x.repeat(1, 2)[:, :130]]
)
def test_every_value_is_read_whatever_the_strides(monkeypatch, place, view):
    for name, size in (("_MAPPED_BYTES", 4096), ("_CACHED_BYTES", 1000), ("_LOCATED_ITEMS", 1)):
        monkeypatch.setattr(bits, name, size)
    x = torch.ones(300, 130, dtype=torch.float64)
    x[place] = -torch.inf
    torch.save({"w": view(x)}, "m.pt")
    assert f"in 1 of its float64 values, the first at {list(place)}" in errors("m.pt")[0][2]


def test_the_block_that_it_names_is_the_one_that_stats_shows():
    data, scale, _ = quantize(X, "mxfp8")
    scale = scale.view(torch.uint8).expand(3, -1, -1).clone()
    scale[2, 5, 1] = scale[2, 30, 0] = 255
    path = saved("m.safetensors", {"experts.w": data.expand(3, -1, -1), "experts.w_scale": scale})
    assert "block 139 [2, 5:6, 32:64] is NaN (byte 0xFF). 2 scales" in errors(path)[0][2]
    assert report("stats", path, "--block", 139)["blocks"][0]["scale_code"] == 255


@pytest.fixture
def sharded(workdir):
    shards = [modelopt_nvfp4("a.weight", X), modelopt_nvfp4("b.weight", X), {"c": X[0]}]
    shards[1]["a.weight_scale"] = shards[0].pop("a.weight_scale")
    index = {}
    for n, tensors in enumerate(shards, 1):
        saved(f"m/{shard(n)}", tensors)
        index |= dict.fromkeys(tensors, shard(n))

    def write_index(**changes):
        entries = {name: file for name, file in (index | changes).items() if file}
        Path("m/model.safetensors.index.json").write_text(json.dumps({"weight_map": entries}))

    write_index()
    fpq("lint", "m")
    return write_index


def shard(n):
    return f"model-0000{n}-of-00003.safetensors"


def test_an_absent_shard_is_one_error_and_the_rest_is_checked(sharded):
    Path("m", shard(2)).unlink()
    saved(f"m/{shard(3)}", {"c": X[0] * torch.nan})
    found = errors("m")
    assert [(code, name) for code, name, _ in found] == [
        ("nonfinite-value", "c"),
        ("index-mismatch", None),
    ]
    assert f"4 of its arrays in {shard(2)}" in found[1][2]
    for n in (1, 3):
        Path("m", shard(n)).unlink()
    assert [code for code, _, _ in errors("m")] == ["index-mismatch"] * 3


@pytest.mark.parametrize(
    ("changes", "name", "words"),
    [
        ({"ghost": shard(1)}, "ghost", "which does not hold it"),
        ({"b.weight_scale": None}, "b.weight_scale", "but not in the index"),
        ({"b.weight": shard(1)}, "b.weight", "which does not hold it"),
        ({"c": None}, None, f"leaves out the whole of {shard(3)}"),
    ],
)
def test_an_index_that_disagrees_with_its_shards(sharded, changes, name, words):
    sharded(**changes)
    ((code, found, message),) = errors("m")
    assert (code, found) == ("index-mismatch", name)
    assert words in message


def configured(tensors):
    config = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}}
    saved("m/model.safetensors", tensors)
    Path("m/config.json").write_text(json.dumps(config))
    return "m"


@pytest.mark.parametrize(
    ("modules", "faulty"),
    [
        (["attn1.to_q", "attn1.to_k", "attn1.to_v"], True),
        (["attn2.to_q", "attn2.to_k", "attn2.to_v"], False),
        (["experts.3.w1", "experts.3.w3"], True),
        (["experts.3.w1", "experts.4.w3"], False),
        (["mlp.w2", "mlp.w3"], False),
    ],
)
def test_which_layers_are_fused(modules, faulty):
    tensors = {}
    for n, module in enumerate(modules):
        tensors |= modelopt_nvfp4(f"{module}.weight", X * (1 if n else 4))
    found = report("lint", configured(tensors), status=int(faulty))["findings"]
    assert ["differ by 4x" in f["message"] for f in found if f["severity"] == "error"] == [
        True
    ] * faulty


def test_an_outlier_does_not_hide_swapped_nibbles():
    x = X.clone()
    x[0, :16] = 30
    tensors = modelopt_nvfp4("w.weight", x)
    codes = tensors["w.weight"]
    tensors["w.weight"] = codes >> 4 | codes << 4
    args = configured(tensors), "--reference", saved("r.safetensors", {"w.weight": x})
    assert report("stats", *args)["tensors"][0]["sqnr_db"] > 30
    assert [code for code, _, _ in errors(*args)] == ["nibble-order"]


@pytest.mark.parametrize("fmt", ["mxfp4:floor", "mxfp8:floor", "mxfp8:even", "mxfp4:ceil"])
@pytest.mark.parametrize("kind", ["heavy", "on the grid", "zeros", "near a power of two"])
def test_any_scale_rule_is_sound_on_any_original(fmt, kind):
    x = {
        "heavy": X**5 * 1e6,
        "on the grid": dequantize(*quantize(X, fmt[:5]), fmt[:5]),
        "zeros": X * 0,
        "near a power of two": X.sign() * 0.99,
    }[kind]
    data, scale, _ = quantize(x, fmt)
    path = saved("m.safetensors", {"w.weight": data, "w.weight_scale": scale.view(torch.uint8)})
    assert report("lint", path, "--reference", saved("r.safetensors", {"w.weight": x}))["passed"]


def test_the_sample_is_sound():
    assert (
        codes(report("lint", SAMPLES / "mixed", "--reference", SAMPLES / "model.safetensors")) == []
    )
