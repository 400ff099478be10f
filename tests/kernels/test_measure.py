import math

import numpy as np
import pytest
import torch

from fpq_kernels import dequantize, measure, measure_blocks, quantize
from fpq_kernels.backend import select_backend
from fpq_kernels.cpu.backend import CpuBackend
from fpq_kernels.formats import parse_format
from fpq_kernels.host import HostMatrix
from fpq_kernels.measurement import summarize
from fpq_kernels.recipe import Recipe
from fpq_kernels.scan import Scan
from fpq_kernels.sums import Sums
from support import oracle
from support.tensors import FORMATS, assert_same_measurement, gaussian, hard_tensor, raw


def assert_metrics(measurement, expected):
    assert {key: getattr(measurement, key) for key in expected} == pytest.approx(
        expected, rel=2e-6, abs=0
    )


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("size", [1.0, 1e-30, 1e30])
@pytest.mark.parametrize("columnwise", [False, True])
def test_every_metric_matches_its_definition(backend, fmt, size, columnwise):
    x = hard_tensor("outliers", (50, 100), torch.float32, 3) * size
    x[4], x[:, 7], x[9] = 0, 0, x[9] * 1e-6
    expected = oracle.metrics([(x.T if columnwise else x).numpy()], fmt)
    assert_metrics(measure(x, fmt, columnwise=columnwise, backend=backend), expected)


def test_a_stale_amax_clips(backend):
    x = gaussian(40, 64)
    result = measure(x, "nvfp4", amax=1.5, backend=backend)
    assert_metrics(result, oracle.metrics([x.numpy()], "nvfp4", amax=1.5))
    assert result.overflow_pct == pytest.approx(100 * (x.abs() > 1.75).double().mean().item())
    assert result.amax == x.abs().max()
    assert result.global_scale_inv == pytest.approx(1.5 / 2688)


def test_a_tiny_error_beside_an_exact_value_is_not_lossless(backend):
    result = measure(torch.tensor([1.0, 2.0**-100]), "mxfp8", backend=backend)
    assert result.mse == 2.0**-201
    assert result.sqnr_db == pytest.approx(2000 * math.log10(2))
    assert result.underflow_pct == 50


def test_a_value_that_rounds_past_fp32_is_measured_as_its_true_size(backend):
    x = torch.tensor([torch.finfo(torch.bfloat16).min], dtype=torch.bfloat16)
    assert measure(x, "mxfp8", backend=backend).max_abs_error == 2.0**120


def test_nvfp4_decodes_near_the_top_of_fp32(backend):
    x = gaussian(8, 32)
    small, large = (
        dequantize(*quantize(x * s, "nvfp4", backend=backend), "nvfp4", backend=backend)
        for s in (1.0, 2.0**124)
    )
    assert torch.equal(large, small * 2.0**124)


def test_a_lossless_tensor_has_no_sqnr(backend):
    result = measure(torch.tensor([[0.5, -2.0, 3.0, 0.0]]), "mxfp8", backend=backend)
    assert (result.mse, result.sqnr_db, result.block_sqnr_db) == (0, None, None)
    assert result.gain == 1


