"""`quantize` and `dequantize` give the reference's bytes."""

from itertools import cycle

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="triton is not installed")

from fpq_kernels import quantize
from fpq_kernels.formats import parse_format
from fpq_kernels.geometry import SCALE_LAYOUTS
from fpq_kernels.searching import search_quantize
from gpu.agreement import assert_same_bytes, assert_same_decoding, restrided
from gpu.chips import LISTED, TARGETS, on
from support.tensors import KINDS, assert_same_bits, gaussian, hard_tensor

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
MAIN = [(target, fmt) for target in TARGETS for fmt in ("mxfp8", "nvfp4")]


def assert_round_trip_agrees(x, fmt, **how):
    if how.get("scale_layout") == "swizzled" and parse_format(fmt).scale_bytes > 1:
        how["scale_layout"] = "padded"
    stored = assert_same_bytes(x, fmt, seed=2**63 + 11, **how)
    how.pop("amax", None)
    assert_same_decoding(stored, fmt, x.device, shape=x.shape, dtype=x.dtype, **how)


@on("fmt", [MAIN[0]], exhaustive=MAIN)
def test_hard_values_in_every_layout(device, fmt):
    for kind, layout in zip(KINDS, cycle(SCALE_LAYOUTS), strict=False):
        x = hard_tensor(kind, (70, 160), BF16, 1).to(device)
        assert_round_trip_agrees(x, fmt, scale_layout=layout)


