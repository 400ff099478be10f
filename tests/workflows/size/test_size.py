from pathlib import Path

import pytest
import torch

from fpq_kernels import quantize
from support.cli import codes, error, fpq, report, rows, saved
from support.tensors import FORMATS

pytestmark = pytest.mark.usefixtures("workdir")

KEYS = ("data_bytes", "scale_bytes", "padding_bytes", "total_bytes")


def sized(shape, fmt, *more):
    return report("size", "--shape", shape, "--format", fmt, *more)


@pytest.mark.parametrize(
    ("shape", "fmt", "expected"),
    [
        ("100x48", "nvfp4", (2400, 304, 212, 2916)),
        ("4096x14336", "nvfp4", (29_360_128, 3_670_020, 0, 33_030_148)),
        ("4096x14336", "mxfp8", (58_720_256, 1_835_008, 0, 60_555_264)),
        ("2x5x33", "mxfp6", (250, 20, 492, 762)),
        ("3x33", "mxfp4", (51, 6, 506, 563)),
        ("10x32", "nvfp4:rowscaled", (160, 60, 492, 712)),
        ("10x32", "fp8", (320, 4, 0, 324)),
        ("130x130", "fp8:128x128", (16900, 16, 16, 16932)),
        ("3x5", "bfloat16", (30, 0, 0, 30)),
        ("3x5", "int4", (9, 0, 0, 9)),
        ("4x6", "float4_e2m1fn", (12, 0, 0, 12)),
        ("4x4", "float6_e2m3fn", (12, 0, 0, 12)),
    ],
)
def test_sizes_use_true_bit_widths(shape, fmt, expected):
    (row,) = sized(shape, fmt)["tensors"]
    assert tuple(row[key] for key in KEYS) == expected
    assert f"{expected[-1]:,}" in fpq("size", "--shape", shape, "--format", fmt).stdout


@pytest.mark.parametrize("fmt", [fmt for fmt in FORMATS if "mxfp6" not in fmt])
def test_sizes_are_those_of_real_padded_tensors(fmt):
    found = sized("130x203", fmt, "--orientation", "both")
    for row, columnwise in zip(found["tensors"], (False, True), strict=True):
        data, scale, amax = quantize(
            torch.ones(130, 203), fmt, columnwise=columnwise, scale_layout="padded"
        )
        assert row["total_bytes"] == data.nbytes + scale.nbytes + amax.nbytes * fmt.startswith(
            "nvfp4"
        )
    assert found["overall"][0]["total_bytes"] == sum(row["total_bytes"] for row in found["tensors"])


@pytest.mark.parametrize(
    ("shape", "fmt", "ready"),
    [
        ("64x96", "mxfp8", [True, True]),
        ("48x96", "mxfp8", [False, False]),
        ("48x96", "nvfp4", [True, False]),
        ("16x48", "fp8", [True, True]),
        ("7x7", "bfloat16", [None]),
    ],
)
def test_whether_a_gemm_can_take_the_shape(shape, fmt, ready):
    assert [
        row["gemm_ready"] for row in sized(shape, fmt, "--orientation", "both")["tensors"]
    ] == ready
    text = fpq("size", "--shape", shape, "--format", fmt, "--orientation", "both").stdout
    assert ("GEMM cannot take" in text) == (False in ready)


def test_each_shard_is_padded_by_itself():
    (row,) = sized("256x192", "nvfp4", "--tp", "4")["tensors"]
    assert (row["shard_shape"], row["shard_bytes"]) == ([256, 48], 256 * 24 + 256 * 4 + 4)
    assert (row["total_bytes"], row["padding_bytes"]) == (4 * row["shard_bytes"], 4 * 256)
    assert (row["tp_degrees"], row["tp_splits_block"]) == ([1, 2, 3, 4, 6, 12], False)
    (row,) = sized("256x192", "nvfp4", "--tp", "4", "--tp-axis", "rows")["tensors"]
    assert (row["shard_shape"], row["padding_bytes"]) == ([64, 192], 4 * 64 * 12)


