"""Element casts against ml_dtypes, on every bf16 value and every code."""

import ml_dtypes
import numpy as np
import pytest
import torch

from fpq_kernels import dequantize, quantize
from fpq_kernels.formats import parse_format
from fpq_kernels.reference import casts
from support.tensors import assert_same_bits, raw

TYPES = {
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "mxfp8:e5m2": ml_dtypes.float8_e5m2,
    "mxfp6": ml_dtypes.float6_e2m3fn,
    "mxfp6:e3m2": ml_dtypes.float6_e3m2fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
}
EVERY_16_BITS = torch.arange(-(2**15), 2**15).short()


def codes_of(values, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    return torch.from_numpy(np.clip(values.float().numpy(), -limit, limit).astype(dtype).view("u1"))


@pytest.mark.parametrize("fmt", TYPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_under_a_scale_of_one(backend, fmt, dtype):
    info = ml_dtypes.finfo(TYPES[fmt])
    x = EVERY_16_BITS.view(dtype)
    x = x[x.float().abs() < 2.0**info.maxexp]
    blocks = torch.stack([x, torch.full_like(x, float(info.max))], dim=1)
    data, scale, _ = quantize(blocks, f"{fmt}:floor", backend=backend)
    assert (raw(scale) == 127).all()
    assert_same_bits(raw(data)[:, 0] & (2**info.bits - 1), codes_of(x, TYPES[fmt]))


@pytest.mark.parametrize(("fmt", "like"), [("fp8", "mxfp8"), ("fp8:e5m2", "mxfp8:e5m2")])
def test_every_bf16_value_saturates_in_fp8(backend, fmt, like):
    x = EVERY_16_BITS.view(torch.bfloat16)
    largest = float(ml_dtypes.finfo(TYPES[like]).max)
    data, scale, _ = quantize(x, fmt, amax=largest, backend=backend)
    assert scale.item() == 1
    assert_same_bits(raw(data)[~x.isnan()], codes_of(x[~x.isnan()], TYPES[like]))
    assert data.float()[x.isnan()].isnan().all()


def test_every_bf16_value_saturates_in_nvfp4(backend):
    x = EVERY_16_BITS.view(torch.bfloat16)
    x = x[~x.isnan()] * 2.0**-10
    # This amax makes every block's scale 448, and so its multiplier exactly 1.
    pairs = torch.stack([x * 2.0**10, torch.full_like(x, 6.0)], dim=1)
    data, _, _ = quantize(pairs, "nvfp4", amax=6.0, backend=backend)
    assert_same_bits(data[:, 0] & 0xF, codes_of(pairs[:, 0], ml_dtypes.float4_e2m1fn))


@pytest.mark.parametrize("fmt", TYPES)
def test_the_reference_cast_takes_every_bf16_value(fmt):
    x = EVERY_16_BITS.view(torch.bfloat16).float()
    x = x[~x.isnan()]
    element = parse_format(fmt).element
    assert_same_bits(casts.encode(element, casts.round_to(element, x)), codes_of(x, TYPES[fmt]))


@pytest.mark.parametrize("fmt", TYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_code_decodes_under_every_scale(backend, fmt, dtype):
    codes = np.arange(2 ** ml_dtypes.finfo(TYPES[fmt]).bits, dtype="u1").repeat(32)
    data = codes[0::2] | codes[1::2] << 4 if fmt == "mxfp4" else codes
    scales = np.arange(256, dtype="u1")[:, None]
    with np.errstate(all="ignore"):
        expected = codes.view(TYPES[fmt]).astype("f4") * scales.view(
            ml_dtypes.float8_e8m0fnu
        ).astype("f4")
    actual = dequantize(
        torch.from_numpy(data).expand(256, -1),
        torch.from_numpy(scales).expand(256, len(codes) // 32),
        None,
        fmt,
        dtype=dtype,
        backend=backend,
    )
    assert_same_bits(actual, torch.from_numpy(expected).to(dtype))
