"""GPTQ's panel gives the reference's bytes on every back end, in a few launches for each block."""

import pytest
import torch

pytest.importorskip("triton", reason="triton is not installed")

from fpq_kernels.compensating import round_panel
from fpq_kernels.formats import parse_format
from gpu.chips import on
from gpu.watching import counting_waits
from support.tensors import assert_same_bits, gaussian, hard_tensor


def rounded(fmt, backend, device="cpu", blocks=1):
    count = blocks * (fmt := parse_format(fmt)).block_cols
    x = hard_tensor("rows", (139, count), torch.float32, 1).T.contiguous()
    x[:, 7] = 0
    spread, importance = gaussian(count, count, seed=2) / 4, gaussian(count, seed=3) ** 2
    how = float(x.abs().max()), spread.to(device), importance.to(device), backend
    return *round_panel(x := x.to(device), fmt, *how), x


@on("fmt", [(90, "nvfp4:search")], [(100, "mxfp4:search"), (80, "mxfp8:e5m2"), (89, "mxfp6")])
def test_a_block_has_the_same_codes_scales_and_errors(device, fmt):
    expected = rounded(fmt, "reference")
    for found in (rounded(fmt, "triton", device), rounded(fmt, "cpu")):
        for a, b in zip(found, expected, strict=True):
            assert_same_bits(a, b)


def test_a_block_takes_two_launches_and_no_wait(executor):
    driver = executor(90)
    with counting_waits() as waits:
        rounded("nvfp4:search", "triton", blocks=3)
    assert [launch.name for launch in driver.launches] == ["quantize_weighted", "compensate"] * 3
    assert len(waits) == 1  # The test itself reads the amax.
