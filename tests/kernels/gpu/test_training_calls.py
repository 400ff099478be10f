"""`quantize_both`, `fake_quantize` and `groups=` give the reference's bytes."""

from itertools import cycle

import pytest
import torch

from fpq_kernels import dequantize
from gpu.agreement import assert_same_sums
from support.grouping import decoded_groups

pytest.importorskip("triton", reason="triton is not installed")

from fpq_kernels import fake_quantize, quantize, quantize_both
from fpq_kernels.formats import parse_format
from gpu.agreement import dirty, restrided
from gpu.chips import LISTED, on
from support.grouping import assert_holds_each_group
from support.tensors import KINDS, assert_same_bits, gaussian, hard_tensor

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def layouts(*formats):
    one_byte = all(parse_format(fmt).scale_bytes == 1 for fmt in formats)
    return cycle(("compact", "padded", "swizzled")[: 3 if one_byte else 2])


@on(
    "fmt other dtype strides shape",
    [(90, "nvfp4", "nvfp4:rht:sr", BF16, "dense", (144, 160))],
    exhaustive=[
        (100, "mxfp8", "fp8:128x128", FP16, "dense", (131, 147)),
        (80, "mxfp8", "mxfp8", BF16, "dense", (288, 160)),
        (89, "fp8:1x128", "fp8:row", FP32, "transposed", (150, 260)),
        (120, "nvfp4:rowscaled", "nvfp4:4over6:1x32:rowscaled", BF16, "window", (70, 144)),
        (90, "fp8:128x128", "fp8", BF16, "gaps", (20, 130)),
    ],
)
def test_quantize_both(device, fmt, other, dtype, strides, shape):
    for kind, layout in zip(KINDS, layouts(fmt, other), strict=False):
        x = restrided(hard_tensor(kind, shape, dtype, 1), strides, device)
        how = {"columnwise_format": other, "scale_layout": layout, "seed": 9}
        expected = quantize_both(x.cpu(), fmt, backend="reference", **how)
        out = [dirty(results, device) for results in expected]
        actual = quantize_both(x, fmt, out=out, backend="triton", **how)
        for a, b in zip(actual[0] + actual[1], expected[0] + expected[1], strict=True):
            assert_same_bits(a, b, f"{kind} {layout}")


@on(
    "fmt columnwise",
    [(90, "nvfp4", False)],
    exhaustive=[(100, "mxfp8", True), (80, "nvfp4:rht:sr", True), (89, "fp8:row", False), *LISTED],
)
def test_fake_quantize(device, fmt, columnwise):
    for kind in KINDS:
        x = hard_tensor(kind, (3, 50, 152), BF16, 2)
        amax = 0.37 if parse_format(fmt).has_tensor_scale and kind == "gauss" else None
        how = {"columnwise": columnwise, "amax": amax, "seed": 4}
        actual = fake_quantize(x.to(device), fmt, backend="triton", **how)
        assert_same_bits(actual, fake_quantize(x, fmt, backend="reference", **how), kind)


@on(
    "fmt strides",
    [(90, "mxfp8", "dense")],
    exhaustive=[
        (100, "nvfp4:2d:rht:sr", "dense"),
        (90, "nvfp4:rowscaled", "transposed"),
        (80, "mxfp4", "gaps"),
        *((89, fmt, "dense") for fmt in ("fp8", "fp8:row", "fp8:1x128", "fp8:128x128", "mxfp8:2d")),
    ],
)
def test_groups_in_both_orientations(device, fmt, strides):
    x = restrided(hard_tensor("rows", (300, 144), BF16, 3), strides, device)
    cuts = [(0, 130, 130, 166, 300, 300), (32, 291, 291), (300,), (0, 0), (256, 258), (2,) * 140]
    for ends, layout in zip(cuts, layouts(fmt), strict=False):
        how = {"scale_layout": layout, "seed": 1}
        groups = torch.tensor(ends, dtype=torch.int32)
        shapes = quantize_both(x.cpu(), fmt, groups=groups, backend="cpu", **how)
        out = [dirty(results, device) for results in shapes]
        quantize_both(x, fmt, groups=groups.to(device), out=out, backend="triton", **how)
        for columnwise, results in enumerate(out):
            on_cpu = [tensor.cpu() for tensor in results]
            assert_holds_each_group(on_cpu, x.cpu(), fmt, ends, columnwise=columnwise, **how)
            read = {"columnwise": columnwise, "scale_layout": layout, "shape": x.shape}
            found = dequantize(
                *results, fmt, dtype=BF16, groups=groups.to(device), backend="triton", **read
            )
            assert_same_bits(
                found, decoded_groups(x.cpu(), fmt, ends, columnwise=columnwise, seed=1)
            )


@on("", [(90,)])
def test_groups_of_any_size_with_a_given_amax_or_no_rows(device):
    x, amax = gaussian(70, 64, dtype=BF16), torch.tensor([1.0, 2.0, 3.0])
    for rows, ends in ((70, (3, 3, 69)), (0, (0, 0, 0))):
        groups = torch.tensor(ends, dtype=torch.int32, device=device)
        results = quantize(x[:rows].to(device), "nvfp4", groups=groups, amax=amax, backend="triton")
        assert_holds_each_group([t.cpu() for t in results], x[:rows], "nvfp4", ends, amax=amax)


@on("", [(90,)])
@pytest.mark.parametrize(
    "ends",
    [
        (64, 32),
        pytest.param((-1, 70), marks=pytest.mark.exhaustive),
        pytest.param((32, 71), marks=pytest.mark.exhaustive),
        pytest.param((3, 70), marks=pytest.mark.exhaustive),
        pytest.param((2**31 - 1, -(2**31)), marks=pytest.mark.exhaustive),
    ],
)
def test_impossible_groups_touch_no_other_memory_and_make_every_amax_nan(device, ends):
    x, groups = gaussian(70, 64, dtype=BF16), torch.tensor(ends, dtype=torch.int32, device=device)
    for _, scales, amax in quantize_both(x.to(device), "nvfp4", groups=groups, backend="triton"):
        assert amax.isnan().all()
        assert not scales.view(torch.uint8).any()
    how = {"columnwise": True, "groups": groups, "backend": "triton"}
    assert fake_quantize(x.to(device), "nvfp4", **how).isnan().any(1).all()


@on(
    "fmt",
    [(90, "mxfp8:rht:sr")],
    exhaustive=[
        (80, "mxfp8:e5m2:2d:sr"),
        (100, "mxfp4:rht:sr"),
        (89, "mxfp6:sr"),
        (90, "nvfp4:sr:ue5m3"),
    ],
)
def test_a_seed_in_a_tensor_is_read_on_the_device(device, fmt):
    seed = torch.tensor(-77, device=device)
    for kind in KINDS:
        x = hard_tensor(kind, (40, 152), BF16, 2)
        found = quantize(x.to(device), fmt, seed=seed.add_(20), backend="triton")
        expected = quantize(x, fmt, seed=int(seed), backend="reference")
        for a, b in zip(found, expected, strict=True):
            assert_same_bits(a, b, kind)
        assert_same_sums(x.to(device), fmt)
