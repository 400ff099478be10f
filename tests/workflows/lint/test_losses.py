"""What a checkpoint has lost: layers, rows, tensors of its original, and the range of inputs."""

import os
import shutil

import pytest
import torch
from torch import nn

import fpqcli
from fpq_kernels import quantize
from support.cli import fpq, report, rows, saved
from support.llama import INPUT_AMAX, MLP, Model, stored
from support.models import output_sums
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")

CT, LAYER = "compressed-tensors", "model.layers.0"
DOWN, REFERENCE = f"{LAYER}.mlp.down_proj", ("--reference", "original")
NORM, TABLE = f"{LAYER}.input_layernorm.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("layers.1.", "model.layers"),
        ("layers.0.mlp.experts.1.", f"{LAYER}.mlp.experts"),
        ("layers.0.mlp.experts.2.up_proj", f"{LAYER}.mlp.experts.2.up_proj.weight"),
    ],
)
def test_what_the_configuration_counts_must_be_there(part, name):
    experts = [f"mlp.experts.{n}.{role[4:]}" for n in range(3) for role in MLP]
    model = Model(CT, experts, depth=3, num_experts=3)
    model.remove(part)
    assert model.findings() == [("missing-layer", name)]
    os.rename("m/model.safetensors", "m/part.safetensors")  # noqa: PTH104
    fpq("lint", "m/part.safetensors")


def test_a_download_that_broke_off(conformance):
    shutil.copytree(conformance / "checkpoints/ct-nvfp4", "m", copy_function=shutil.copyfile)
    size = os.stat("m/model.safetensors").st_size  # noqa: PTH116
    os.truncate("m/model.safetensors", 70000)
    os.truncate("m/model.safetensors", size)
    zeros = {name for name, row in rows("stats", "m").items() if row["amax"] == 0}
    found = report("lint", "m", status=1)["findings"]
    assert len(zeros) == 10
    assert zeros <= {f["name"] for f in found if f["code"] == "zeroed-values"}


@pytest.mark.parametrize(
    ("method", "array", "span"),
    [
        (CT, "weight_packed", slice(61, 64)),
        (CT, "weight_scale", slice(16, 32)),
        ("fp8", "weight", slice(32, 64)),
        ("fp8", "weight_scale_inv", slice(1, 2)),
    ],
)
def test_rows_whose_codes_or_scales_alone_are_zero(method, array, span):
    model = Model(method)
    model.arrays[f"{DOWN}.{array}"].view(torch.uint8)[span] = 0
    assert model.findings() == [("zeroed-values", f"{DOWN}.weight")]


@pytest.mark.parametrize("filler", [0.0, 0.125, 1.0])
@pytest.mark.parametrize("span", [slice(0, 64), slice(8, 40)])
def test_weights_that_are_rightly_zero_pass(filler, span):
    model = Model("modelopt")
    model.arrays[f"{DOWN}.weight"][span] = 0
    model.arrays[f"{DOWN}.weight_scale"][span] = torch.tensor(filler).to(torch.float8_e4m3fn)
    if span.stop == 64:
        model.arrays[f"{DOWN}.weight_scale_2"][:] = 1
    assert model.findings() == []


@pytest.mark.parametrize("command", [["lint"], ["check", "--min", "sqnr_db=15"]])
@pytest.mark.parametrize("fault", ["gone", "shape"])
def test_a_tensor_of_the_original_that_is_gone_or_of_another_shape(command, fault):
    model = Model(CT)
    model.remove(NORM)
    model.arrays |= {NORM: torch.ones(32)} if fault == "shape" else {}
    model.save()
    found = report(*command, "m", *REFERENCE, status=1)["findings"]
    assert [(f["code"], f["name"]) for f in found if f["severity"] == "error"] == [
        ("missing-tensor", NORM)
    ]


