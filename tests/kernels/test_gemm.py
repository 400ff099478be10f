"""The results of `quantize` are what torch's scaled GEMMs take, as docs/api.md shows."""

import re

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import to_dtype
from torchao.prototype.mx_formats.utils import from_blocked

from fpq_kernels import fake_quantize, quantize
from support.cli import ROOT
from support.tensors import gaussian

X, W = gaussian(128, 256, dtype=torch.bfloat16), gaussian(256, 256, seed=1, dtype=torch.bfloat16)
FP4 = torch.float4_e2m1fn_x2


def product(x, w, fmt):
    return fake_quantize(x.float(), fmt) @ fake_quantize(w.float(), fmt).T


def assert_close(actual, expected):
    assert (actual.float() - expected).norm() < 4e-3 * expected.norm()


@pytest.mark.parametrize("fmt", ["fp8", "fp8:row"])
def test_the_cpu_multiplies_fp8_in_both_orientations(fmt):
    for columnwise in (False, True):
        x, w = (t.T.contiguous() if columnwise else t for t in (X, W))
        (a, scale_a, _), (b, scale_b, _) = (quantize(t, fmt, columnwise=columnwise) for t in (x, w))
        y = torch._scaled_mm(a, b.T, scale_a, scale_b.t(), out_dtype=torch.float32)
        assert_close(y, product(X, W, fmt))


def test_hoppers_block_scales_pass_the_checks_of_torch():
    a, scale_a, _ = quantize(X.to("meta"), "fp8:1x128", scale_layout="padded")
    b, scale_b, _ = quantize(W.to("meta"), "fp8:128x128")
    assert torch._scaled_mm(a, b.T, scale_a.T, scale_b.T, out_dtype=X.dtype).shape == (128, 256)


def decoded(data, swizzled):
    """As a Blackwell GEMM reads an operand, by torchao's own routines."""
    rows, is_fp4 = len(data), data.dtype is FP4
    scales = from_blocked(swizzled.view(torch.uint8), rows, swizzled.numel() // rows)
    if not is_fp4:
        return to_dtype(data, scales.view(swizzled.dtype), data.dtype, 32, torch.float32)
    ones = torch.ones(scales.shape).to(torch.float8_e8m0fnu)
    values = to_dtype(data.view(torch.uint8), ones, FP4, 16, torch.float32)
    return values * scales.view(swizzled.dtype).float().repeat_interleave(16, 1)


@pytest.fixture
def manual():
    """The functions in the manual's example."""
    text = (ROOT / "docs" / "api.md").read_text()
    (example,) = (b for b in re.findall(r"```python\n(.*?)```", text, re.S) if "_scaled_mm" in b)
    exec(example, names := {})
    return names


def test_the_manuals_nvfp4_linear_gives_the_product(manual, monkeypatch):
    real = torch._scaled_mm

    def blackwell(*operands, out_dtype):
        real(*(operand.to("meta") for operand in operands), out_dtype=out_dtype)
        a, b, scale_a, scale_b = operands
        return decoded(a, scale_a) @ decoded(b.T, scale_b).T

    monkeypatch.setattr(torch, "_scaled_mm", blackwell)
    assert_close(manual["nvfp4_linear"](X, W), product(X, W, "nvfp4"))


def test_the_manuals_grouped_gemm_gives_each_experts_product(manual, monkeypatch):
    real = torch._scaled_grouped_mm

    def blackwell(*operands, offs, out_dtype):
        real(*(t.to("meta") for t in operands), offs=offs.to("meta"), out_dtype=out_dtype)
        a, b, scale_a, scale_b = operands
        products = []
        # No group here has more than 128 rows, so each has one tile of scales.
        for n, rows in enumerate(a.view(torch.uint8).tensor_split(offs[:-1].tolist())):
            padded = torch.nn.functional.pad(rows, (0, 0, 0, 128 - len(rows))).view(a.dtype)
            x = decoded(padded, scale_a[128 * n : 128 * n + 128].flatten())[: len(rows)]
            products.append(x @ decoded(b[n].T, scale_b[n]).T)
        return torch.cat(products)

    monkeypatch.setattr(torch, "_scaled_grouped_mm", blackwell)
    ends, w = torch.tensor([32, 128], dtype=torch.int32), torch.stack([W, W.T * 8])
    expected = torch.cat([product(X[:32], w[0], "mxfp8"), product(X[32:], w[1], "mxfp8")])
    assert_close(manual["mxfp8_experts"](X, w, ends), expected)
