"""Each fault, in each exporter's own checkpoint, is the one error that lint reports."""

import json
import re

import pytest
import torch

from support.cli import report
from support.exports import DOWN, EXPERTS, LAYOUTS, WITH_TENSOR_SCALE, layouts

ONE_SCALE = ["ct-fp8-tensor", "modelopt-fp8", "te-fp8"]
FLOAT_SCALES = layouts("fp8", without=("mxfp8", "e8m0"))
BLOCK_SCALES = [name for name in LAYOUTS if name not in ONE_SCALE]
#: In the others, codes and scales are one array or one object.
APART = [name for name in LAYOUTS if not name.startswith(("gguf", "te-")) and "-pt" not in name]


def each(names):
    return pytest.mark.parametrize("layout", names)


def test_no_sound_checkpoint_has_an_error(conformance, workdir):
    described = sorted((conformance / "checkpoints").glob("*/expected.json"))
    assert len(described) > 40
    for file in described:
        original = json.loads(file.read_text())["original"]
        for more in ([], ["--reference", file.parent / original]) if original else ([],):
            found = report("lint", file.parent, *more)["findings"]
            assert "unexplained-error" not in {f["code"] for f in found}, file


@each(LAYOUTS)
def test_the_copy_is_sound_until_a_fault_is_planted(export):
    assert all(f["severity"] != "error" for f in export.lint(*export.reference, status=0))


@each(BLOCK_SCALES)
def test_one_nan_block_scale(export):
    if export.layout in FLOAT_SCALES:
        export["scales"].view(-1)[0] = torch.nan
    else:
        export.bytes("scales")[0] = 0x7F if "nvfp4" in export.layout else 0xFF
    assert "the scale of block 0 [" in export.only_error("nonfinite-scale").replace("rowwise ", "")
    assert "is NaN" in export.only_error("nonfinite-scale", *export.reference)


@each([name for name in BLOCK_SCALES if "nvfp4" in name or name in FLOAT_SCALES])
def test_one_negative_block_scale(export):
    if export.layout in FLOAT_SCALES:
        export["scales"].view(-1)[0] *= -1
    else:
        export.bytes("scales")[1] |= 0x80
    assert "is negative" in export.only_error("nonfinite-scale")


@each(["comfy-nvfp4", "modelopt-nvfp4-swizzled", "torchao-nvfp4-safetensors"])
def test_a_swizzled_scale_is_located_and_padding_is_not_a_scale(export):
    def at(row, col):  # 12 columns of scales: three tiles across
        return col // 4 * 512 + row % 32 * 16 + row // 32 * 4 + col % 4

    export.bytes("scales")[at(100, 3)] = 0x7F
    export.lint(status=0)
    export.bytes("scales")[at(70, 9)] = 0x7F
    assert f"block {70 * 12 + 9} [70:71, 144:160] is NaN" in export.only_error("nonfinite-scale")


@each(layouts("fp8"))
@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_nan_among_fp8_codes(export, code):
    width = export.bytes("codes").numel() // len(export["codes"])
    export.bytes("codes")[3 * width + 5] = code
    assert "in 1 of its FP8 codes, the first at [3, 5]" in export.only_error("nonfinite-value")


@each(APART)
def test_inf_in_a_tensor_that_is_not_quantized(export):
    export.arrays["model.norm.weight"][7] = -torch.inf
    assert "first at [7]" in export.only_error("nonfinite-value", name="model.norm.weight")


@each(WITH_TENSOR_SCALE + ONE_SCALE)
@pytest.mark.parametrize("value", [0.0, -0.5, torch.inf, torch.nan])
def test_a_bad_weight_scale(export, value):
    export["scales" if export.layout in ONE_SCALE else "tensor_scale"].view(-1)[-1] = value
    assert f" is {value:g}" in export.only_error("bad-global-scale")


