"""The kernels give the bytes of Transformer Engine, gfloat, torchao and CUDA's converters."""

import pytest
import torch
from safetensors.torch import load_file

pytest.importorskip("triton", reason="triton is not installed")

from fpq_kernels import quantize
from gpu.chips import on
from support.tensors import assert_same_bits, raw

MX = {"e4m3": "mxfp8", "e5m2": "mxfp8:e5m2", "e2m1": "mxfp4"}


@on(
    "file variant fmt",
    [
        (90, "te_mxfp8", "e4m3", "mxfp8"),
        (89, "te_mxfp8", "e5m2", "mxfp8:e5m2"),
        (90, "te_mxfp8_nonfinite", "e4m3", "mxfp8"),
        (89, "te_mxfp8_nonfinite", "e5m2", "mxfp8:e5m2"),
        (100, "te_nvfp4", "1d", "nvfp4"),
        (90, "te_nvfp4", "2d", "nvfp4:2d"),
        (80, "ocp_floor", "e4m3", "mxfp8:floor"),
        (80, "ocp_floor", "e5m2", "mxfp8:e5m2:floor"),
        (80, "ocp_floor", "e2m1", "mxfp4:floor"),
        (120, "torchao_main_rceil", "e2m1", "mxfp4"),
    ],
)
def test_every_array_is_reproduced(conformance, device, file, variant, fmt):
    arrays = load_file(conformance / "golden" / f"{file}.safetensors")
    keys = [key for key in arrays if key.split("/")[1] == variant]
    assert keys
    results = {}
    for key in keys:
        case, _, field = key.split("/")
        name, _, layout = field.removeprefix("col_").partition("_")
        call = case, field.startswith("col_"), layout or "compact"
        if call not in results:
            # Widening is exact, and one dtype is a third as many kernels to compile.
            x = arrays[f"{case}/x"].to(device, torch.float32)
            how = {"columnwise": call[1], "scale_layout": call[2]}
            results[call] = quantize(x, fmt, backend="triton", **how)
        actual = results[call][("data", "scale", "amax").index(name)]
        expected = arrays[key]
        if name == "data" and "nonfinite" in file:  # Any NaN code will do.
            expected = expected.masked_fill(expected.view(actual.dtype).float().isnan(), 0x7F)
        assert_same_bits(actual, expected, key)


# Each conversion in the chip, and each that stands in for one.
@on(
    "element",
    [(80, "e4m3"), (80, "e5m2"), (80, "e2m1"), (90, "e4m3"), (89, "e5m2"), (120, "e2m1")],
)
def test_casts_match_cuda_converters(conformance, device, element):
    arrays = load_file(conformance / "golden" / "elements.safetensors")
    values, expected = arrays[f"{element}/x"], arrays[f"{element}/cast/data"]
    largest, limit = {"e4m3": (448, 512), "e5m2": (57344, 65536), "e2m1": (6, 8)}[element]
    # The floor rule keeps the scale at 1 up to the next power of two.
    reach = values.abs() < limit
    x = torch.full((int(reach.sum()), 32), float(largest))
    x[:, 0] = values[reach]
    data, scale_inv, _ = quantize(x.to(device), f"{MX[element]}:floor", backend="triton")
    assert (raw(scale_inv) == 127).all()
    assert_same_bits(raw(data)[:, 0] & (0xF if element == "e2m1" else 0xFF), expected[reach])