@pytest.mark.parametrize("fmt", FORMATS)
def test_nan_and_inf_are_counted_and_taken_as_zero(backend, fmt):
    x = gaussian(20, 40)
    x[0, 0] = x[3, 39] = x[19, 5] = 0
    clean = measure(x, fmt, backend=backend)
    x[0, 0], x[3, 39], x[19, 5] = torch.nan, torch.inf, -torch.inf
    assert vars(measure(x, fmt, backend=backend)) == vars(clean) | {"nonfinite": 3}


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("columnwise", [False, True])
def test_the_error_is_that_of_quantize_and_dequantize(fmt, columnwise):
    x = gaussian(130, 200, dtype=torch.bfloat16)
    how = {"columnwise": columnwise}
    y = dequantize(*quantize(x, fmt, seed=5, **how), fmt, **how)
    result = measure(x, fmt, seed=5, **how)
    assert result.sqnr_db == pytest.approx(oracle.sqnr_db(x.float(), y), abs=1e-5)
    assert result.sqnr_db > 14
    blocks = measure_blocks(x, fmt, seed=5, **how)
    assert torch.equal(blocks.dequantized, y)
    assert blocks.mse.numel() == result.block_count == sum(result.scale_histogram.values())
    for index in {0, result.block_count // 2, result.block_count - 1}:
        span = blocks.span(index)
        assert blocks.amax.flatten()[index] == x[span].abs().max()
        expected = (x[span].double() - y[span]).square().mean().item()
        assert blocks.mse.flatten()[index].item() == pytest.approx(expected, rel=1e-5)


class TestAZeroScaleIsNotPadding:
    def test_mxfp8_byte_zero_of_a_zero_block_is_left_out(self, backend):
        x = torch.cat([torch.zeros(1, 32), torch.full((1, 32), 448.0)], dim=1)
        assert raw(quantize(x, "mxfp8", backend=backend)[1]).tolist() == [[0, 127]]
        result = measure(x, "mxfp8", backend=backend)
        assert (result.block_count, result.zero_blocks, result.flushed_blocks) == (2, 1, 0)
        assert result.scale_histogram == {1.0: 1}

    def test_mxfp8_byte_zero_of_a_tiny_block_is_a_real_scale(self, backend):
        x = torch.cat([torch.full((1, 32), 2.0**-120), torch.full((1, 32), 448.0)], dim=1)
        assert raw(quantize(x, "mxfp8", backend=backend)[1]).tolist() == [[0, 127]]
        result = measure(x, "mxfp8", backend=backend)
        assert (result.zero_blocks, result.scale_inv_min, result.mse) == (0, 2.0**-127, 0)

    def test_nvfp4_byte_zero_of_a_zero_block_lost_nothing(self, backend):
        x = torch.cat([torch.zeros(1, 16), torch.ones(1, 16)], dim=1)
        result = measure(x, "nvfp4", backend=backend)
        assert (result.zero_blocks, result.flushed_blocks, result.underflow_pct) == (1, 0, 0)
        assert result.scale_inv_min == pytest.approx(1 / 6)

    def test_nvfp4_byte_zero_of_an_underflowed_block_lost_everything(self, backend):
        x = torch.full((32, 32), 1e-7)
        x[0, 0] = 1
        data, scale, _ = quantize(x, "nvfp4", backend=backend)
        assert (raw(scale)[1:] == 0).all()
        assert (data[1:] == 0x77).all(), "the codes are 6, so counting zero codes would miss them"
        result = measure(x, "nvfp4", backend=backend)
        assert (result.zero_blocks, result.flushed_blocks) == (63, 63)
        assert result.underflow_pct == pytest.approx(100 * 1023 / 1024)
        assert result.overflow_pct == 0

    @pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4", "fp8:1x128"])
    def test_padding_never_counts(self, backend, fmt):
        result = measure(torch.full((5, 40), 3.0), fmt, backend=backend)
        assert result.block_count == {"mxfp8": 10, "nvfp4": 15, "fp8:1x128": 5}[fmt]
        assert result.scale_inv_min == result.scale_inv_max > 0
        assert result.scale_inv_std == result.scale_log2_std == result.zero_blocks == 0

    @pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
    @pytest.mark.parametrize("layout", ["padded", "swizzled"])
    def test_padding_may_hold_anything(self, backend, fmt, layout):
        x = gaussian(5, 40)
        data, scale, amax = quantize(x, fmt, scale_layout=layout, backend=backend)
        dirty = raw(scale).masked_fill(raw(scale) == 0, 0xFF)
        y = dequantize(data, dirty, amax, fmt, scale_layout=layout, backend=backend)
        assert np.array_equal(y.numpy(), oracle.decoded(x.numpy(), fmt))


@pytest.mark.parametrize(
    ("fmt", "published"),
    [("nvfp4", 9.0e-3), ("nvfp4:4over6:mse", 7.6e-3), ("nvfp4:2d", 12.4e-3), ("nvfp4:sr", 19e-3)],
)
def test_gaussian_mse_matches_the_published_figure(fmt, published):
    assert measure(gaussian(2048, 2048), fmt).mse == pytest.approx(published, rel=0.02)


class TestStochasticRounding:
    def test_the_seed_decides_the_bytes(self, backend):
        x = gaussian(64, 64)
        none, zero, again, one = (
            quantize(x, "nvfp4:sr", seed=seed, backend=backend)[0] for seed in (0, 0, 0, 1)
        )
        assert torch.equal(none, zero)
        assert torch.equal(zero, again)
        assert (zero != one).float().mean() > 0.3

    @pytest.mark.parametrize("axis", [0, 1])
    def test_it_is_unbiased_below_the_clipping_point(self, backend, axis):
        block = torch.tensor(
            [6, 1e-3, 0.1, -0.26, 0.75, 1.01, -1.49, 1.9, 2.2, -2.999, 3.3, 4.001, 5, -5.9, 3, 0]
        )
        count = 100_000
        x = block.repeat((count, 1) if axis == 0 else (1, count))
        y = dequantize(*quantize(x, "nvfp4:sr", seed=9, backend=backend), "nvfp4:sr")
        y = y.reshape(count, 16).double()
        assert ((y.mean(0) - block).abs() <= 4.5 * y.std(0) / count**0.5 + 1e-6).all()
        noise = y[:, 12] - 5
        assert abs((noise[1:] * noise[:-1]).mean()) < 0.015


def test_billions_of_elements_lose_no_accuracy():
    row = hard_tensor("outliers", (1, 4096), torch.bfloat16, 0)
    rows = 2**20 + 8
    expected = oracle.metrics([row.float().numpy()], "nvfp4")
    expected["block_count"] *= rows
    result = measure(row.expand(rows, -1), "nvfp4")
    assert result.numel > 2**32
    assert_metrics(result, expected)


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("columnwise", [False, True])
def test_neither_threads_nor_bands_change_a_result(fmt, columnwise):
    x = HostMatrix(hard_tensor("outliers", (1100, 520), torch.float32, 2).numpy(), "float32")
    recipe = Recipe(parse_format(fmt), columnwise, seed=3)

    def run(threads, items):
        scan = Scan(CpuBackend(threads=threads), x.shape, x.__getitem__, items)
        return summarize(scan.measure([recipe])[0])

    whole = run(1, 2**30)
    assert run(2, 2**30) == run(7, 2**30) == whole
    assert_same_measurement(run(2, 1), whole)


@pytest.mark.parametrize("count", [1, 15, 33, 4097, 300_001])
@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (0, 1e-30), (0, 1e30), (1000, 1e-3)])
def test_moments_hold_at_any_size_and_offset(backend, count, centre, spread):
    x = (gaussian(1, count) * spread + centre).numpy()
    kernels = select_backend(backend)
    sums = kernels.describe(kernels.from_host(HostMatrix(x, "float32")))
    exact = x.astype(float)
    assert (sums.min, sums.max, sums.least) == (x.min(), x.max(), abs(x).min())
    assert sums.moments.mean == pytest.approx(exact.mean(), rel=1e-9, abs=0)
    assert sums.l1 == pytest.approx(abs(exact).sum(), rel=1e-6, abs=0)
    for power, moment in ((2, sums.moments.m2), (4, sums.moments.m4)):
        assert moment == pytest.approx(((exact - exact.mean()) ** power).sum(), rel=1e-6, abs=0)


def test_hundreds_of_parts_pool_to_the_figures_of_the_whole():
    x, kernels = gaussian(300, 64) * torch.logspace(-3, 3, 300)[:, None], select_backend("cpu")
    recipe = Recipe(parse_format("mxfp8"))
    parts = [kernels.measure(kernels.from_tensor(row[None]), recipe) for row in x]
    assert_same_measurement(summarize(Sums.total(parts)), measure(x, "mxfp8", backend="reference"))
