"""The kernels for bf16 in the common formats give the reference's bytes and figures."""

from functools import cache

import pytest
import torch

from fpq_kernels import dequantize, fake_quantize, measure, quantize, quantize_both
from support.tensors import assert_same_bits, assert_same_measurement, gaussian, hard_tensor

FORMATS = (
    "mxfp8",
    "mxfp8:floor",
    "mxfp8:e5m2:even",
    "mxfp6:e3m2:ceil",
    "mxfp6:floor",
    "mxfp4",
    "mxfp4:floor",
    "nvfp4",
    *("nvfp4:2d", "nvfp4:sr", "nvfp4:rht", "nvfp4:2d:rht:sr", "nvfp4:ue5m3"),
    *("mxfp8:2d", "mxfp8:e5m2:sr", "mxfp6:floor:rht:sr", "mxfp4:rht:sr"),
    *("fp8:1x128", "fp8:e5m2:pow2:128x128"),
)
LAYOUTS = ("compact", "padded", "swizzled")
FINITE = 0x7F80


def from_bits(sizes):
    """The bf16 values with these magnitude bits, every third one negative."""
    signs = torch.arange(sizes.numel()).reshape(sizes.shape) % 3 == 0
    return (sizes - 0x8000 * signs).short().view(torch.bfloat16)


def every_value():
    """Each finite magnitude, among its neighbours."""
    return from_bits(torch.arange(FINITE).reshape(-1, 128).repeat(2, 1))


def under_amax(amaxes, depth):
    """For each amax, the `depth` magnitudes below it, in runs of 16 that each start with it."""
    below = torch.arange(depth - depth % 120).reshape(-1, 15)
    runs = torch.cat([torch.zeros(len(below), 1, dtype=torch.int64), below], dim=1)
    return from_bits((torch.tensor(amaxes)[:, None, None] - runs).clamp(min=0).reshape(-1, 128))


def gradients():
    """Heavy tails, zeros of both signs, and faint rows."""
    x = gaussian(96, 640) * (3 * gaussian(96, 640, seed=1)).exp()
    x[::5] *= 1e-30
    x[7] *= 0
    x[:, ::3] *= 0
    return x.bfloat16()


def with_one(value):
    x = gaussian(64, 512, dtype=torch.bfloat16)
    x[40, 300] = value
    return x


CASES = {
    "every value": every_value,
    "every value below 2^100": lambda: every_value().clamp(-(2.0**99), 2.0**99),
    # 0x43E0 is 448, and the scale rules change at the mantissas around it.
    "every code and tie": lambda: under_amax(
        [0x4380, 0x43C0, 0x43E0, 0x43E1, 0x43E9, 0x43FF], 4800
    ),
    "every scale": lambda: under_amax(range(0x3600, 0x4040, 5), 120 * 5)[::3],
    "near zero": lambda: under_amax(range(1, 0x1300, 61), 120 * 5),
    "near the largest": lambda: under_amax([0x7F7F, 0x7F60, 0x7F00], 2880),
    "only faint errors": lambda: torch.eye(64, 128).bfloat16() + 1e-30,
    "gradients": gradients,
    "faint": lambda: gaussian(64, 512, dtype=torch.bfloat16) * 2.0**-70,
    "zeros": lambda: torch.zeros(64, 64, dtype=torch.bfloat16),
    "one NaN": lambda: with_one(torch.nan),
    "one Inf": lambda: with_one(-torch.inf),
}


def results(x, fmt, backend, layout="compact", **how):
    how["seed"], layout = 5, "padded" if fmt.startswith("fp8") and layout == "swizzled" else layout
    stored = quantize(x, fmt, scale_layout=layout, backend=backend, **how)
    if backend == "cpu":
        decoded = fake_quantize(x, fmt, backend=backend, **how)
    else:
        read = {"columnwise": how["columnwise"], "scale_layout": layout, "shape": x.shape}
        decoded = dequantize(*stored, fmt, dtype=x.dtype, backend=backend, **read)
    return (*stored, decoded), measure(x, fmt, backend=backend, **how)


