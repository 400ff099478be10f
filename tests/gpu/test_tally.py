"""`measure`, `describe` and `amax` give the reference's counts, and its sums to 1e-6."""

from dataclasses import asdict

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="triton is not installed")

from fpq_kernels import measure, measure_blocks, quantize
from fpq_kernels.formats import parse_format
from fpq_kernels.gpu.backend import TritonBackend
from fpq_kernels.measurement import summarize
from fpq_kernels.recipe import Recipe
from fpq_kernels.reference import codec
from fpq_kernels.reference.backend import ReferenceBackend
from fpq_kernels.stored import StoredMatrix
from gpu.agreement import assert_same_sums, restrided
from gpu.chips import TARGETS, on
from support.tensors import KINDS, assert_same_bits, assert_same_measurement, gaussian, hard_tensor

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
#: Values that the fp32 kernels measure by themselves.
ORDINARY = ("gauss", "outliers", "sparse", "ties")


@on("fmt", [(target, fmt) for target in TARGETS for fmt in ("mxfp8", "nvfp4")])
def test_ordinary_values(device, fmt):
    for kind in ORDINARY:
        assert_same_sums(hard_tensor(kind, (70, 160), BF16, 1).to(device), fmt)


@on(
    "fmt dtype columnwise strides shape",
    [
        (90, "mxfp8", BF16, False, "dense", (68, 160)),
        (100, "nvfp4", BF16, False, "window", (67, 144)),
        (89, "mxfp8:e5m2:floor", FP32, True, "dense", (176, 68)),
        (120, "nvfp4:2d", FP32, True, "dense", (144, 68)),
        (80, "mxfp4:floor", FP16, False, "gaps", (19, 131)),
    ],
)
def test_hard_values_in_any_orientation(device, fmt, dtype, columnwise, strides, shape):
    for kind in KINDS:
        x = restrided(hard_tensor(kind, shape, dtype, 2), strides, device)
        assert_same_sums(x, fmt, columnwise=columnwise)


@on("", [(90,)])
def test_tiles_along_rows(device):
    for kind in ORDINARY:
        assert_same_sums(hard_tensor(kind, (70, 144), FP16, 3).to(device), "nvfp4:2d")


@on("fmt", [(90, "mxfp8"), (100, "nvfp4")])
def test_any_magnitude(device, fmt):
    x = gaussian(8, 64)
    for exponent in (-130, -100, -70, -62, -56, -52, -48, 0, 56, 60, 62, 64, 100, 125):
        assert_same_sums((x * 2.0**exponent).to(device, BF16), fmt)


@on("", [(90,)])
def test_an_error_too_small_for_fp32_is_not_taken_for_none(device):
    for large, small in ((1.0, 1e-30), (1.0, 1e-21), (1e15, 1e-10), (1.0, 0.0)):
        x = torch.full((4, 64), 2.0 ** round(np.log2(large)), dtype=BF16)
        x[:, 1] = small
        assert_same_sums(x.to(device), "mxfp8")


@on("", [(100,)])
def test_a_given_amax_that_clips_or_flushes(device):
    x = hard_tensor("outliers", (20, 64), BF16, 4).to(device)
    for amax in (0.0, 1e-42, 1e-30, 1e-20, 0.37, 1e4, 1e30, 3e38):
        assert_same_sums(x, "nvfp4", amax=amax)


@on("", [(90,)])
def test_zeros_and_empty_shapes(device):
    for shape in ((4, 64), (1, 1), (0, 32), (32, 0), ()):
        assert_same_sums(torch.zeros(shape, dtype=BF16, device=device), "mxfp8")


def test_ordinary_values_take_one_pass_and_nan_a_second(executor):
    driver = executor(90)
    for kind in (*ORDINARY, "nonfinite"):
        measure(hard_tensor(kind, (64, 128), BF16, 5), "mxfp8", backend="triton")
    assert [launch.spec.walk for launch in driver.launches] == [*["along"] * 5, "strided"]


