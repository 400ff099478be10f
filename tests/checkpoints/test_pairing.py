from itertools import product

import gguf
import numpy as np
import pytest
import torch

from support import oracle
from support.cli import codes, fpq, report, rows, saved
from support.tensors import gaussian
from support.writers import modelopt_nvfp4, write_gguf

pytestmark = pytest.mark.usefixtures("workdir")

X = gaussian(32, 64)


def compared(ours, theirs):
    return report(
        "stats", saved("a.safetensors", ours), "--reference", saved("b.safetensors", theirs)
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("model.layers.0.w", "module._orig_mod.model.layers.0._checkpoint_wrapped_module.w"),
        ("model.language_model.layers.0.w", "language_model.model.layers.0.w"),
        ("layers.0.w", "my_wrapper.layers.0.w"),
        ("my_wrapper.layers.0.w", "layers.0.w"),
        ("token_embd.weight", "model.embed_tokens.weight"),
        ("blk.3.ffn_gate_inp.weight", "model.layers.3.block_sparse_moe.gate.weight"),
    ],
)
def test_names_pair_across_wrappers_and_conventions(ours, theirs):
    decoy = {"layers.1.w": X + 1}
    found = compared({ours: X} | decoy, {theirs: X} | decoy)
    assert [row["mse"] for row in found["tensors"]] == [0, 0]
    assert codes(found) == ["paired-by-guess"] * ("my_wrapper" in ours + theirs)


def test_another_network_is_not_a_wrapper():
    ours, theirs = {"model.layers.0.w": X, "a": X}, {"vision_tower.encoder.layers.0.w": X, "a": X}
    for found in (compared(ours, theirs), compared(theirs, ours)):
        assert [row["name"] for row in found["tensors"]] == ["a"]


def test_a_guess_that_looks_wrong_is_called_out():
    found = compared({"q_proj.weight": X}, {"k_proj.weight": gaussian(32, 64, seed=1)})
    assert codes(found) == ["paired-by-guess", "reference-mismatch"]


def test_a_filter_hides_only_what_it_filters():
    compared({"a": X, "b": X}, {"a": X, "b": X, "gone": X, "other": X})
    found = report("stats", "a.safetensors", "--reference", "b.safetensors", "--exclude", "[bo]*")
    assert [(f["code"], f["name"]) for f in found["findings"]] == [("unpaired-reference", "gone")]


def test_whatever_stays_unpaired_is_listed():
    ours = {"same.w": X, "only.ours": X, "resized.w": X, "x.twice": X, "vision.same.w": X}
    theirs = {"same.w": X, "only.theirs": X, "resized.w": X[:5], "a.x.twice": X, "b.x.twice": X}
    found = compared(ours, theirs)
    assert [row["name"] for row in found["tensors"]] == ["same.w"]
    assert {(f["code"], f["name"]) for f in found["findings"]} == {
        *(("unpaired", name) for name in ("only.ours", "resized.w", "x.twice", "vision.same.w")),
        *(("unpaired-reference", name) for name in ("only.theirs", "a.x.twice", "b.x.twice")),
    }


def test_an_unpaired_quantized_tensor_keeps_its_other_figures():
    found = compared(modelopt_nvfp4("a.w", X) | modelopt_nvfp4("b.w", X), {"a.w": X})
    assert [row["sqnr_db"] is None for row in found["tensors"]] == [False, True]
    assert found["totals"][0]["sqnr_db"] is None
    assert (
        "b.w: the limit"
        in fpq(
            "check", "a.safetensors", "--reference", "b.safetensors", "--min", "sqnr_db=1", status=2
        ).stderr
    )


def test_two_plain_checkpoints():
    found = compared(
        {"w": X.bfloat16(), "norm": X[0], "zero": X}, {"w": X, "norm": X[0], "zero": X * 0}
    )
    norm, w, zero = found["tensors"]
    assert (w["format"], w["origin"], w["block_count"], norm["mse"]) == (
        "bfloat16",
        "stored",
        None,
        0,
    )
    assert w["sqnr_db"] == pytest.approx(oracle.sqnr_db(X, X.bfloat16().float()))
    assert zero["mse"] == pytest.approx(X.square().mean().item())
    failed = report(
        "check", "a.safetensors", "--reference", "b.safetensors", "--min", "sqnr_db=40", status=1
    )
    assert [finding["name"] for finding in failed["findings"]] == ["zero"]
    assert (
        "bfloat16"
        in fpq("stats", "a.safetensors", "--reference", "b.safetensors", "--tensor", "w").stdout
    )


