"""Other sizes and seeds than the conformance files, with the exporters as live oracles."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import Float8Tensor, PerRow, PerTensor

from fpq_kernels import quantize
from fpqcli.measuring import cases
from support import oracle
from support.cli import SAMPLES, codes, error, fpq, report, rows, saved
from support.tensors import gaussian, hard_tensor, raw
from support.writers import modelopt_nvfp4, write_gguf

pytestmark = pytest.mark.usefixtures("workdir")

X = hard_tensor("outliers", (300, 320), torch.bfloat16, 7)
E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _small_bands(monkeypatch):
    monkeypatch.setattr(cases.Case.scan, "__defaults__", (1,))


def assert_decodes_to(path, expected, fmt, *options, original=X, name="w.weight"):
    expected = np.asarray(expected, np.float32)
    found = report("stats", path, "--block", "all", *options)
    (row,) = found["tensors"]
    assert (row["format"], row["origin"], row["shape"]) == (fmt, "stored", list(expected.shape))
    assert row["l1_norm"] == pytest.approx(np.abs(expected).sum(dtype=float), rel=1e-6)
    matrix = expected.reshape(-1, expected.shape[-1])
    decoded = np.full_like(matrix, np.nan)
    for block in found["blocks"]:
        place = decoded[slice(*block["rows"]), slice(*block["cols"])]
        place[:] = np.reshape(block["dequantized"], place.shape)
    np.testing.assert_allclose(decoded, matrix, rtol=1e-6)
    reference = saved("original.safetensors", {name: original})
    (row,) = report("stats", path, "--reference", reference, *options)["tensors"]
    assert row["sqnr_db"] == pytest.approx(oracle.sqnr_db(original.float(), expected), abs=1e-4)


def configured(tensors, **quantization):
    saved("m/model.safetensors", tensors)
    Path("m/config.json").write_text(json.dumps({"quantization_config": quantization}))
    return "m"


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("fmt", ["mxfp8", "mxfp8:e5m2", "mxfp4", "nvfp4"])
def test_torchao_block_formats(fmt, swizzled):
    if fmt == "nvfp4":
        scale = per_tensor_amax_to_scale(X.abs().max())
        tensor = NVFP4Tensor.to_nvfp4(X, per_tensor_scale=scale, is_swizzled_scales=swizzled)
    else:
        dtype = {"mxfp8": E4M3, "mxfp8:e5m2": torch.float8_e5m2, "mxfp4": torch.float4_e2m1fn_x2}[
            fmt
        ]
        tensor = MXTensor.to_mx(X, dtype, is_swizzled_scales=swizzled)
    torch.save({"w.weight": tensor}, "m.pt")
    assert_decodes_to("m.pt", tensor.dequantize(torch.float32), fmt)


@pytest.mark.parametrize(("granularity", "fmt"), [(PerRow(), "fp8:row"), (PerTensor(), "fp8")])
@pytest.mark.parametrize("shape", [(300, 320), (3, 100, 320)])
def test_torchao_fp8(granularity, fmt, shape):
    tensor = Float8Tensor.from_hp(X.reshape(shape), granularity=granularity)
    torch.save({"w.weight": tensor}, "m.pt")
    assert_decodes_to("m.pt", tensor.dequantize(torch.float32), fmt, original=X.reshape(shape))


@pytest.mark.parametrize("block", [16, 32])
def test_compressed_tensors_divides_by_its_global_scale(block):
    fmt = "nvfp4" if block == 16 else "nvfp4:1x32"
    data, scale, amax = quantize(X, fmt)
    tensors = {
        "w.weight_packed": data,
        "w.weight_scale": scale,
        "w.weight_global_scale": 2688 / amax,
    }
    values = unpack_fp4_from_uint8(data, *X.shape, dtype=torch.float32)
    expected = values * (scale.float() / (2688 / amax)).repeat_interleave(block, 1)
    assert_decodes_to(configured(tensors, quant_method="compressed-tensors"), expected, fmt)


@pytest.mark.parametrize("tile", [(128, 128), (64, 64), (1, 128)])
def test_partial_edge_tiles_take_their_size_from_the_configuration(tile):
    scale = gaussian(-(-300 // tile[0]), -(-320 // tile[1])).abs() + 0.5
    data = X.clamp(-448, 448).to(E4M3)
    expected = (
        data.float() * scale.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[:300, :320]
    )
    path = configured(
        {"w.weight": data, "w.weight_scale_inv": scale}, quant_method="fp8", weight_block_size=tile
    )
    assert_decodes_to(path, expected, f"fp8:{tile[0]}x{tile[1]}")


def test_deepseek_fp4_experts():
    tensor = MXTensor.to_mx(X, torch.float4_e2m1fn_x2)
    tensors = {"w.weight": raw(tensor.qdata).view(torch.int8), "w.scale": tensor.scale}
    assert_decodes_to(
        configured(tensors, quant_method="fp8"), tensor.dequantize(torch.float32), "mxfp4"
    )


def test_gguf_mxfp4():
    kind = gguf.GGMLQuantizationType.MXFP4
    packed = gguf.quantize(X.float().numpy(), kind)
    assert_decodes_to(
        write_gguf("m.gguf", {"w.weight": (packed, kind)}), gguf.dequantize(packed, kind), "mxfp4"
    )


def test_gguf_nvfp4_with_its_tensor_scale():
    kind = gguf.GGMLQuantizationType.NVFP4
    packed = np.random.default_rng(0).integers(0, 256, (300, 5, 36), np.uint8)
    packed[..., :4] %= 0x7F
    packed = packed.reshape(300, -1)
    path = write_gguf("m.gguf", {"w.weight": (packed, kind), "w.scale": np.float32([0.25])})
    assert_decodes_to(path, gguf.dequantize(packed, kind) * 0.25, "nvfp4")


def single_file(x, swizzled, **metadata):
    tensors = modelopt_nvfp4("w.weight", x)
    if swizzled:
        scale = tensors["w.weight_scale"]
        tensors["w.weight_scale"] = (
            to_blocked(raw(scale)).view(E4M3).reshape(-(-len(x) // 128) * 128, -1)
        )
    return tensors, metadata


@pytest.mark.parametrize("swizzled", [False, True])
def test_where_shapes_cannot_tell_the_guess_is_reported_and_can_be_overridden(swizzled):
    x = X[:256]
    metadata = {
        "_quantization_metadata": "{}",
        "quantization_config": '{"quant_method": "modelopt"}',
    }
    path = saved("m.safetensors", single_file(x, swizzled)[0], **metadata)
    reference = saved("x.safetensors", {"w.weight": x})
    assert "scale-layout-guess" in codes(report("stats", path))
    assert (
        "reference-mismatch" in codes(report("stats", path, "--reference", reference))
    ) != swizzled
    layout = "--stored-scale-layout", "swizzled" if swizzled else "compact"
    assert "scale-layout-guess" not in codes(report("stats", path, *layout))
    assert_decodes_to(
        path, oracle.decoded(x.float().numpy(), "nvfp4"), "nvfp4", *layout, original=x
    )


def test_comfyui_padding_is_dropped_once_the_original_shows_it():
    x = X[:100, :70]
    tensors, _ = single_file(torch.nn.functional.pad(x, (0, 10, 0, 12)), swizzled=True)
    tensors["w.weight"] = tensors["w.weight"] >> 4 | tensors["w.weight"] << 4
    path = saved("m.safetensors", tensors, _quantization_metadata="{}")
    (row,) = report("stats", path, "--reference", saved("x.safetensors", {"w.weight": x}))[
        "tensors"
    ]
    expected = oracle.sqnr_db(x.float(), oracle.decoded(x.float().numpy(), "nvfp4"))
    assert (row["shape"], row["sqnr_db"]) == ([100, 70], pytest.approx(expected, abs=1e-4))


def test_a_stored_tensor_has_the_figures_of_its_simulation():
    x = gaussian(40, 64)
    x[3] *= 1e-8
    path = saved("m.safetensors", modelopt_nvfp4("w", x))
    (row,) = report("stats", path, "--reference", saved("x.safetensors", {"w": x}))["tensors"]
    expected = oracle.metrics([x.numpy()], "nvfp4") | oracle.value_metrics(x)
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    (alone,) = report("stats", path)["tensors"]
    assert (alone["zero_blocks"], alone["flushed_blocks"], alone["mse"]) == (4, 4, None)
    assert (alone["data_bytes"], alone["scale_bytes"], alone["padding_bytes"]) == (1280, 164, 0)


def test_a_nan_scale_is_counted_and_fails_the_gate():
    x = gaussian(4, 32)
    tensors = modelopt_nvfp4("w", x)
    raw(tensors["w_scale"])[1, 0] = 0x7F
    path = saved("m.safetensors", tensors)
    for options in ([], ["--reference", saved("x.safetensors", {"w": x})]):
        assert report("check", path, *options, status=1)["tensors"][0]["nonfinite"] == 16


def test_another_format_needs_an_original_or_consent():
    mixed, name = SAMPLES / "mixed", "model.layers.0.mlp.up_proj.weight"

    def run(*options):
        found = report("stats", mixed, "--tensor", name, "--format", "mxfp8", *options)
        return [(row["format"], row["origin"], row["sqnr_db"]) for row in found["tensors"]], found

    assert run()[0] == [("nvfp4", "stored", None)]
    assert "--requantize" in run()[1]["skipped"][0]["reason"]
    assert run("--requantize")[0][1][:2] == ("mxfp8", "requantized")
    simulated = rows("stats", SAMPLES / "model.safetensors", "--format", "mxfp8")[name]["sqnr_db"]
    assert run("--reference", SAMPLES / "model.safetensors")[0][1] == (
        "mxfp8",
        "simulated",
        simulated,
    )
    assert fpq("stats", mixed).stderr.count("--reference") == 1
    assert "needs --reference" in error("stats", mixed, "--block", "worst:1")


def test_high_precision_tensors_of_a_quantized_checkpoint_wait_for_a_format():
    name = "model.embed_tokens.weight"
    assert name in [item["name"] for item in report("stats", SAMPLES / "mixed")["skipped"]]
    assert (
        rows("stats", SAMPLES / "mixed", "--tensor", name, "--format", "fp8")[name]["origin"]
        == "simulated"
    )


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape).to(dtype)


@pytest.mark.parametrize(
    "members",
    [
        {
            "qweight": ones(8, 64, dtype=torch.int32),
            "scales": ones(2, 64),
            "qzeros": ones(2, 8, dtype=torch.int32),
        },
        {
            "weight": ones(64, 1, dtype=torch.bfloat16),
            "weight.absmax": ones(4),
            "weight.quant_map": ones(16),
        },
        {"weight": ones(8, 8, dtype=torch.uint32), "scales": ones(8, 2), "biases": ones(8, 2)},
        {
            "weight_packed": ones(8, 8, dtype=torch.int32),
            "weight_scale": ones(8, 2),
            "weight_shape": ones(2),
        },
        {"weight": ones(8, 64, dtype=torch.int8), "weight_scale": ones(8, 1)},
        {"weight": ones(8, 64, dtype=torch.uint8), "weight_scale": ones(8, 4)},
        {"weight": ones(8, 64, dtype=E4M3), "weight_scale": ones(3, 5)},
        {"weight": ones(8, 64, dtype=E4M3), "mystery_scale": ones(8, 2)},
        {"weight": ones(8, 64, dtype=torch.float8_e4m3fnuz), "weight_scale": ones(1)},
        {"weight": ones(8, 64, dtype=torch.uint8)},
    ],
)
def test_other_quantization_is_listed_with_its_bytes_and_never_measured(members):
    path = saved("m.safetensors", {f"w.{key}": value for key, value in members.items()})
    size = sum(tensor.nbytes for tensor in members.values())
    assert "nothing was measured. w.weight: fpq cannot read it" in error("stats", path)
    (skipped,) = report("inspect", path)["skipped"]
    assert skipped["name"] == "w.weight"
    assert skipped["reason"].startswith("unsupported: ")
    assert f"({size:,} bytes)" in skipped["reason"]
    assert [(r["format"], r["total_bytes"]) for r in report("inspect", path)["tensors"]] == [
        ("unsupported", size)
    ]


def test_k_quants_are_unsupported_but_counted():
    path = write_gguf(
        "m.gguf", {"w": (np.zeros((3, 144), np.uint8), gguf.GGMLQuantizationType.Q4_K)}
    )
    summary = report("inspect", path)["summary"]
    assert (summary["parameters"], summary["unsupported_bytes"]) == (768, 432)
    assert "Q4_K" in error("stats", path)


def test_fp8_with_no_scale_is_read_as_it_is():
    data = X.clamp(-448, 448).to(E4M3)
    assert_decodes_to(saved("m.safetensors", {"w.weight": data}), data.float(), "fp8")
    assert "no-scale" in codes(report("stats", "m.safetensors"))


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_a_transposed_torchao_tensor_is_columnwise(fmt, swizzled):
    x = X[:256, :256]
    if fmt == "nvfp4":
        tensor = NVFP4Tensor.to_nvfp4(x.contiguous(), is_swizzled_scales=swizzled)
    else:
        tensor = MXTensor.to_mx(x.contiguous(), E4M3, is_swizzled_scales=swizzled)
    torch.save({"w.weight": tensor.t()}, "m.pt")
    assert_decodes_to("m.pt", tensor.dequantize(torch.float32).T, fmt, original=x.T)


@pytest.mark.parametrize("names", [("weight", "modelopt"), ("weight_packed", "compressed-tensors")])
@pytest.mark.parametrize("lost", ["scale", "scale_2"])
def test_a_missing_scale_is_never_taken_for_one_and_stops_a_gate(names, lost):
    tensors = modelopt_nvfp4("w.weight", X) | modelopt_nvfp4("v.weight", X)
    tensors[f"w.{names[0]}"] = tensors.pop("w.weight")
    del tensors[f"w.weight_{lost}"]
    path = configured(tensors, quant_method=names[1])
    assert list(rows("stats", path)) == ["v.weight"]
    assert "missing, perhaps in another shard" in error("check", path)
    fpq("check", path, "--rule", "w.*=skip")


def test_nvfp4_of_no_known_producer_may_lack_a_tensor_scale():
    tensor = NVFP4Tensor.to_nvfp4(X)
    path = saved("m.safetensors", {"w.weight": tensor.qdata, "w.weight_scale": tensor.scale})
    assert_decodes_to(path, tensor.dequantize(torch.float32), "nvfp4")
    assert "no-scale" in codes(report("stats", path))


def test_recorded_transforms_count_in_any_layout():
    x, factors = gaussian(40, 64), gaussian(64).abs() + 0.5
    tensors, _ = single_file(x / factors, swizzled=True)
    tensors["w.weight"] = tensors["w.weight"] >> 4 | tensors["w.weight"] << 4
    reference = "--reference", saved("x.safetensors", {"w.weight": x})
    path = saved(
        "m.safetensors", tensors | {"w.pre_quant_scale": factors}, _quantization_metadata="{}"
    )
    expected = oracle.sqnr_db(x, oracle.decoded((x / factors).numpy(), "nvfp4") * factors.numpy())
    assert rows("stats", path, *reference)["w.weight"]["sqnr_db"] == pytest.approx(
        expected, abs=1e-4
    )
    path = saved("m.safetensors", modelopt_nvfp4("w.weight", x) | {"w.svdquant_lora_a": x})
    assert "transform-lost" in codes(report("stats", path, *reference))


def test_oddities_do_not_make_a_checkpoint_quantized():
    others = {"mask": torch.eye(4).to_sparse(), "ids.weight": torch.ones(2, 2).long()}
    torch.save({"w.weight": X, "vq.codebooks": X, "vq.weight": X} | others, "m.pt")
    assert {row["name"] for row in report("stats", "m.pt")["tensors"]} == {
        "w.weight",
        "vq.codebooks",
        "vq.weight",
    }


def test_a_stored_tensor_is_sized_in_the_orientations_asked_for():
    tensors = {"w.weight": torch.ones(100, 70).to(E4M3), "w.weight_scale_inv": torch.ones(2, 2)}
    path = configured(tensors, quant_method="fp8", weight_block_size=[64, 64])
    found = report("size", path, "--orientation", "both")["tensors"]
    assert [(r["format"], r["origin"], r["data_bytes"], r["scale_bytes"]) for r in found] == [
        ("fp8:64x64", "stored", 7000, 16),
        ("fp8:64x64", "simulated", 7000, 16),
    ]