def test_what_an_export_may_leave_out():
    model = Model(CT, tie_word_embeddings=True, num_nextn_predict_layers=1)
    model.remove("lm_head")
    for name in ("mtp.fc.weight", "model.layers.2.eh_proj.weight", "visual.proj.weight"):
        model.original[name] = gaussian(8, 8)
    model.original[f"{LAYER}.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    assert model.findings(*REFERENCE) == []
    assert len(model.findings(*REFERENCE, severity="warning")) == 3


def test_an_unquantized_tensor_may_be_cast_but_not_changed():
    model = Model(CT)
    model.original[TABLE] = gaussian(64, 64).float() * 1.001
    model.arrays[TABLE] = model.original[TABLE].half()
    assert model.findings(*REFERENCE) == model.findings(*REFERENCE, severity="warning") == []
    model.arrays[TABLE][17] = 0
    model.arrays[NORM][:] = 0
    assert model.findings(*REFERENCE) == [("changed-tensor", TABLE), ("changed-tensor", NORM)]
    assert "Row 17 " in model.messages


def test_a_factor_on_another_layer_excuses_no_change_to_a_norm():
    model = Model("modelopt")
    model.arrays[NORM] *= 2
    model.arrays[f"{DOWN}.pre_quant_scale"] = torch.ones(64)
    assert model.findings(*REFERENCE) == [("changed-tensor", NORM)]


@pytest.mark.parametrize(("name", "value"), [(DOWN, 0), (DOWN, torch.nan), (NORM, torch.nan)])
def test_a_broken_reference_proves_nothing(name, value):
    model, name = Model(CT), f"{name.removesuffix('.weight')}.weight"
    model.original[name][:] = value
    assert model.findings(*REFERENCE) == [("bad-reference", name)]


def test_two_wrong_rows_among_thousands():
    model, weight = Model(CT), (gaussian(4096, 64) * 0.02).bfloat16()
    weight[5] *= 1e-7  # A row that flushes to zero is no fault.
    model.original[f"{DOWN}.weight"] = weight
    model.arrays |= stored(CT, DOWN, weight)
    assert model.findings(*REFERENCE) == []
    model.arrays[f"{DOWN}.weight_packed"][[700, 900]] ^= 0x88
    assert model.findings(*REFERENCE) == [("damaged-rows", f"{DOWN}.weight")]
    assert "2 of the 4,096 rows are far from the original's, the first at 700" in model.messages


@pytest.mark.parametrize(
    ("gain", "noise", "is_damaged"),
    [(1, 0.7, False), (0, 0, True), (0, 1, True), (-1, 0, True), (0.4, 0, True), (1, 2, True)],
)
def test_a_calibrated_row_may_be_noisy_but_must_keep_its_gain(gain, noise, is_damaged):
    model, weight = Model(CT), (gaussian(4096, 64) * 0.02).bfloat16()
    errors = gaussian(4096, 64, seed=1) * 0.02
    calibrated = weight + 0.06 * errors
    calibrated[700] = gain * weight[700] + noise * errors[700]
    model.original[f"{DOWN}.weight"] = weight
    model.arrays |= stored(CT, DOWN, calibrated.bfloat16())
    assert model.findings(*REFERENCE) == [("damaged-rows", f"{DOWN}.weight")] * is_damaged


@pytest.mark.parametrize("rule", ["rceil", "floor", "even"])
def test_every_usual_mx_rule_passes(rule):
    data, scales, _ = quantize(weight := gaussian(64, 256), f"mxfp4:{rule}")
    saved("a.safetensors", {"w.weight": data, "w.weight_scale": scales.view(torch.uint8)})
    fpq("lint", "a.safetensors", "--reference", saved("b.safetensors", {"w.weight": weight}))


@pytest.fixture
def dumped():
    """A model, and a dump of one layer's inputs whose amax is the one that it was scaled for."""
    model, x = Model(CT), gaussian(256, 64)
    live = nn.ModuleDict({"mlp": nn.ModuleDict({"down_proj": nn.Linear(64, 64, bias=False)})})
    live = nn.ModuleDict({"layers": nn.ModuleList([live])})
    model.x = x * INPUT_AMAX / x.abs().max()
    with fpqcli.capture(live, "dump", max_tokens=256):
        live.layers[0].mlp.down_proj(model.x)
    return model


@pytest.mark.parametrize(
    ("factor", "words"), [(1, ""), (1.5, ""), (1 / 50, ""), (50, "clips"), (2e-6, "flushes")]
)
def test_a_stored_input_scale_is_held_to_a_dump(dumped, factor, words):
    dumped.arrays[f"{DOWN}.input_global_scale"] *= factor
    found = dumped.findings("--dump", "dump", "--ignore", "inverted-global-scale")
    assert found == [("input-range", f"{DOWN}.input_global_scale")] * bool(words)
    assert words in dumped.messages


def test_the_output_error_uses_the_stored_input_scale(dumped):
    def measured():
        dumped.save()
        return rows("stats", "m", *REFERENCE, "--dump", "dump")[f"{DOWN}.weight"]["output_sqnr_db"]

    weight = dumped.original[f"{DOWN}.weight"]
    signal, noise, _ = output_sums(weight, dumped.x, 0, "nvfp4", weight_amax=0.125)
    assert 10 ** (measured() / 10) == pytest.approx(signal / noise, rel=0.02)
    dumped.arrays[f"{DOWN}.input_global_scale"] *= 50
    assert measured() < 2


@pytest.mark.parametrize(("norm", "fails"), [(1.0, True), (0.0, False)])
def test_a_norm_bounds_the_input_without_a_dump(norm, fails):
    model = Model(CT)
    for name, value in model.arrays.items():
        if name.endswith("input_global_scale"):
            value *= 50
        elif "norm" in name:
            value[:] = norm
    assert model.codes() == ({"input-range"} if fails else set())
