"""The scale search finds the best nearby scale, and every back end finds the same one."""

import ml_dtypes
import numpy as np
import pytest
import torch

from fpq_kernels import dequantize, quantize
from fpq_kernels.cpu import _native
from fpq_kernels.cpu.backend import CpuBackend
from fpq_kernels.formats import FormatError, parse_format
from fpq_kernels.internal import HostMatrix, Recipe, column_weights
from fpq_kernels.searching import search_quantize
from support.oracle import cast
from support.tensors import KINDS, assert_same_bits, hard_tensor

FORMATS = ("nvfp4:search", "mxfp4:search")


def weight_and_inputs(shape=(40, 96)):
    generator = torch.Generator().manual_seed(3)
    x = torch.randn(shape, generator=generator) * torch.rand(shape[0], 1, generator=generator)
    return x, torch.randn(shape[1], generator=generator).mul(2).exp()


def least_errors(x, weights, fmt):
    """Each block's least weighted error over the documented candidates, in fp64 and ml_dtypes."""
    width = 16 if fmt.startswith("nvfp4") else 32
    blocks = x.double().numpy().reshape(len(x), -1, width)
    top = np.abs(blocks).max(axis=2, keepdims=True)
    if width == 16:
        unit = top.max() / (6 * 256)
        usual = (top / 6 / unit).astype(ml_dtypes.float8_e4m3fn).view(np.uint8).astype(int)
        codes = (np.clip(usual + n, 1, 126).astype(np.uint8) for n in range(-3, 9))
        scales = [code.view(ml_dtypes.float8_e4m3fn).astype(float) * unit for code in codes]
    else:
        scales = [2 ** (np.ceil(np.log2(top / 6)) - n) for n in (0, 1)]
    factors = weights.double().numpy().reshape(-1, width)
    errors = [(cast(blocks / s, ml_dtypes.float4_e2m1fn) * s - blocks) ** 2 for s in scales]
    return np.min([(error * factors).sum(axis=2) for error in errors], axis=0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("fmt", [*FORMATS, "nvfp4", "mxfp4"])
def test_each_block_has_the_least_error_of_its_candidates(fmt, weighted):
    x, weights = weight_and_inputs()
    decoded = dequantize(*search_quantize(x, fmt, weights=weights if weighted else None), fmt)
    weights = weights if weighted else torch.ones_like(weights)
    expected = least_errors(x, weights, fmt)
    errors = ((decoded - x).double() ** 2 * weights).reshape(*expected.shape, -1).sum(2)
    np.testing.assert_allclose(errors, expected, rtol=1e-4)
    nearest = dequantize(*quantize(x, fmt[:5]), fmt[:5])
    assert errors.sum() < 0.97 * ((nearest - x) ** 2 * weights).sum()


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("fmt", FORMATS)
def test_the_weighted_kernel_gives_the_bytes_of_the_reference(fmt, isa):
    kernels, (_, weights) = CpuBackend(isa), weight_and_inputs((1, 301))
    weights[32:80] = 0
    recipe = Recipe(parse_format(fmt), weights=column_weights(weights.numpy()))
    for kind in KINDS:
        for dtype in (torch.bfloat16, torch.float32):
            x = hard_tensor(kind, (37, 301), dtype, 1)
            expected = search_quantize(x, fmt, weights=weights, backend="reference")
            for a, b in zip(search_quantize(x, fmt, weights=weights), expected, strict=True):
                assert_same_bits(a, b, kind)
            if x.isfinite().all():
                data, scales, _ = kernels.encode(kernels.from_tensor(x), recipe)
                assert data.tobytes() == expected[0].view(torch.uint8).numpy().tobytes(), kind
                assert scales.tobytes() == expected[1].view(torch.uint8).numpy().tobytes(), kind


def test_a_window_takes_the_weights_of_its_own_columns():
    x, weights = weight_and_inputs((8, 256))
    data, _, amax = search_quantize(x, "nvfp4:search", weights=weights)
    prepared = column_weights(weights.numpy())
    recipe = Recipe(parse_format("nvfp4:search"), amax=amax.numpy(), weights=prepared)
    window = slice(0, 8), slice(128, 256)
    part = CpuBackend().encode(HostMatrix(x.numpy(), "float32")[window], recipe.for_window(*window))
    assert np.array_equal(part[0], data.view(torch.uint8)[:, 64:])


def test_wider_elements_are_rounded_to_nearest():
    x, weights = weight_and_inputs()
    for a, b in zip(
        search_quantize(x, "mxfp8", weights=weights), quantize(x, "mxfp8"), strict=True
    ):
        assert_same_bits(a, b, "mxfp8")


def test_bad_weights_and_options_are_refused():
    x, weights = weight_and_inputs()
    with pytest.raises(ValueError, match="each of the 96 columns"):
        search_quantize(x, "nvfp4", weights=weights[1:])
    for bad in (-weights, weights / 0):
        with pytest.raises(ValueError, match="finite and not negative"):
            search_quantize(x, "nvfp4", weights=bad)
    with pytest.raises(FormatError, match="cannot go together"):
        search_quantize(x, "nvfp4:4over6")