@pytest.mark.parametrize(
    ("layout", "ending"),
    [
        ("modelopt-nvfp4", "input_scale"),
        ("modelopt-fp8", "input_scale"),
        ("modelopt-mxfp4", "input_scale"),
        ("modelopt-nvfp4-swizzled", "input_scale"),
        ("ct-nvfp4", "input_global_scale"),
        ("ct-fp8-tensor", "input_scale"),
        ("quark-nvfp4", "input_scale_2"),
    ],
)
class TestInputScales:
    def test_a_bad_one(self, export, ending):
        export.arrays[f"{DOWN}.{ending}"].zero_()
        export.only_error("bad-global-scale", name=f"{DOWN}.{ending}")

    def test_a_bad_one_of_the_kv_cache(self, export, ending):
        name = "model.layers.0.self_attn.k_proj.k_scale"
        export.arrays[name] = torch.tensor(0.02)
        export.lint(status=0)
        export.arrays[name] = torch.tensor(torch.nan)
        export.only_error("bad-global-scale", name=name)

    def test_one_is_missing(self, export, ending):
        export.arrays[f"{DOWN}.{ending}"] = None
        assert "no input scale" in export.only_error("missing-scale")

    def test_all_are_missing(self, export, ending):
        export.arrays |= {name: None for name in export.arrays if name.endswith(ending)}
        (found,) = export.errors()
        assert found["code"] == "config-mismatch"
        assert "no such layer has an input scale" in found["message"]

    def test_all_are_inverted(self, export, ending):
        names = [name for name in export.arrays if name.endswith(ending)]
        export.arrays |= {name: 1 / export.arrays[name] for name in names}
        found = {(f["code"], f["name"]) for f in export.errors()}
        assert found == {("inverted-global-scale", name) for name in names}


@each([name for name in LAYOUTS if not name.startswith("gguf")])
def test_missing_block_scales(export):
    export["scales"] = None
    export.only_error("missing-scale")


@each(WITH_TENSOR_SCALE)
def test_a_missing_tensor_scale(export):
    export["tensor_scale"] = None
    export.only_error("missing-scale")


@each(["modelopt-nvfp4-moe", "ct-nvfp4-moe"])
@pytest.mark.parametrize("with_config", [True, False])
def test_one_expert_without_an_input_scale(export, with_config):
    (name,) = (name for name in export.arrays if name.startswith(f"{export.module}.input"))
    export.arrays[name] = None
    if not with_config:
        export.config = {}
        (export.path / "hf_quant_config.json").unlink(missing_ok=True)
    assert "sibling experts have one" in export.only_error("missing-scale")


@each([*APART, "gguf-nvfp4"])
def test_scales_without_their_weight(export):
    export["codes"] = None
    found = export.errors()
    assert {f["code"] for f in found} == {"orphan-scale"}
    assert export.keys["tensor_scale" if "gguf" in export.layout else "scales"] in {
        f["name"] for f in found
    }


@each(["modelopt-nvfp4", "ct-mxfp8", "deepseek-fp8", "comfy-mxfp8", "quark-mxfp4"])
def test_a_scale_beside_a_weight_that_was_cast_back(export):
    export["codes"] = torch.ones(96, 192, dtype=torch.bfloat16)
    found = {(f["code"], f["name"]) for f in export.errors()}
    assert found >= {("orphan-scale", export.keys["scales"]), ("config-mismatch", export.name)}


@each([name for name in LAYOUTS if not name.startswith("gguf")])
def test_scales_of_the_wrong_shape_do_not_stop_the_rest(export):
    scales = export["scales"]
    export["scales"] = torch.ones(*scales.shape[:-2], 7, 5).to(scales.dtype)
    export.only_error("scale-shape")
    if export.layout in APART:
        export.arrays["model.norm.weight"][0] = torch.nan
        assert [f["code"] for f in export.errors()] == ["nonfinite-value", "scale-shape"]


@each(["modelopt-nvfp4", "ct-nvfp4", "quark-nvfp4"])
def test_padded_scales_where_engines_expect_compact_ones(export):
    export["scales"] = torch.ones(128, 12).to(export["scales"].dtype)
    assert "padded to [128, 12]" in export.only_error("scale-shape")


