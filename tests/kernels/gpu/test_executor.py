"""The executor catches planted faults, and refuses what it does not know."""

import re
from fractions import Fraction

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="triton is not installed")

from gpu.agreement import assert_same_bytes, assert_same_sums
from gpu.executor.arithmetic import fma, fma_upward, meaning
from gpu.executor.program import PtxError
from support.tensors import gaussian, hard_tensor

X = hard_tensor("ties", (40, 160), torch.bfloat16, 0)


def plant(driver, pattern, replacement, kernel="quantize"):
    def edit(ptx):
        if f".entry {kernel}(" not in ptx:
            return ptx
        edited, count = re.subn(pattern, replacement, ptx)
        if count == 0:
            pytest.fail(f"the PTX has no {pattern} to plant a fault in")
        return edited

    driver.edit = edit


@pytest.mark.parametrize(
    ("arch", "fmt", "pattern", "replacement"),
    [
        # 2^23 + 2 becomes 2^23 + 3, so that the middle line's ties go to the odd code.
        pytest.param(
            90,
            "nvfp4",
            r"(add\.rn\.f32\s+(%\w+), %\w+,) 0f4B000002;",
            r"\1 0f4B000003; sub.s32 \2, \2, 1;",
            id="ties go the wrong way",
        ),
        pytest.param(
            90,
            "mxfp8",
            r"(e4m3x2\.f32 a), (%\w+), (%\w+)",
            r"\1, \3, \2",
            id="swapped FP8 operands",
        ),
        pytest.param(
            100, "nvfp4", r"(e2m1x2\.f32 a), (%\w+), (%\w+)", r"\1, \3, \2", id="swapped nibbles"
        ),
        pytest.param(90, "nvfp4", r"div\.rn\.f32", "div.full.f32", id="approximate division"),
    ],
)
def test_a_wrong_rounding_or_order_is_caught(executor, arch, fmt, pattern, replacement):
    driver = executor(arch)
    assert_same_bytes(X, fmt)
    plant(driver, pattern, replacement)
    with pytest.raises(AssertionError, match="differ"):
        assert_same_bytes(X, fmt)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"@%p\d+ (st\.global\.v4)", r"\1", "outside global memory"),
        (r"@%p\d+ (st\.global\.b8)", r"\1", "outside global memory"),
        (r"@%p\d+ (ld\.global\.v4)", r"\1", "outside global memory"),
        (r"(ld\.global\.v4.*\+ )0", r"\g<1>2", "misaligned"),
        (r"(st\.global\.b8 \[ )%\w+", r"\g<1>%rd1", "different values|outside"),
        (r"mul\.rn\.f32", "mul.rn.ftz.f32", "unknown instruction mul.rn.ftz.f32"),
        (r"%tid\.x", "%clock", "unknown operand %clock"),
    ],
)
def test_an_overrun_or_an_unknown_form_is_refused(executor, pattern, replacement, message):
    plant(executor(90), pattern, replacement)
    with pytest.raises(PtxError, match=message):
        assert_same_bytes(gaussian(3, 96, dtype=torch.bfloat16), "mxfp8")


@pytest.mark.parametrize(
    "opcode", ["add.f32", "rcp.approx.f32", "cvt.rz.bf16.f32", "cvt.rn.e4m3x2.f32", "max.ftz.f32"]
)
def test_a_modifier_that_changes_the_result_is_not_overlooked(opcode):
    with pytest.raises(PtxError, match="unknown instruction"):
        meaning(opcode)


def test_fma_rounds_once():
    # Each product is a hair from half a unit of c: rounding through fp64 would see a tie.
    random = np.random.default_rng(0)
    hair = (random.integers(1, 200, 500) * 2.0**-23).astype(np.float32)
    a, b = 1 + hair, (1 - hair) * np.float32(2**-24) * random.choice(np.float32([-1, 1]), 500)
    c = random.uniform(1.1, 1.9, 500).astype(np.float32)
    exact = (
        Fraction(float(p)) * Fraction(float(q)) + Fraction(float(r))
        for p, q, r in zip(a, b, c, strict=True)
    )
    expected = [round(total * 2**23) / 2**23 for total in exact]
    assert fma(a, b, c).tolist() == expected
    assert (a.astype(np.float64) * b + c).astype(np.float32).tolist() != expected


def test_an_upward_fma_never_falls_below_the_exact_result():
    random = np.random.default_rng(0)
    a, b, c = (random.standard_normal(600) * 2.0 ** random.integers(-40, 9, 600) for _ in range(3))
    a, b, c = a.astype(np.float32), b.astype(np.float32), c.astype(np.float32)
    b[::3], c[::6] = 1, 0
    found = fma_upward(a, b, c)
    below = np.nextafter(found, np.float32(-np.inf))
    for p, q, r, low, high in zip(*(t.tolist() for t in (a, b, c, below, found)), strict=True):
        assert Fraction(low) < Fraction(p) * Fraction(q) + Fraction(r) <= Fraction(high)


def test_a_missing_barrier_is_caught(executor):
    plant(executor(90), r"bar\.sync\s+0;", "", "measure")
    with pytest.raises(PtxError, match="warps race"):
        assert_same_sums(X, "mxfp8")
