"""Smoothings and rotations that no configuration has to name, and arrangements that are wrong."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.cli import fpq, report, saved
from support.models import ARCHITECTURES, language_model, save_language_model, saved_architecture
from support.quality import IDS
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
KINDS = {"qwen2": {}, "gemma3_text": {}, "qwen3_moe": ARCHITECTURES["qwen3_moe"]}


def factors(count, seed):
    return (0.7 * gaussian(count, seed=seed)).exp()


def smoothed(kind, offset=None):
    """Saves a model, and returns it with AWQ's folds. A norm is taken to add `offset`."""
    model = language_model(kind, torch.float32, **SIZES | KINDS[kind]).requires_grad_(False)
    for seed, vector in enumerate(p for p in model.parameters() if p.dim() == 1):
        vector += 0.2 * gaussian(len(vector), seed=seed)
    save_language_model(model, "m")
    before, block = model(ids := torch.arange(24)[None]).logits, model.model.layers[0]
    attention, own = block.self_attn, float("gemma" in kind)
    second = getattr(block, "pre_feedforward_layernorm", block.post_attention_layernorm)
    for seed, (norm, part) in enumerate(((block.input_layernorm, attention), (second, block.mlp))):
        s, added = factors(128, seed), own if offset is None else offset
        norm.weight.copy_((norm.weight + added) / s - added)
        for name, weight in part.named_parameters():
            if weight.dim() > 1 and "o_proj" not in name and "down" not in name:
                weight *= s
    for parameter in attention.v_proj.parameters():
        parameter /= factors(64, 2).view(-1, *[1] * (parameter.dim() - 1))
    attention.o_proj.weight *= factors(64, 2).view(2, 32).repeat_interleave(2, 0).flatten()
    if hasattr(block.mlp, "up_proj"):
        block.mlp.up_proj.weight /= factors(128, 3)[:, None]
        block.mlp.down_proj.weight *= factors(128, 3)
    assert torch.allclose(model(ids).logits, before, atol=1e-3) == (offset is None)
    return model