@cache
def expected(make, fmt, **how):
    """The reference's results, which every instruction set shares."""
    x = make()
    return x, *results(x, fmt, "reference", **how)


def assert_agreement(make, fmt, **how):
    x, tensors, measurement = expected(make, fmt, **how)
    actual, measured = results(x, fmt, "cpu", **how)
    for name, a, b in zip(("data", "scales", "amax", "decoded"), actual, tensors, strict=True):
        assert_same_bits(a, b, f"{fmt} {how} {name}")
    assert_same_measurement(measured, measurement)


ACROSS = {name: lambda make=make: make().T.contiguous() for name, make in CASES.items()}


@pytest.mark.parametrize("case", CASES)
def test_hard_values_in_both_orientations(isa, case):
    for fmt in FORMATS:
        assert_agreement(CASES[case], fmt, columnwise=False)
        assert_agreement(ACROSS[case], fmt, columnwise=True)


@pytest.mark.parametrize("amax", [0.0, 2.0**-90, 0.3, 2.5, 2688.0, 1e6, 2.0**100])
def test_a_given_amax_may_clip_or_flush(isa, amax):
    for case in ("every code and tie", "every scale", "gradients"):
        assert_agreement(CASES[case], "nvfp4", columnwise=False, amax=amax)


def every_fp16():
    """Each finite value among its neighbours, and among strangers."""
    sizes = torch.arange(0x7C00)
    mixed = sizes[torch.randperm(len(sizes), generator=torch.Generator().manual_seed(0))]
    return from_bits(torch.cat([sizes, mixed]).reshape(-1, 128)).view(torch.float16)


FP16 = [every_fp16, lambda: every_fp16().T.contiguous(), lambda: with_one(torch.inf).half()]


@pytest.mark.parametrize("fmt", [fmt for fmt in FORMATS if fmt.startswith("mx")])
def test_fp16_rounds_once_though_it_passes_through_bf16(isa, fmt):
    for make in FP16:
        for columnwise in (False, True):
            assert_agreement(make, fmt, columnwise=columnwise)


def window(rows, cols, transposed=False):
    """A view with NaN all around it, which no kernel may read as a value."""
    room = torch.full((rows + 2, cols + 7), torch.nan, dtype=torch.bfloat16)
    view = room[1:-1, 3:-4].copy_(hard_tensor("outliers", (rows, cols), torch.bfloat16, 0))
    return view.T if transposed else view


RAGGED = [
    lambda: window(3, 2599),
    lambda: window(330, 201),
    lambda: window(97, 1100, transposed=True),
    lambda: window(300, 48).contiguous(),
    lambda: window(1500, 96).contiguous(),
]


@pytest.mark.parametrize(
    "fmt", ["mxfp8", "mxfp4", "nvfp4", "nvfp4:2d", "mxfp8:2d:sr", "nvfp4:rht:sr", "fp8:128x128"]
)
@pytest.mark.parametrize("columnwise", [False, True])
def test_ragged_edges_in_every_layout(isa, fmt, columnwise):
    for make in RAGGED:
        for layout in LAYOUTS:
            assert_agreement(make, fmt, columnwise=columnwise, layout=layout)


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4", "mxfp4:rht", "nvfp4:2d", "fp8:1x128"])
@pytest.mark.parametrize("transposed", [False, True])
def test_both_orientations_from_many_tasks_one_of_which_has_a_nan(isa, fmt, transposed):
    x = window(290, 1130, transposed)
    x[5, 5] = torch.nan
    how = {"scale_layout": "padded" if fmt.startswith("fp8") else "swizzled"}
    for columnwise, actual in enumerate(quantize_both(x, fmt, backend="cpu", **how)):
        wanted = quantize(x, fmt, columnwise=columnwise, backend="reference", **how)
        for a, b in zip(actual, wanted, strict=True):
            assert_same_bits(a, b)
