"""Layouts built byte by byte from their producers' source, with values worked out here."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from support import te_pickles as te
from support.cli import codes, error, report, rows, saved
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")

E4M3 = torch.float8_e4m3fn
RANDOM = np.random.default_rng(0)
#: A matrix of 32 x 64 FP4 codes, packed with the even column low, and its block scales.
NIBBLES = RANDOM.integers(0, 16, (32, 64), np.uint8)
PACKED = torch.from_numpy(NIBBLES[:, ::2] | NIBBLES[:, 1::2] << 4)
FP4 = NIBBLES.view(ml_dtypes.float4_e2m1fn).astype(float)
SCALES = torch.from_numpy(RANDOM.integers(1, 127, (32, 4), np.uint8))
NVFP4 = FP4 * SCALES.view(E4M3).double().numpy().repeat(16, 1)
FP8 = (gaussian(32, 64) * 50).to(E4M3)
EXPONENTS = torch.from_numpy(RANDOM.integers(115, 125, (32, 2), np.uint8))
MXFP8 = FP8.double().numpy() * 2.0 ** (EXPONENTS.numpy() - 127.0).repeat(32, 1)


def assert_decodes_to(path, expected, fmt, *options):
    found = report("stats", path, "--block", "all", *options)
    (row,) = found["tensors"]
    assert (row["format"], row["shape"]) == (fmt, list(expected.shape))
    decoded = np.full(expected.shape, np.nan)
    for block in found["blocks"]:
        place = decoded[slice(*block["rows"]), slice(*block["cols"])]
        place[:] = np.reshape(block["dequantized"], place.shape)
    np.testing.assert_allclose(decoded, expected, rtol=1e-6)
    assert row["l1_norm"] == pytest.approx(np.abs(expected).sum(), rel=1e-6)
    return row


def model(tensors, config, weights="model.safetensors", name="config.json"):
    saved(f"m/{weights}", tensors)
    Path("m", name).write_text(json.dumps(config))
    return "m"


def te_nvfp4(scales=SCALES, amax=3.0, scale_max=0, scale_type=7, **settings):
    padded = torch.nn.functional.pad(scales, (0, 0, 0, 96))
    quantizer = te.instance("nvfp4_tensor", "NVFP4Quantizer", **settings)
    amax = amax and torch.tensor([amax])
    buffers = PACKED, padded, None, None, amax, None
    rest = quantizer, False, False, False, scale_max, te.dtype(scale_type)
    return te.tensor("nvfp4", torch.Size([32, 64]), *buffers, te.dtype(10), torch.bfloat16, *rest)


@pytest.mark.parametrize(("given", "used"), [(0, 448), (448, 448), (256, 256)])
def test_transformer_engines_range_of_scales(given, used):
    path = te.save({"w": te_nvfp4(scale_max=given)}, "m.pt")
    assert_decodes_to(path, NVFP4 * 3 / (6 * used), "nvfp4")


@pytest.mark.parametrize(("given", "used"), [(0, 114688), (448, 448)])
def test_transformer_engines_ue5m3_scales(given, used):
    scales = torch.arange(1, 256, 2).clamp(max=254).to(torch.uint8).reshape(32, 4)
    exponent, mantissa = np.divmod(scales.numpy().astype(int), 8)
    values = np.where(exponent, (1 + mantissa / 8) * 2.0 ** (exponent - 15), mantissa * 2.0**-17)
    path = te.save({"w": te_nvfp4(scales, scale_max=given, scale_type=11)}, "m.pt")
    assert_decodes_to(path, FP4 * values.repeat(16, 1) * 3 / (6 * used), "nvfp4:ue5m3")
    report("lint", path)
    scales[0, 0] = 0xFF
    path = te.save({"w": te_nvfp4(scales, scale_type=11)}, "m.pt")
    assert "nonfinite-scale" in codes(report("lint", path, status=1))


def test_transformer_engine_may_lack_an_amax_only_if_it_says_so():
    path = te.save({"w": te_nvfp4(amax=None, disable_second_level_scale=True)}, "m.pt")
    assert_decodes_to(path, NVFP4, "nvfp4")
    assert "whose amax is missing" in error("stats", te.save({"w": te_nvfp4(amax=None)}, "m.pt"))
    path = te.save({"w": te_nvfp4(scale_type=12)}, "m.pt")
    assert "unknown scale type" in error("stats", path)


def hybrid(rowwise, columnwise, source="original"):
    quantizer = te.instance("hybrid_tensor", "HybridQuantizer", columnwise_source=source)
    args = rowwise, columnwise, quantizer, torch.bfloat16, torch.Size([32, 64])
    return te.save({"w": te.tensor("hybrid", *args)}, "m.pt")


def test_each_side_of_a_hybrid_has_its_own_format():
    columnwise = te.instance(
        "storage.float8_tensor_storage",
        "Float8TensorStorage",
        _data=None,
        _transpose=FP8.view(torch.uint8).T.contiguous(),
        _transpose_invalid=False,
        _scale_inv=torch.tensor([0.25]),
        _fp8_dtype=te.dtype(7),
    )
    path = hybrid(te_nvfp4(), columnwise)
    assert_decodes_to(path, NVFP4 * 3 / 2688, "nvfp4", "--orientation", "rowwise")
    for holder in (path, te.save({"w": columnwise}, "alone.pt")):
        assert_decodes_to(holder, FP8.double().numpy() / 4, "fp8", "--orientation", "columnwise")


@pytest.mark.parametrize("source", ["original", "rowwise_dequantized"])
def test_the_plain_side_of_a_hybrid_is_an_original_only_if_it_was_not_decoded(source):
    x = torch.from_numpy(NVFP4 * 3 / 2688 * 1.25).float()
    plain = te.tensor("identity", x, None, torch.float32, x.shape)
    row = rows("stats", hybrid(te_nvfp4(), plain, source))["w"]
    assert row["sqnr_db"] == (pytest.approx(20 * np.log10(5)) if source == "original" else None)
    assert rows("inspect", te.save({"w": plain}, "m.pt"))["w"]["format"] == "float32"


@pytest.mark.parametrize("tile", [None, (16, 32)])
def test_mistrals_own_format(tile):
    scale = torch.tensor([[0.5, 0.25], [0.125, 2.0]] if tile else 0.5, dtype=torch.bfloat16)
    settings = {"qformat_weight": "fp8_e4m3"}
    if tile:
        settings |= {"qscheme_weight": "BLOCK", "block_size_out": 16, "block_size_in": 32}
    tensors = {"wq.weight": FP8, "wq.qscale_weight": scale, "wq.qscale_act": scale.flatten()[0]}
    path = model(tensors, {"quantization": settings}, "consolidated.safetensors", "params.json")
    # This describes the copy for transformers that such a folder may hold too.
    other = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    Path("m/config.json").write_text(json.dumps(other))
    expected = FP8.double().numpy() * np.kron(scale.double().numpy(), np.ones(tile or (1, 1)))
    assert_decodes_to(path, expected, "fp8:16x32" if tile else "fp8")
    (skipped,) = report("stats", path)["skipped"]
    assert skipped["reason"] == "quantization bookkeeping"

    del tensors["wq.qscale_weight"]
    saved("m/consolidated.safetensors", tensors)
    assert "missing-scale" in codes(report("lint", path, status=1))


def test_ollamas_blobs():
    words = PACKED.view(torch.uint32)
    blob = {"w.weight": words, "w.weight.scale": SCALES}
    assert_decodes_to(saved("blob", blob, quant_type="nvfp4"), NVFP4, "nvfp4")
    imported = blob | {"w.weight.global_scale": torch.tensor(0.01)}
    assert_decodes_to(saved("blob", imported, quant_type="nvfp4"), NVFP4 * 0.01, "nvfp4")
    mixed = {"w.weight": FP8.view(torch.uint32), "w.weight.scale": EXPONENTS}
    assert_decodes_to(saved("blob", mixed, **{"w.weight.quant_type": "mxfp8"}), MXFP8, "mxfp8")

    half = saved("blob", blob | {"w.weight.scale": EXPONENTS}, quant_type="nvfp4")
    assert "half as many scales" in error("stats", half)
    affine = {f"w.weight.{part}": torch.ones(32, 2) for part in ("scale", "bias")}
    assert "integer quantization" in error("stats", saved("blob", blob | affine))


@pytest.mark.parametrize("table", ["layer_quant_config", "layer_type_quant_config"])
def test_quarks_overrides_give_the_tile(table):
    override = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [32, 32]}}
    overall = {"weight": {"dtype": "fp4", "group_size": 32}}
    settings = {"quant_method": "quark", "global_quant_config": overall, table: {"*": override}}
    scale = torch.tensor([[0.5, 3.0]])
    path = model({"w.weight": FP8, "w.weight_scale": scale}, {"quantization_config": settings})
    assert_decodes_to(path, FP8.double().numpy() * scale.numpy().repeat(32, 1), "fp8:32x32")


@pytest.mark.parametrize(
    ("layer", "config", "heights"),
    [
        ("gate_up_proj", {}, [16, 16]),
        (
            "qkv_proj",
            {"num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 4},
            [24, 4, 4],
        ),
        (
            "in_proj_qkv",
            {"linear_num_key_heads": 1, "linear_key_head_dim": 8}
            | {"linear_num_value_heads": 4, "linear_value_head_dim": 4},
            [8, 8, 16],
        ),
    ],
)
def test_a_scale_for_each_part_of_a_fused_layer(layer, config, heights):
    scale, name = torch.tensor([0.5, 0.03, 0.007][: len(heights)]), f"{layer}.weight"
    by_row = scale.double().numpy().repeat(heights)[:, None]
    path = model({name: FP8, f"{name}_scale": scale}, {"text_config": config})
    row = assert_decodes_to(path, FP8.double().numpy() * by_row, "fp8:row")
    assert row["scale_bytes"] == 4 * len(heights)

    packed = {f"{name}_packed": PACKED, f"{name}_scale": SCALES.view(E4M3)}
    path = model(packed | {f"{name}_global_scale": scale}, config)
    row = assert_decodes_to(path, NVFP4 / by_row, "nvfp4:rowscaled")
    assert row["scale_bytes"] == SCALES.numel() + 4 * len(heights)


@pytest.mark.parametrize("layer", ["qkv_proj", "query_key_value"])
def test_the_parts_of_a_fused_layer_are_never_guessed(layer):
    path = model({f"{layer}.weight": FP8, f"{layer}.weight_scale": torch.ones(3)}, {})
    assert "a fused layer with 3 scales" in error("stats", path)


def test_nunchaku_is_not_called_gptq():
    tensors = {"a.qweight": PACKED.view(torch.int8), "a.wscales": SCALES.T.view(E4M3)}
    message = error("stats", saved("m.safetensors", tensors | {"a.proj_up": gaussian(32, 4)}))
    assert "nunchaku" in message
    assert "GPTQ" not in message


@pytest.mark.parametrize(
    ("codes", "scales", "words"),
    [
        (FP8, EXPONENTS[:, :1].repeat(1, 4), "twice as many scales as its 64 blocks"),
        (FP8, EXPONENTS[:16], "half as many scales as its 64 blocks"),
        (FP8, torch.ones(16, 1), "half as many scales as its 32 blocks"),
        (PACKED, EXPONENTS[:, :1], "half as many scales as its 64 blocks"),
        (PACKED, SCALES[:16].view(E4M3), "half as many scales as its 128 blocks"),
    ],
)
def test_a_number_of_scales_that_is_off_by_a_factor_is_named(codes, scales, words):
    path = saved("m.safetensors", {"w.weight": codes, "w.weight_scale": scales})
    assert words in report("lint", path, status=1)["findings"][0]["message"]


def test_a_norm_named_scale_is_a_parameter_even_in_fp8():
    tensors = {"attn.qkv.weight": FP8, "attn.norm.key_norm.scale": FP8[0]}
    report("lint", saved("m.safetensors", tensors))
