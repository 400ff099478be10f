"""NVFP4 with UE5M3 scales."""

import numpy as np
import pytest
import torch

from fpq_kernels import dequantize, measure, quantize
from support.tensors import gaussian

#: Five bits of exponent with a bias of 15, three of mantissa, no sign, and 255 for NaN.
VALUES = np.array(
    [(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 18) for e in range(32) for m in range(8)]
)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
X = gaussian(64, 64) * 2.0 ** -torch.arange(0, 32, 0.5)[:, None]


def test_each_block_has_the_nearest_scale_and_each_value_the_nearest_code(backend):
    data, scales, amax = quantize(X, "nvfp4:ue5m3", backend=backend)
    blocks, unit = X.double().numpy().reshape(-1, 16), float(amax) / (6 * 114688)
    codes = abs(abs(blocks).max(1, keepdims=True) / 6 / unit - VALUES[:255]).argmin(1)
    assert (scales.dtype, scales.flatten().tolist()) == (torch.uint8, codes.tolist())
    grid = VALUES[codes, None, None] * unit * E2M1
    nearest = np.take_along_axis(grid[:, 0], abs(abs(blocks)[..., None] - grid).argmin(2), 1)
    found = dequantize(data, scales, amax, "nvfp4:ue5m3", backend=backend).numpy()
    np.testing.assert_allclose(found.reshape(-1, 16), nearest * np.sign(blocks), rtol=1e-6)


def test_it_keeps_the_blocks_that_e4m3_scales_flush(backend):
    wide, usual = (measure(X, fmt, backend=backend) for fmt in ("nvfp4:ue5m3", "nvfp4"))
    assert (wide.flushed_blocks, usual.flushed_blocks > 90) == (0, True)
    assert wide.global_scale_inv == pytest.approx(float(X.abs().max()) / (6 * 114688))
