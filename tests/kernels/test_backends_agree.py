"""Seeded property tests: the C++ kernels give the reference's bytes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fpq_kernels import dequantize, measure, measure_blocks, quantize
from fpq_kernels.formats import parse_format
from support.tensors import (
    DTYPES,
    FORMATS,
    KINDS,
    assert_same_bits,
    assert_same_measurement,
    every_format,
    hard_tensor,
)

EDGES = [0, 1, 7, 8, 15, 16, 17, 31, 32, 33, 64, 127, 128, 129, 256, 257]
SIZES = st.one_of(st.sampled_from(EDGES), st.integers(1, 300))
SHAPES = st.one_of(
    st.tuples(SIZES, SIZES),
    st.tuples(SIZES, SIZES),
    st.lists(st.integers(0, 9), max_size=4).map(tuple),
)


def restrided(x, how):
    """The same values, laid out otherwise in memory."""
    if x.dim() < 2 or how == "dense":
        return x
    if how == "transposed":
        return x.mT.contiguous().mT
    if how == "repeated":
        return x[:1].expand(x.shape)
    step = 2 if how == "gaps" else 1
    room = x.new_full((*x.shape[:-1], x.shape[-1] * step + 3), torch.nan)
    return room[..., 1 : 1 + x.shape[-1] * step : step].copy_(x)


def assert_agreement(x, fmt, columnwise, layout="compact", amax=None, seed=0):
    if parse_format(fmt).scale_dtype == "float32" and layout == "swizzled":
        layout = "padded"
    if not parse_format(fmt).has_tensor_scale:
        amax = None
    how = {"columnwise": columnwise, "amax": amax, "seed": seed}
    fast, slow = (
        quantize(x, fmt, scale_layout=layout, backend=name, **how) for name in ("cpu", "reference")
    )
    for name, a, b in zip(("data", "scale_inv", "amax"), fast, slow, strict=True):
        assert a.dtype == b.dtype
        assert_same_bits(a, b, name)
    stored = {"columnwise": columnwise, "scale_layout": layout, "shape": x.shape, "dtype": x.dtype}
    assert_same_bits(
        dequantize(*fast, fmt, backend="cpu", **stored),
        dequantize(*fast, fmt, backend="reference", **stored),
        "dequantized",
    )
    assert_same_measurement(
        measure(x, fmt, backend="cpu", **how), measure(x, fmt, backend="reference", **how)
    )
    a, b = (measure_blocks(x, fmt, backend=name, **how) for name in ("cpu", "reference"))
    for name in ("scale_inv", "scale_code", "amax", "codes", "dequantized"):
        if getattr(b, name) is not None:
            assert_same_bits(getattr(a, name), getattr(b, name), f"blocks' {name}")
    torch.testing.assert_close(a.mse, b.mse, rtol=2e-6, atol=0)


@pytest.mark.parametrize("fmt", FORMATS)
@settings(max_examples=40)
@given(
    shape=SHAPES,
    kind=st.sampled_from(KINDS),
    dtype=st.sampled_from(DTYPES),
    strides=st.sampled_from(["dense", "dense", "transposed", "offset", "gaps", "repeated"]),
    columnwise=st.booleans(),
    layout=st.sampled_from(["compact", "padded", "swizzled"]),
    amax=st.sampled_from([None, None, None, 0.0, 1e-42, 0.37, 6.0, 3e38]),
    seed=st.integers(0, 2**64),
)
@pytest.mark.exhaustive
def test_any_shape_strides_and_values(
    isa, fmt, shape, kind, dtype, strides, columnwise, layout, amax, seed
):
    x = restrided(hard_tensor(kind, shape, dtype, seed % 1000), strides)
    assert_agreement(x, fmt, columnwise, layout, amax, seed)


@pytest.mark.parametrize("kind", KINDS)
def test_every_combination_of_options(isa, kind):
    for n, fmt in enumerate(every_format()):
        assert_agreement(hard_tensor(kind, (40, 150), DTYPES[n % 3], n), fmt, n % 2 == 1)


@pytest.mark.parametrize("fmt", ["mxfp8:2d", "nvfp4:rht:sr", "nvfp4:rowscaled", "fp8:row", "fp8"])
@pytest.mark.parametrize(
    ("shape", "strides"), [((1101, 603), "transposed"), ((19, 17003), "dense")]
)
@pytest.mark.parametrize("columnwise", [False, True])
def test_matrices_of_many_tasks(isa, fmt, shape, strides, columnwise):
    x = restrided(hard_tensor("outliers", shape, torch.bfloat16, 1), strides)
    assert_agreement(x, fmt, columnwise, "swizzled")


@pytest.mark.parametrize("fmt", ["mxfp8", "mxfp8:e5m2", "mxfp6", "mxfp4", "nvfp4", "nvfp4:rht"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_stored_bytes_decode_alike(isa, fmt, dtype):
    random = torch.Generator().manual_seed(0)
    data, scale, amax = quantize(torch.ones(512, 256), fmt)
    data, scale = (
        torch.randint(256, t.shape, generator=random, dtype=torch.uint8) for t in (data, scale)
    )
    assert_same_bits(
        dequantize(data, scale, amax, fmt, dtype=dtype, backend="cpu"),
        dequantize(data, scale, amax, fmt, dtype=dtype, backend="reference"),
    )