def test_a_quantized_reference_is_decoded():
    y = torch.from_numpy(oracle.decoded(X.numpy(), "nvfp4")).float()
    found = compared({"w": X}, modelopt_nvfp4("w", X))
    assert found["tensors"][0]["sqnr_db"] == pytest.approx(oracle.sqnr_db(y, X), abs=1e-4)
    assert codes(found) == ["quantized-reference"]


GATE, UP, DOWN = (gaussian(3, 32, 32, seed=n) for n in range(3))
STEM = "model.layers.0.mlp.experts"
INTERLEAVED = torch.stack([GATE, UP], dim=2).flatten(1, 2)
ARRANGEMENTS = {
    "split": {
        f"{STEM}.{e}.{role}_proj.weight": stack[e]
        for role, stack in (("gate", GATE), ("up", UP), ("down", DOWN))
        for e in range(3)
    },
    "mixtral": {
        f"model.layers.0.block_sparse_moe.experts.{e}.w{n}.weight": stack[e]
        for n, stack in ((1, GATE), (3, UP), (2, DOWN))
        for e in range(3)
    },
    "gguf": {
        f"blk.0.ffn_{r}_exps.weight": s for r, s in (("gate", GATE), ("up", UP), ("down", DOWN))
    },
    "fused": {f"{STEM}.gate_up_proj": torch.cat([GATE, UP], 1), f"{STEM}.down_proj": DOWN},
    "llama4": {f"{STEM}.gate_up_proj": torch.cat([GATE, UP], 1).mT, f"{STEM}.down_proj": DOWN.mT},
    "gpt-oss": {f"{STEM}.gate_up_proj": INTERLEAVED.mT, f"{STEM}.down_proj": DOWN.mT},
}


# No one model is saved both with gate and up interleaved and with them in halves.
PAIRS = [
    p
    for p in product(ARRANGEMENTS, repeat=2)
    if not ("gpt-oss" in p and {"fused", "llama4"} & {*p})
]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_experts_pair_however_they_are_stacked_fused_or_transposed(ours, theirs):
    found = compared(ARRANGEMENTS[ours], ARRANGEMENTS[theirs])
    assert [row["mse"] for row in found["tensors"]] == [0] * len(ARRANGEMENTS[ours])
    assert set(codes(found)) <= {"rearranged"}


@pytest.mark.parametrize("permuted", [False, True])
def test_llama_cpp_row_order_is_undone_where_it_applies(permuted):
    kind = gguf.GGMLQuantizationType.MXFP4
    original = {"q": gaussian(64, 64), "k": gaussian(32, 64, seed=1)}

    def converted(x):
        halves = [
            (head[n], head[n + 8]) for head in np.split(x.numpy(), len(x) // 16) for n in range(8)
        ]
        return np.concatenate(halves) if permuted else x.numpy()

    path = write_gguf(
        "m.gguf",
        {f"blk.0.attn_{k}.weight": (converted(x), kind) for k, x in original.items()},
        (4, 2),
        "llama" if permuted else "qwen2",
    )
    reference = saved(
        "x.safetensors",
        {f"model.layers.0.self_attn.{k}_proj.weight": x for k, x in original.items()},
    )
    found, reverse = (
        rows("stats", path, "--reference", reference),
        rows("stats", reference, "--reference", path),
    )
    for key, x in original.items():
        y = gguf.dequantize(gguf.quantize(x.numpy(), kind), kind)
        assert found[f"blk.0.attn_{key}.weight"]["sqnr_db"] == pytest.approx(oracle.sqnr_db(x, y))
        assert reverse[f"model.layers.0.self_attn.{key}_proj.weight"]["sqnr_db"] == pytest.approx(
            oracle.sqnr_db(y, x)
        )