def assert_same_values(x):
    actual, expected = TritonBackend(x.device).describe(x), ReferenceBackend().describe(x.cpu())
    found, wanted = asdict(actual), asdict(expected)
    moments, spread = wanted.pop("moments"), expected.moments
    assert found.pop("moments") == {
        "count": x.numel(),
        "mean": pytest.approx(spread.mean, rel=1e-9, abs=1e-12 * expected.amax),
        "m2": pytest.approx(moments["m2"], rel=1e-9, abs=0),
        "m3": pytest.approx(moments["m3"], rel=1e-9, abs=1e-9 * spread.m2 * expected.amax),
        "m4": pytest.approx(moments["m4"], rel=1e-9, abs=0),
    }
    assert found == {**wanted, "l1": pytest.approx(expected.l1, rel=1e-9, abs=0)}
    recipe = Recipe(parse_format("nvfp4"))
    assert TritonBackend(x.device).amax(x, recipe).tolist() == [expected.amax]


@on(
    "dtype strides shape",
    [
        *((target, BF16, "dense", (70, 144)) for target in TARGETS),
        (90, FP32, "transposed", (144, 70)),
        (120, FP16, "gaps", (131, 19)),
    ],
)
def test_describe_and_amax(device, dtype, strides, shape):
    for kind in KINDS:
        assert_same_values(restrided(hard_tensor(kind, shape, dtype, 6), strides, device))


@on("", [(90,)])
def test_describe_loses_nothing_to_an_offset_or_a_leading_outlier(device):
    x = gaussian(96, 144).to(device)
    assert_same_values(x + 1e6)
    assert_same_values(x.abs() + 1)
    assert_same_values(-x.abs() - 1)
    assert_same_values(torch.full_like(x, 0.1))
    for first in (1e20, torch.nan):
        x[0, 0] = first
        assert_same_values(x)


@on("fmt", [(90, fmt) for fmt in ("nvfp4:rht:sr", "nvfp4:rowscaled", "fp8", "fp8:128x128")])
@pytest.mark.parametrize("columnwise", [False, True])
def test_the_reference_takes_a_large_band_in_parts(device, fmt, columnwise, monkeypatch):
    x = hard_tensor("outliers", (272, 288), BF16, 7)
    how = {"columnwise": columnwise, "seed": 3}
    expected = measure_blocks(x, fmt, backend="reference", **how)
    whole = measure(x, fmt, backend="reference", **how)
    monkeypatch.setattr(ReferenceBackend, "max_items", 128 * 288)
    sizes, quantize_part = [], codec.quantize
    monkeypatch.setattr(
        codec,
        "quantize",
        lambda part, *more: sizes.append(part.numel()) or quantize_part(part, *more),
    )
    assert_same_measurement(measure(x.to(device), fmt, backend="triton", **how), whole)
    actual = measure_blocks(x.to(device), fmt, backend="triton", **how)
    for name in ("scale_inv", "amax", "codes", "dequantized"):
        assert_same_bits(getattr(actual, name), getattr(expected, name), name)
    torch.testing.assert_close(actual.mse, expected.mse, rtol=1e-9, atol=0)
    assert 0 < max(sizes) <= 128 * 288


@on("", [(90,)])
@pytest.mark.parametrize("columnwise", [False, True])
def test_a_stored_tensor_is_read_in_parts_from_its_place_in_the_whole(
    device, columnwise, monkeypatch
):
    x = gaussian(640, 640)
    data, scale_inv, _ = quantize(x * 1.1, "fp8:1x128", columnwise=columnwise, backend="reference")
    codes, scales = data.view(torch.uint8).numpy(), scale_inv.numpy()

    def source(window):
        rows, cols = window[::-1] if columnwise else window
        part = codes[rows, cols]
        return StoredMatrix(part, part.shape[1], scales[rows, cols.start // 128 : cols.stop // 128])

    window = slice(128, 512), slice(256, 640)
    recipe = Recipe(parse_format("fp8:1x128"), columnwise, source=source).for_window(*window)
    reference, backend = ReferenceBackend(), TritonBackend(device)
    expected = reference.decode(recipe), summarize(reference.measure(x[window], recipe))
    monkeypatch.setattr(ReferenceBackend, "max_items", 128 * 384)
    assert_same_bits(backend.decode(recipe), expected[0])
    assert_same_measurement(summarize(backend.measure(x[window].to(device), recipe)), expected[1])