@each(["modelopt-nvfp4", "ct-nvfp4", "quark-nvfp4", "modelopt-nvfp4-moe", "ct-nvfp4-moe"])
def test_fused_layers_with_different_scales(export):
    ending = export.keys["tensor_scale"].removeprefix(export.module)
    gate = export.module.replace("down", "gate")
    for module in (gate, "model.layers.0.self_attn.k_proj"):
        export.arrays[module + ending] *= 1.75
    found = export.errors()
    assert [f["code"] for f in found] == ["fused-scale-mismatch"] * 2
    assert "gate_proj and up_proj differ by 1.75x" in found[0]["message"]
    assert found[1]["name"] == "model.layers.0.self_attn.k_proj.weight"


@each(WITH_TENSOR_SCALE + FLOAT_SCALES)
def test_an_inverted_scale(export):
    part = "scales" if export.layout in FLOAT_SCALES else "tensor_scale"
    holds_amax = export.layout in ("te-nvfp4", "mlx-nvfp4-moe")
    export[part] = (2688 if holds_amax else 1) / export[part]
    if export.reference:
        assert "implies weights up to" in export.only_error("inverted-global-scale")
    assert restored(export.only_error("inverted-global-scale", *export.reference)) > 14


def restored(message):
    stored, other = map(float, re.findall(r"(-?[0-9.]+) dB", message))
    assert stored < other - 5
    return other


@each(layouts("fp4"))
def test_swapped_nibbles(export):
    codes = export.bytes("codes")
    codes.copy_(codes >> 4 | codes << 4)
    if export.reference:
        export.lint(status=0)
    message = export.only_error("nibble-order", *export.reference)
    assert "dB with the nibbles swapped." in message
    assert restored(message) > 14


@each(["modelopt-nvfp4"])
def test_the_figures_are_those_of_the_exporter(export, conformance):
    expected = json.loads((conformance / "checkpoints/modelopt-nvfp4/expected.json").read_text())
    (sqnr,) = (t["sqnr_db"] for t in expected["tensors"] if t["name"] == export.name)
    export["codes"] = export["codes"] >> 4 | export["codes"] << 4
    message = export.only_error("nibble-order", *export.reference)
    assert re.match(rf"-[23]\.[0-9] dB as stored, {sqnr:.1f} dB with the nibbles swapped", message)


@each(["gguf-mxfp4", "gguf-nvfp4"])
def test_gguf_packed_as_other_layouts_are(export):
    half = 16 if "mxfp4" in export.layout else 8
    blocks = export["codes"].reshape(-1, half)
    codes = torch.cat([blocks & 15, blocks >> 4], 1)
    export["codes"] = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(export["codes"].shape)
    assert "not GGUF's halves" in export.only_error("nibble-order", *export.reference)


@each(
    ["comfy-mxfp8", "comfy-nvfp4", "modelopt-nvfp4-swizzled", *layouts("torchao-mx", "torchao-nv")]
)
def test_linear_scales_where_swizzled_ones_belong(export):
    tiles = export.bytes("scales").reshape(1, -1, 32, 4, 4)
    export.bytes("scales").copy_(tiles.permute(0, 3, 2, 1, 4).flatten())
    found = [f for f in export.errors(*export.reference) if f["code"] != "nonfinite-scale"]
    assert [(f["code"], f["name"]) for f in found] == [("scale-layout", export.name)]
    assert "read as row-major, not swizzled" in found[0]["message"]


@each(layouts("modelopt-mx", "ct-mx", "ct-nv", "quark", "mlx", "gpt-oss", "modelopt-nvfp4-moe"))
def test_transposed_scales(export):
    scales = export["scales"]
    export["scales"] = scales.mT.reshape(scales.shape)
    assert "read as column-major" in export.only_error("scale-layout", *export.reference)


