"""`measure` with no format reads the quantized tensors of torchao and Transformer Engine."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

from fpq_kernels import measure, measure_blocks, quantize
from support import oracle, quantized
from support.tensors import gaussian

X = gaussian(160, 96, dtype=torch.bfloat16)
WIDE = gaussian(256, 384, dtype=torch.bfloat16)
EXPERTS = gaussian(3, 128, 64, dtype=torch.bfloat16) * torch.tensor([1, 8, 64]).view(3, 1, 1)
BACKENDS = pytest.mark.parametrize("backend", ["cpu", "reference"])


def nvfp4(x, swizzled=False):
    amax = x.abs().amax((-2, -1), keepdim=x.dim() == 3)
    scale = per_tensor_amax_to_scale(amax)
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=swizzled)


#: An original, how torchao quantizes it, and how many blocks that makes.
TORCHAO = {
    "mxfp8": (X, lambda x: MXTensor.to_mx(x, torch.float8_e4m3fn), 480),
    "mxfp6": (X, lambda x: MXTensor.to_mx(x, "fp6_e3m2"), 480),
    "mxfp4 swizzled": (
        X,
        lambda x: MXTensor.to_mx(x, torch.float4_e2m1fn_x2, is_swizzled_scales=True),
        480,
    ),
    "mxfp8 transposed": (X.T, lambda x: MXTensor.to_mx(x.T, torch.float8_e5m2).t(), 480),
    "nvfp4 one level": (X, NVFP4Tensor.to_nvfp4, 960),
    "nvfp4 swizzled, transposed": (X.T, lambda x: nvfp4(x.T, True).t(), 960),
    "nvfp4 experts": (EXPERTS, nvfp4, 1536),
    "fp8": (X, lambda x: Float8Tensor.from_hp(x, granularity=PerTensor()), 1),
    "fp8 rows": (X, lambda x: Float8Tensor.from_hp(x, granularity=PerRow()), 160),
    "fp8 columns": (X, lambda x: Float8Tensor.from_hp(x, granularity=PerRow(0)), 96),
    "fp8 experts": (EXPERTS, lambda x: Float8Tensor.from_hp(x, granularity=PerRow()), 384),
    "fp8 1x128": (WIDE, lambda x: Float8Tensor.from_hp(x, granularity=PerBlock([1, 128])), 768),
    "fp8 tiles": (WIDE, lambda x: Float8Tensor.from_hp(x, granularity=PerBlock([128, 128])), 6),
}


@BACKENDS
@pytest.mark.parametrize("kind", TORCHAO)
def test_torchao_tensors_have_the_error_of_their_own_decoding(backend, kind):
    original, build, blocks = TORCHAO[kind]
    x = build(original)
    values = x.dequantize(torch.float32)
    found = measure(x, original=original, backend=backend)
    assert found.sqnr_db == pytest.approx(oracle.sqnr_db(original.float(), values), abs=1e-4)
    assert (found.numel, found.block_count, found.zero_blocks) == (original.numel(), blocks, 0)

    alone = measure(torch.nn.Parameter(x, requires_grad=False), backend=backend)
    assert (alone.sqnr_db, alone.mse, alone.underflow_pct) == (None, None, None)
    assert (alone.numel, alone.scale_histogram) == (found.numel, found.scale_histogram)
    assert alone.amax == pytest.approx(values.abs().max().item())
    assert (alone + found).mse is None


def test_the_padding_of_swizzled_scales_is_no_scale():
    scales = nvfp4(X).get_hp_scales().double()
    found = measure(nvfp4(X, swizzled=True))
    assert (found.scale_inv_min, found.scale_inv_mean) == pytest.approx(
        (scales.min().item(), scales.mean().item())
    )
    assert found.global_scale_inv == pytest.approx(X.abs().max().item() / 2688)


@BACKENDS
@pytest.mark.parametrize("kind", quantized.TRANSFORMER_ENGINE)
def test_transformer_engine_tensors_decode_as_its_source_says(backend, kind):
    x, values, scales = quantized.TRANSFORMER_ENGINE[kind]()
    original = torch.from_numpy(values * 1.1).float()
    found = measure(x, original=original, backend=backend)
    assert found.sqnr_db == pytest.approx(oracle.sqnr_db(original, values), abs=1e-4)
    for figures in (found, measure(x, backend=backend)):
        assert (figures.numel, figures.block_count) == (values.size, scales.size)
        assert (figures.scale_inv_min, figures.scale_inv_max, figures.scale_inv_mean) == (
            pytest.approx((scales.min(), scales.max(), np.mean(scales, dtype=float)))
        )


def test_the_original_of_a_transposed_copy_may_have_leading_axes():
    x, values, _ = quantized.nvfp4(columnwise=True)
    original = torch.from_numpy(values * 1.1).float().reshape(2, 48, -1)
    assert measure(x, original=original).sqnr_db == pytest.approx(20 * np.log10(11), abs=1e-4)


def test_columnwise_picks_a_copy_of_a_hybrid():
    (rowwise, _, row_scales), (columnwise, _, scales) = quantized.mxfp8(), quantized.nvfp4(True)
    x = SimpleNamespace(_rowwise_storage=rowwise, _columnwise_storage=columnwise)
    assert measure(x).block_count == row_scales.size
    assert measure(x, columnwise=True).block_count == scales.size


def changed(x, **attributes):
    return SimpleNamespace(**vars(x) | attributes)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: measure(X), TypeError, "give a format"),
        (lambda: quantize(nvfp4(X), "nvfp4"), TypeError, "with no format"),
        (lambda: measure(X, "nvfp4", original=X), ValueError, "takes no format"),
        (lambda: measure(nvfp4(X), amax=1.0), ValueError, "need a format"),
        (lambda: measure(nvfp4(X), original=X.T), ValueError, r"shape \[96, 160\]"),
        (lambda: measure(nvfp4(X), original=X.double()), TypeError, "not torch.float64"),
        (lambda: measure(nvfp4(X), columnwise=True), ValueError, "no columnwise"),
        (lambda: measure(MXTensor.to_mx(X, torch.float8_e4m3fn, 8)), ValueError, "blocks of 8"),
        (lambda: measure(changed(quantized.nvfp4()[0], _amax_rowwise=None)), ValueError, "amax"),
        (
            lambda: measure(changed(quantized.mxfp8()[0], _rowwise_scale_inv=torch.ones(9).byte())),
            ValueError,
            r"scales of this SimpleNamespace have shape \[9\]",
        ),
    ],
)
def test_what_cannot_be_measured_is_named(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


@pytest.mark.exhaustive
def test_neither_library_is_imported():
    script = """
import sys, types, torch, fpq_kernels
data, scale, _ = fpq_kernels.quantize(torch.ones(4, 32), "fp8:row")
x = types.SimpleNamespace(qdata=data, scale=scale, block_size=[1, 32])
assert fpq_kernels.measure(x).block_count == 4
assert not {"torchao", "transformer_engine"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("shape", [(32, 64), (3, 32, 64)])
def test_the_blocks_of_a_stored_tensor_are_its_own(backend, shape):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    theirs = MXTensor.to_mx(x, torch.float8_e4m3fn)
    blocks, values = measure_blocks(theirs, original=x, backend=backend), theirs.dequantize(x.dtype)
    assert torch.equal(blocks.scale_code.flatten(), theirs.scale.view(torch.uint8).flatten())
    assert torch.equal(blocks.codes.flatten(), theirs.qdata.view(torch.uint8).flatten())
    assert torch.equal(blocks.dequantized.view(shape), values)
    expected = (values - x).double().square().view(-1, 2, 32).mean(2)
    torch.testing.assert_close(blocks.mse, expected, rtol=1e-5, atol=0)
    assert blocks.span(3) == (slice(1, 2), slice(32, 64))
    assert measure_blocks(theirs, backend=backend).mse.isnan().all()