def errors(model, *flags):
    save_language_model(model, "twin")
    fpq("quantize", "twin", "--format", "nvfp4", *flags, "-o", "q", "--force")
    found = report("lint", "q", "--reference", "m", status=None)
    assert found["passed"] or found["failures"]
    return {f["name"].split(".")[-2] for f in found["findings"] if f["severity"] != "info"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_right_fold_passes_with_no_note_of_it(kind):
    assert errors(model := smoothed(kind)) == set()
    rows = report("stats", "q", "--reference", "m")["tensors"]
    assert min(row["sqnr_db"] for row in rows if row["format"] == "nvfp4") > 11
    assert errors(model, "--exclude", "*attn*") == set()


def test_a_fold_that_forgets_the_one_in_gemmas_norms_fails():
    assert errors(smoothed("gemma3_text", offset=0.0))


@pytest.mark.parametrize(
    ("name", "place", "blamed"),
    [
        ("input_layernorm.weight", 5, "input_layernorm"),
        ("self_attn.k_proj.weight", ..., "k_proj"),
        ("self_attn.v_proj.bias", ..., "v_proj"),
        ("mlp.up_proj.weight", 9, "up_proj"),
        ("mlp.down_proj.weight", (..., slice(0, 128, 2)), "down_proj"),
    ],
)
def test_a_fold_that_is_wrong_in_any_part_fails_there(name, place, blamed):
    model = smoothed("qwen2")
    model.model.layers[0].get_parameter(name)[place] *= 4
    assert blamed in errors(model)


def test_a_router_that_was_left_out_of_the_fold_fails():
    model = smoothed("qwen3_moe")
    model.model.layers[0].mlp.gate.weight /= factors(128, 1)
    assert errors(model) == {"gate"}
    (failure,) = report("lint", "q", "--reference", "m", status=1)["failures"]
    assert "must rescale it too" in failure["message"]


@pytest.mark.parametrize("part", [0, 1])
def test_only_the_last_part_of_a_fused_layer_can_be_folded_into_the_next(part):
    model = language_model("phi3", torch.float32, pad_token_id=0, **SIZES).requires_grad_(False)
    save_language_model(model, "m")
    before, block = model(ids := torch.arange(24)[None]).logits, model.model.layers[0]
    block.mlp.gate_up_proj.weight.chunk(2)[part].div_(factors(128, 3)[:, None])
    block.mlp.down_proj.weight *= factors(128, 3)
    block.self_attn.qkv_proj.weight[192:] /= factors(64, 2)[:, None]
    block.self_attn.o_proj.weight *= factors(64, 2).view(2, 32).repeat_interleave(2, 0).flatten()
    is_sound = torch.allclose(model(ids).logits, before, atol=1e-3)
    assert is_sound == (part == 1)
    assert errors(model) == (set() if is_sound else {"gate_up_proj", "down_proj"})


def test_the_shares_of_a_smoothed_checkpoint_add_up():
    import numpy as np

    np.save("ids.npy", np.random.default_rng(0).integers(1, 60, (48, 40)))
    errors(smoothed("qwen2"), "--exclude", "*k_proj*")
    found = report("eval", "q", "--reference", "m", *IDS, "--explain")
    assert sum(row["kl"] for row in found["shares"]) == pytest.approx(
        found["models"][0]["kl_mean"], rel=0.1
    )


@pytest.mark.parametrize("kind", ["hadamard", "random-hadamard", "random-matrix"])
def test_a_recorded_rotation_is_applied_to_the_original(kind):
    from compressed_tensors import transform

    save_language_model(model := language_model(dtype=torch.float32, num_hidden_layers=1), "m")

    def scheme(*uses):
        how = {"targets": ["Linear"], "ignore": ["lm_head"]}
        uses = [
            transform.TransformArgs(location=at, inverse=inverse, **how) for at, inverse in uses
        ]
        return transform.TransformScheme(type=kind, apply=uses, head_dim=32)

    groups = {"v": scheme(("input", False), ("weight_input", True))}
    groups["u"] = scheme(("weight_output", False), ("output", True))
    transform.apply_transform_config(
        model, config := transform.TransformConfig(config_groups=groups)
    )
    state = model.state_dict()
    matrices = {name: state.pop(name) for name in list(state) if "put.weight" in name}
    saved("twin/model.safetensors", state, format="pt")
    Path("twin/config.json").write_text(Path("m/config.json").read_text())
    fpq("quantize", "twin", "--format", "nvfp4", "-o", "q")
    settings = json.loads(Path("q/config.json").read_text())
    settings["quantization_config"]["transform_config"] = config.model_dump(mode="json")
    Path("q/config.json").write_text(json.dumps(settings))
    arrays = load_file("q/model.safetensors")
    saved("q/model.safetensors", arrays | matrices, format="pt")
    assert {f["severity"] for f in report("lint", "q", "--reference", "m")["findings"]} <= {"info"}
    saved(
        "q/model.safetensors",
        arrays | {name: x.flip(0) for name, x in matrices.items()},
        format="pt",
    )
    fpq("lint", "q", "--reference", "m", status=1)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("fault", ["transposed", "paired otherwise"])
def test_experts_that_lie_another_way_than_their_layout_says_fail(kind, fault):
    model = saved_architecture(
        kind, "m", intermediate_size=128, moe_intermediate_size=128, num_hidden_layers=1
    )
    experts = model.model.layers[0].mlp.experts.requires_grad_(False)
    if fault == "transposed":
        experts.down_proj.copy_(experts.down_proj.mT.clone())
    else:
        axis = 2 if kind == "gpt_oss" else 1
        order = torch.arange(256).view((128, 2) if kind == "gpt_oss" else (2, 128)).T.flatten()
        experts.gate_up_proj.copy_(experts.gate_up_proj.index_select(axis, order))
    save_language_model(model, "twin", save_original_format=kind == "gpt_oss")
    fpq("quantize", "twin", "--format", "mxfp4", "-o", "q")
    fpq("lint", "q", "--reference", "twin")
    fpq("lint", "q", "--reference", "m", status=1)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "base_model.model."])
def test_names_that_a_wrapper_left_fail(prefix):
    save_language_model(language_model(), "m")
    fpq("quantize", "m", "--format", "nvfp4", "-o", "q")
    saved(
        "q/model.safetensors", {prefix + k: v for k, v in load_file("q/model.safetensors").items()}
    )
    assert "stray-tensor" in {
        f["code"] for f in report("lint", "q", "--reference", "m", status=1)["failures"]
    }


def test_fp8_tiles_that_start_again_at_each_part_decode_rightly():
    heights, weight = (96, 48, 48), gaussian(192, 64) * torch.linspace(1, 90, 192)[:, None]
    tiles = [tile for part in weight.split(heights) for tile in part.split(32)]
    scales = torch.stack([tile.view(-1, 2, 32).abs().amax((0, 2)) / 448 for tile in tiles])
    codes = torch.cat(
        [tile / s.repeat_interleave(32) for tile, s in zip(tiles, scales, strict=True)]
    )
    name = "model.layers.0.self_attn.qkv_proj.weight"
    saved("m.safetensors", {name: weight})
    saved("q/model.safetensors", {name: codes.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales})
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    config = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16}
    Path("q/config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    (row,) = report("lint", "q", "--reference", "m.safetensors")["tensors"]
    assert row["sqnr_db"] > 31