@each(["te-mxfp8", "te-nvfp4"])
def test_a_dump_that_misstates_its_swizzling(export):
    flag = 8 if export.layout == "te-mxfp8" else 10
    export.arrays[flag] = not export.arrays[flag]
    found = [f for f in export.errors() if f["code"] != "nonfinite-scale"]
    assert [f["code"] for f in found] == ["scale-layout"] * 2


@each(LAYOUTS)
def test_a_wrong_gain(export):
    if export.layout in WITH_TENSOR_SCALE:
        export["tensor_scale"] *= 0.5 if export.layout.startswith("ct-") else 2
    elif export.layout in FLOAT_SCALES:
        export["scales"] *= 2
    elif "nvfp4" in export.layout:
        export["scales"] = (
            (export["scales"].view(torch.float8_e4m3fn).float() * 2)
            .to(torch.float8_e4m3fn)
            .view(torch.uint8)
        )
    else:
        export.bytes("scales").add_(1)
    assert "its values divided by 2^1." in export.only_error("scale-gain", *export.reference)


@each(["modelopt-nvfp4", "ct-nvfp4"])
def test_two_faults_at_once_are_both_named(export):
    export["codes"] = export["codes"] >> 4 | export["codes"] << 4
    export["tensor_scale"] = 1 / export["tensor_scale"]
    found = export.errors(*export.reference)
    assert [f["code"] for f in found] == ["inverted-global-scale", "nibble-order"]
    assert restored(found[0]["message"]) > 19


@each(LAYOUTS)
def test_codes_that_no_reading_restores(export):
    codes = export.bytes("codes")
    codes.copy_(codes.flip(0))
    assert "no other reading" in export.only_error("unexplained-error", *export.reference)


@each(["gpt-oss-mxfp4", "modelopt-nvfp4-fused-experts", "mlx-nvfp4-moe"])
def test_one_expert_of_a_stack_is_named(export):
    expert = export["codes"].view(torch.uint8)[1]
    expert.copy_(expert >> 4 | expert << 4)
    assert "expert 1, the worst of 1 " in export.only_error("nibble-order", *export.reference)


@each([name for name in LAYOUTS if name not in layouts("te-", "channel", "moe", "exp", "oss")])
def test_a_shard_boundary_inside_a_block(export):
    # 192 inputs: eight shards of 24 split blocks of 16, 32 and 128.
    unblocked = export.layout in ONE_SCALE or export.layout == "torchao-fp8-safetensors"
    found = export.lint("--tp", 8, status=0 if unblocked else 1)
    own = [f["message"] for f in found if (f["code"], f["name"]) == ("tp-split", export.name)]
    assert len(own) == (not unblocked)
    assert all("shards of 24 inputs" in message for message in own)


@each(["gpt-oss-mxfp4", "modelopt-nvfp4-fused-experts"])
def test_stacked_experts_are_cut_along_their_inputs(export):
    found = [f["name"] for f in export.errors("--tp", 64) if "experts" in f["name"]]
    assert found == [f"{EXPERTS}.down_proj"]


@each([name for name in BLOCK_SCALES if "nvfp4" in name or name in FLOAT_SCALES])
def test_block_scales_that_are_all_zero(export):
    export.bytes("scales").zero_()
    assert "every block scale is 0" in export.only_error("bad-global-scale")


@each(["deepseek-fp8"])
def test_what_only_looks_like_a_scale_or_a_shard(export):
    export.arrays["model.layers.0.altup.correct_output_scale"] = torch.tensor([0.0, -1.0])
    export.arrays["model.per_layer_input_scale"] = torch.tensor(0.7)
    export.arrays["model.indexer.wk.weight"] = torch.ones(128, 128).to(torch.float8_e4m3fn)
    export.arrays["model.indexer.wk.weight_scale_inv"] = torch.ones(1, 1)
    export.lint("--tensor", "*_scale", "--tensor", "*indexer*", "--tp", 8, status=0)
    export.arrays["model.per_layer_input_scale"] = torch.tensor(torch.nan)
    export.only_error("nonfinite-value", name="model.per_layer_input_scale")