@on("fmt", MAIN)
def test_every_bf16_value_beside_its_neighbours_and_beside_strangers(device, fmt):
    patterns = torch.arange(-(2**15), 2**15).short().view(BF16)
    strangers = patterns[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    x = torch.cat([patterns, strangers]).reshape(-1, 256)
    assert_same_bytes(x.to(device), fmt)


@on(
    "fmt dtype columnwise strides shape",
    [(90, "mxfp8", FP32, True, "dense", (176, 68))],
    exhaustive=[
        (89, "mxfp8:e5m2:floor", FP16, False, "window", (67, 144)),
        (100, "mxfp8:even", BF16, False, "transposed", (132, 48)),
        (120, "mxfp4", FP32, False, "dense", (3, 272)),
        (100, "nvfp4", BF16, True, "dense", (144, 68)),
        (90, "nvfp4:2d", FP32, False, "repeated", (70, 144)),
        (90, "mxfp8", FP32, False, "gaps", (19, 131)),
        (80, "mxfp8:floor", BF16, True, "dense", (131, 19)),
        (120, "nvfp4", BF16, True, "transposed", (133, 21)),
        (90, "nvfp4:2d:rht:sr", BF16, True, "dense", (139, 68)),
        (90, "fp8:pow2:128x128", BF16, False, "dense", (131, 264)),
        (80, "mxfp8:e5m2:ceil", BF16, True, "transposed", (48, 132)),
        (80, "mxfp4:even", FP16, True, "window", (144, 72)),
        (120, "nvfp4:2d", FP16, True, "dense", (144, 68)),
        (90, "nvfp4:2d", FP32, False, "dense", (21, 133)),
        (100, "mxfp4", FP16, True, "offset", (160, 32)),
        (100, "nvfp4:1x32:rht:sr", FP32, False, "dense", (70, 152)),
        (80, "nvfp4:4over6:mse:448:2d", BF16, True, "dense", (147, 68)),
        (90, "nvfp4:4over6:2d", FP16, False, "window", (70, 144)),
        (120, "nvfp4:4over6:1x32:rowscaled", FP32, True, "dense", (170, 66)),
        (89, "fp8:e5m2:row", FP16, True, "gaps", (131, 70)),
        (80, "fp8:1x128", FP32, True, "dense", (260, 70)),
        (100, "mxfp8:e5m2:even:2d", FP16, True, "offset", (150, 70)),
        (89, "mxfp6:e3m2:ceil", FP32, True, "dense", (150, 70)),
    ],
)
def test_any_orientation_strides_and_edges(device, fmt, dtype, columnwise, strides, shape):
    for kind, layout in zip(KINDS, cycle(SCALE_LAYOUTS), strict=False):
        x = restrided(hard_tensor(kind, shape, dtype, 2), strides, device)
        assert_round_trip_agrees(x, fmt, columnwise=columnwise, scale_layout=layout)


@on("fmt", [(90, "mxfp8")], exhaustive=[(90, "nvfp4:2d")])
def test_small_empty_and_many_dimensional_shapes(device, fmt):
    shapes = [(), (1,), (33,), (1, 1), (1, 256), (17, 1), (0, 32), (32, 0), (0,), (2, 3, 5, 32)]
    for shape, layout in zip(shapes * 2, cycle(SCALE_LAYOUTS), strict=False):
        assert_round_trip_agrees(gaussian(*shape).to(device), fmt, scale_layout=layout)
    for shape in [(), (33,), (1, 1), (17, 1), (0, 32), (2, 3, 5)]:
        assert_round_trip_agrees(gaussian(*shape).to(device), fmt, columnwise=True)
    assert_round_trip_agrees(gaussian(4, 6, 32).to(device).transpose(0, 1), fmt)


@on("", [(90,), (100,)])
def test_a_given_amax_fixes_the_tensor_scale(device):
    for shape in ((8, 64), (70, 160)):
        x = hard_tensor("rows", shape, BF16, 3).to(device)
        for amax in (0.0, 1e-42, 1e-30, 0.37, torch.tensor(6.0), 1e30, 3e38):
            assert_round_trip_agrees(x, "nvfp4", amax=amax)


@on("fmt", MAIN[2:])
def test_a_block_of_nothing_but_nan_or_inf(device, fmt):
    for fill in (torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0):
        x = gaussian(4, 64, dtype=BF16)
        x[1] = fill
        assert_round_trip_agrees(x.to(device), fmt, scale_layout="padded")
    assert_round_trip_agrees(torch.full((2, 64), torch.nan, dtype=BF16, device=device), fmt)


@on(
    "fmt dtype",
    [
        *((target, fmt, BF16) for target, fmt in MAIN),
        (80, "mxfp8:e5m2", FP32),
        (89, "mxfp8:e5m2", FP16),
        (120, "mxfp4", FP32),
    ],
)
def test_any_stored_bytes_decode_alike(device, fmt, dtype):
    random = torch.Generator().manual_seed(0)
    data, scale_inv, amax = quantize(torch.ones(256, 256), fmt, backend="reference")
    data, scale_inv = (
        torch.randint(256, t.shape, generator=random, dtype=torch.uint8) for t in (data, scale_inv)
    )
    assert_same_decoding((data, scale_inv, amax), fmt, device, dtype=dtype)


@on("", [(90,)])
def test_data_that_starts_at_an_odd_address(device):
    x = gaussian(32, 64)
    expected = quantize(x, "mxfp8", backend="reference")
    data = torch.zeros(x.numel() + 1, dtype=torch.uint8, device=device)[1:].view(x.shape)
    out = data.view(expected[0].dtype), *(t.to(device, copy=True) for t in expected[1:])
    quantize(x.to(device), "mxfp8", out=out, backend="triton")
    assert torch.equal(data.cpu(), expected[0].view(torch.uint8))
    assert_same_decoding(tuple(t.cpu() for t in out), "mxfp8", device)


@on("fmt columnwise", [LISTED[0]], exhaustive=LISTED)
def test_every_listed_format(device, fmt, columnwise):
    for kind, layout in zip(KINDS, cycle(SCALE_LAYOUTS), strict=False):
        x = hard_tensor(kind, (144, 160), BF16, 4).to(device)
        assert_round_trip_agrees(x, fmt, columnwise=columnwise, scale_layout=layout)


@pytest.mark.parametrize("full_range", [6 * 256, 6 * 448])
def test_4over6_may_divide_by_multiplying_in_fp64(full_range):
    """Every mantissa, where quotients are normal, and at each size where they are subnormal."""
    for exponent in (127, *range(13)):
        patterns = np.arange(exponent << 23, (exponent + 1) << 23, 1 if exponent > 12 else 3)
        x = patterns.astype(np.uint32).view(np.float32)
        product = (x.astype(np.float64) * (1 / full_range)).astype(np.float32)
        assert np.array_equal(product, x / np.float32(full_range))


@on(
    "fmt",
    [(90, "nvfp4:search")],
    [(100, "nvfp4:search"), *((t, "mxfp4:search") for t in (80, 120))],
)
def test_the_weighted_search_gives_the_bytes_of_the_reference(device, fmt):
    weights = gaussian(136, seed=5).mul(2).exp()
    for kind in KINDS:
        x = hard_tensor(kind, (20, 136), BF16, 1)
        expected = search_quantize(x, fmt, weights=weights, backend="reference")
        actual = search_quantize(x.to(device), fmt, weights=weights, backend="triton")
        for a, b in zip(actual, expected, strict=True):
            assert_same_bits(a, b, kind)