def test_a_degree_that_splits_blocks_or_is_uneven_warns():
    assert codes(sized("256x192", "mxfp8", "--tp", "4")) == ["tp-splits-block"]
    uneven = sized("10x64", "mxfp8", "--tp", "4", "--tp-axis", "rows")
    assert (codes(uneven), uneven["tensors"][0]["data_bytes"]) == (["tp-uneven"], 640)
    assert (
        "split no block of mxfp8: 1, 2, 3, 6."
        in fpq("size", "--shape", "256x192", "--format", "mxfp8", "--tp", "4").stdout
    )


def test_a_checkpoint_is_cut_as_megatron_cuts_it():
    path = saved(
        "m.safetensors",
        {"up_proj.weight": torch.ones(256, 64), "down_proj.weight": torch.ones(64, 256)},
    )
    found = rows("size", path, "--format", "mxfp8", "--tp", "2")
    assert [found[f"{n}_proj.weight"]["shard_shape"] for n in ("up", "down")] == [
        [128, 64],
        [64, 128],
    ]


@pytest.mark.parametrize(
    ("kind", "sent"), [("all-gather", 1750), ("reduce-scatter", 1750), ("all-reduce", 3500)]
)
def test_bytes_on_the_wire_and_bandwidth(kind, sent):
    args = "--collective", kind, "--world-size", "8", "--time", "2us"
    found = sized("10x100", "bfloat16", *args)
    for row in (found["tensors"][0], found["totals"][0], found["overall"][0]):
        assert row["wire_bytes"] == sent
        assert (row["algorithm_gb_per_s"], row["bus_gb_per_s"]) == pytest.approx((1, sent / 2000))
    assert (
        f"{sent:,} bytes on the wire"
        in fpq("size", "--shape", "10x100", "--format", "bf16", *args).stdout
    )


def test_a_model_keeps_its_unquantized_tensors():
    path = saved("m.safetensors", {"w": torch.ones(100, 48), "norm": torch.ones(48)})
    expected = {
        "format": "nvfp4",
        "total_bytes": 2916,
        "other_bytes": 192,
        "model_bytes": 3108,
        "current_bytes": 19392,
    }
    assert report("size", path, "--format", "nvfp4")["overall"] == [expected]
    listing = report("inspect", path)
    assert listing["overall"][1] == expected
    assert (listing["summary"]["parameters"], listing["summary"]["unquantized_bytes"]) == (
        4848,
        19392,
    )
    assert [(row["name"], row["format"]) for row in listing["tensors"]] == [
        ("norm", "float32"),
        ("w", "float32"),
    ]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--shape", "4096x"], "positive sizes"),
        (["--shape", "0x4"], "positive sizes"),
        (["--shape", "4x4", "m.safetensors"], "not both"),
        (["--shape", "4x4", "--format", "bfloat17"], "Did you mean 'bfloat16'"),
        (["--shape", "4x4", "--collective", "all-gather"], "--world-size"),
        (["--shape", "4x4", "--collective", "allgather", "--world-size", "2"], "'all-gather'"),
        (
            ["--shape", "4x4", "--collective", "all-gather", "--world-size", "2", "--time", "0"],
            "above zero",
        ),
    ],
)
def test_bad_arguments(args, cause):
    assert cause in error("size", *args)


def test_experts_that_hold_their_input_first_are_cut_the_other_way():
    saved("m/model.safetensors", {"experts.gate_up_proj": torch.ones(2, 64, 128)})
    Path("m/config.json").write_text('{"model_type": "gpt_oss"}')
    assert report("size", "m", "--tp", "2")["tensors"][0]["shard_shape"] == [64, 64]
    assert "--orientation columnwise" in report("stats", "m")["findings"][0]["message"]
