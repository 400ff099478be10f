import csv
import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fpq_kernels import dequantize, quantize
from fpqcli.measuring.blocks import reader
from support import oracle
from support.cli import codes, error, fpq, peak_megabytes, report, saved
from support.tensors import FORMATS, gaussian, hard_tensor, raw

pytestmark = pytest.mark.usefixtures("workdir")

X = hard_tensor("outliers", (140, 150), torch.bfloat16, 5)


@pytest.fixture
def path(workdir):
    return saved("x.safetensors", {"x": X})


def blocks(path, fmt, which, *more):
    return report("stats", path, "--format", fmt, "--block", which, *more)["blocks"]


@pytest.mark.parametrize(("fmt", "width"), [("mxfp8", 32), ("nvfp4", 16)])
def test_block_zero_is_the_default_dump(path, fmt, width):
    fpq("stats", path, "--format", fmt, "--dump-blocks", "b.json")
    document = json.loads(Path("b.json").read_text())
    x, q, scale, _ = next(oracle.quantized_blocks(X.float().numpy(), fmt))
    (block,) = document["blocks"]
    data, scale_inv, _ = quantize(X, fmt, backend="reference")
    packed = raw(data)[0].tolist()
    assert document["schema_version"] == 1
    assert block == {
        "name": "x",
        "format": fmt,
        "orientation": "rowwise",
        "index": 0,
        "rows": [0, 1],
        "cols": [0, width],
        "scale_inv": scale,
        "scale_code": raw(scale_inv)[0, 0].item(),
        "amax": abs(x).max(),
        "mse": pytest.approx(((x - q) ** 2).mean()),
        "values": x.tolist(),
        "codes": packed[:32]
        if fmt == "mxfp8"
        else [n for b in packed[:8] for n in (b & 15, b >> 4)],
        "dequantized": q.tolist(),
    }


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.exhaustive
def test_every_form_agrees_with_quantize(path, fmt, columnwise, monkeypatch):
    how = "--orientation", "columnwise" if columnwise else "rowwise", "--seed", "3"
    stored = quantize(X, fmt, columnwise=columnwise, seed=3, backend="reference")
    y = dequantize(*stored, fmt, columnwise=columnwise, backend="reference")
    every = blocks(path, fmt, "all", *how)
    assert [block["index"] for block in every] == list(range(len(every)))
    covered = torch.zeros(X.shape)
    for block in every:
        span = slice(*block["rows"]), slice(*block["cols"])
        covered[span] += 1
        assert block["values"] == X[span].flatten().tolist()
        assert block["dequantized"] == y[span].flatten().tolist()
    assert (covered == 1).all()
    if "2d" not in fmt:
        key = "scale_inv" if stored[1].dtype is torch.float32 else "scale_code"
        scales = stored[1] if key == "scale_inv" else raw(stored[1])
        assert [block[key] for block in every] == scales.flatten().tolist()

    monkeypatch.setattr(reader, "BATCH_ITEMS", 100)
    last = len(every) - 1
    assert blocks(path, fmt, last, *how) == every[-1:]
    assert blocks(path, fmt, f"{last // 2}:{last // 2 + 23}", *how) == every[last // 2 :][:23]
    ranked = sorted(every, key=lambda block: -block["mse"] * len(block["codes"]))
    assert blocks(path, fmt, "worst:3", *how) == ranked[:3]


def test_a_grid_row_and_column(path):
    assert [(b["index"], b["rows"], b["cols"]) for b in blocks(path, "nvfp4", "3,9")] == [
        (39, [3, 4], [144, 150])
    ]
    assert [(b["rows"], b["cols"]) for b in blocks(path, "nvfp4:2d", "8,1")] == [
        ([128, 140], [16, 32])
    ]
    assert "grid of 140x10" in error("stats", path, "--format", "nvfp4", "--block", "3,10")


def test_experts_continue_the_grid():
    x = gaussian(3, 4, 32) * torch.tensor([1.0, 9, 81])[:, None, None]
    (block,) = blocks(saved("m.safetensors", {"experts.w": x}), "nvfp4", "9,1")
    assert (block["index"], block["rows"], block["cols"]) == (19, [9, 10], [16, 32])
    assert block["dequantized"] == oracle.decoded(x[2].numpy(), "nvfp4")[1, 16:].tolist()


def test_worst_ranks_across_tensors_for_each_format():
    tensors = {"a": gaussian(20, 64), "b": gaussian(20, 64, seed=1) * 1.1, "c": gaussian(9, 64) / 9}
    found = blocks(saved("m.safetensors", tensors), "mxfp8,nvfp4", "worst:6")
    for fmt in ("mxfp8", "nvfp4"):
        ranked = sorted(
            (-((x - q) ** 2).sum(), name, index)
            for name, tensor in tensors.items()
            for index, (x, q, _, _) in enumerate(oracle.quantized_blocks(tensor.numpy(), fmt))
        )
        assert [(b["name"], b["index"]) for b in found if b["format"] == fmt] == [
            r[1:] for r in ranked[:6]
        ]


def test_worst_of_equal_blocks_takes_the_first():
    path = saved("m.safetensors", {"x": gaussian(1, 32).repeat(50, 1)})
    assert [block["index"] for block in blocks(path, "mxfp8", "worst:3")] == [0, 1, 2]


def test_a_small_tensor_warns_and_no_match_is_an_error():
    path = saved("m.safetensors", {"big": gaussian(8, 64), "small": gaussian(1, 32)})
    found = report("stats", path, "--format", "mxfp8", "--block", "5")
    assert ([b["name"] for b in found["blocks"]], codes(found)) == (["big"], ["block-out-of-range"])
    assert "matches no block" in error("stats", path, "--block", "99")
    for text in ("-1", "4:2", "worst:0", "first", "1,2,3"):
        assert "write an index" in error("stats", path, f"--block={text}")


@pytest.mark.parametrize("fmt", ["nvfp4", "mxfp8:2d", "fp8:1x128"])
def test_the_three_kinds_of_dump_agree(path, fmt):
    dumps = [
        arg for kind in ("json", "csv", "safetensors") for arg in ("--dump-blocks", f"b.{kind}")
    ]
    fpq("stats", path, "--format", fmt, "--block", "2:12", *dumps)
    listed = json.loads(Path("b.json").read_text())["blocks"]
    arrays = {
        key.removeprefix(f"x/{fmt}/rowwise/"): t for key, t in load_file("b.safetensors").items()
    }
    lines = list(csv.DictReader(Path("b.csv").read_text().splitlines()))
    assert len(lines) == sum(len(block["codes"]) for block in listed)
    for n, block in enumerate(listed):
        for key in ("index", "rows", "cols", "scale_inv", "scale_code", "amax", "mse"):
            assert block[key] == (arrays[key][n].tolist() if key in arrays else None)
        height, width = (stop - start for start, stop in (block["rows"], block["cols"]))
        own = [line for line in lines if int(line["index"]) == block["index"]]
        for key, column in (("values", "value"), ("codes", "code"), ("dequantized", "dequantized")):
            assert (
                torch.atleast_2d(arrays[key][n])[:height, :width].flatten().tolist() == block[key]
            )
            assert [float(line[column]) for line in own] == block[key]
        assert all(X[int(line["row"]), int(line["col"])] == float(line["value"]) for line in own)


def test_nan_in_a_block_is_null_in_json():
    x = torch.ones(1, 32)
    x[0, 1:3] = torch.tensor([torch.nan, torch.inf])
    (block,) = blocks(saved("m.safetensors", {"x": x}), "mxfp8", "0")
    assert (block["values"][:4], block["dequantized"][:4]) == ([1, None, None, 1], [1, 0, 0, 1])


def test_one_tensor_shows_each_element(path):
    text = fpq("stats", path, "--format", "nvfp4", "--block", "0:2").stdout
    assert "x: nvfp4 block 0 [0:1, 0:16]" in text
    assert "x: nvfp4 block 1 [0:1, 16:32]" in text
    assert f"{X[0, 31].item():.4g}"[:5] in text


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("orientation", ["rowwise", "columnwise"])
@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_tensor(orientation):
    peaks = []
    for count in (4, 16):
        path = saved("m.safetensors", {"x": gaussian(1024, 2048).repeat(count, 1)})
        args = "--format", "nvfp4", "--orientation", orientation, "--block", "all"
        peaks.append(peak_megabytes("stats", path, *args, "--dump-blocks", "b.safetensors"))
    Path("b.safetensors").unlink()
    assert peaks[1] - peaks[0] < 45, "the tensor grew by 96 MB"
