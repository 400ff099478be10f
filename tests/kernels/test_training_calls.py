"""`quantize_both`, `fake_quantize`, `groups=`, `measure_many` and pooled measurements."""

import dataclasses
import pickle
from itertools import cycle

import numpy as np
import pytest
import torch
from torchao.prototype.moe_training.kernels.mxfp8 import quant as torchao_groups
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

from fpq_kernels import dequantize, fake_quantize, measure, measure_many, quantize, quantize_both
from fpq_kernels.formats import parse_format
from support import oracle
from support.grouping import assert_holds_each_group, decoded_groups
from support.tensors import DTYPES, FORMATS, KINDS, assert_same_bits, gaussian, hard_tensor, raw

X = gaussian(96, 64, dtype=torch.bfloat16)


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def layouts_of(fmt):
    return ("compact", "padded", "swizzled")[: 3 if parse_format(fmt).scale_bytes == 1 else 2]


def test_quantize_both_gives_the_bytes_of_two_calls(backend):
    pairs = [(fmt, None) for fmt in FORMATS] + [("nvfp4", "nvfp4:rht:sr"), ("mxfp8", "nvfp4")]
    for (fmt, other), kind, dtype in zip(pairs, cycle(KINDS), cycle(DTYPES), strict=False):
        x = hard_tensor(kind, (150, 288), dtype, 1)
        how = {"scale_layout": layouts_of(fmt)[-1], "seed": 5}
        both = quantize_both(x, fmt, columnwise_format=other, backend=backend, **how)
        for results, name, columnwise in zip(both, (fmt, other or fmt), (0, 1), strict=True):
            expected = quantize(x, name, columnwise=columnwise, backend="reference", **how)
            for actual, wanted in zip(results, expected, strict=True):
                assert_same_bits(actual, wanted, name)


def test_quantize_both_fills_out_and_gives_amax_to_the_formats_that_take_one():
    out = quantize_both(X * 0, "mxfp8", columnwise_format="nvfp4")
    rowwise, columnwise = quantize_both(X, "mxfp8", columnwise_format="nvfp4", amax=9, out=out)
    assert rowwise[0] is out[0][0]
    assert (rowwise[2].item(), columnwise[2].item()) == (X.abs().max().item(), 9)
    assert_same_bits(columnwise[0], quantize(X, "nvfp4", columnwise=True, amax=9)[0])


@pytest.mark.parametrize("columnwise", [False, True])
def test_fake_quantize_is_quantize_and_then_dequantize(backend, columnwise):
    for fmt, kind, dtype in zip(FORMATS * 2, cycle(KINDS), cycle(DTYPES), strict=False):
        x = hard_tensor(kind, (3, 50, 72), dtype, 2)
        amax = 0.37 if parse_format(fmt).has_tensor_scale and kind == "gauss" else None
        how = {"columnwise": columnwise, "backend": "reference"}
        stored = quantize(x, fmt, amax=amax, seed=7, **how)
        expected = dequantize(*stored, fmt, shape=x.shape, dtype=dtype, **how)
        actual = fake_quantize(x, fmt, columnwise=columnwise, amax=amax, seed=7, backend=backend)
        assert actual.dtype == dtype
        assert_same_bits(actual, expected, f"{fmt} {kind}")


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_fake_quantize_has_the_values_of_the_oracle_and_the_gradient_of_the_identity(fmt):
    x, gradient = gaussian(8, 64).requires_grad_(), gaussian(8, 64, seed=1)
    y = fake_quantize(x, fmt)
    assert np.array_equal(y.detach().numpy(), oracle.decoded(x.detach().numpy(), fmt))
    y.mul_(2).backward(gradient)
    assert torch.equal(x.grad, 2 * gradient)
    assert (torch.func.grad(lambda x: fake_quantize(x, fmt).sum())(x.detach()) == 1).all()
    with torch.no_grad():
        assert not fake_quantize(x, fmt).requires_grad


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_groups_hold_what_a_call_for_each_would_give(backend, columnwise):
    x = hard_tensor("rows", (300, 72), torch.bfloat16, 3)
    cuts = cycle([(0, 130, 130, 166, 300, 300), (32, 291), (300,), (0, 0)])
    for fmt in FORMATS:
        for layout in layouts_of(fmt):
            ends, how = next(cuts), {"columnwise": columnwise, "scale_layout": layout, "seed": 1}
            out = quantize(x * 3, fmt, groups=offsets(*[300] * len(ends)), backend=backend, **how)
            results = quantize(x, fmt, groups=offsets(*ends), out=out, backend=backend, **how)
            assert_holds_each_group(results, x, fmt, ends, **how)


def test_groups_take_an_amax_each_in_both_orientations():
    ends, amax = (16, 16, 96), torch.tensor([1.0, 2.0, 3.0])
    both = quantize_both(X, "nvfp4", groups=offsets(*ends), amax=amax)
    for columnwise, results in enumerate(both):
        assert_holds_each_group(results, X, "nvfp4", ends, columnwise=columnwise, amax=amax)


def test_swizzled_groups_are_in_the_layouts_of_torchao():
    x, ends = gaussian(384, 256, dtype=torch.bfloat16), offsets(32, 32, 224, 384)
    rowwise, columnwise = quantize_both(x, "mxfp8", scale_layout="swizzled", groups=ends)

    def scales(values):
        return raw(
            to_mx(values.contiguous(), torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)[0]
        )

    by_rows, _ = torchao_groups.torch_to_blocked_2d_M_groups(scales(x), ends)
    by_columns, _ = torchao_groups.torch_to_blocked_2d_K_groups(scales(x.T), ends // 32)
    assert torch.equal(raw(rowwise[1]), by_rows.flatten())
    assert torch.equal(raw(columnwise[1]), by_columns.flatten())


def test_measure_many_gives_a_row_for_each_tensor():
    tensors, formats = [gaussian(8, 64), gaussian(5, 40, seed=1) * 9], ["mxfp8", "nvfp4"]
    results = measure_many(iter(tensors), formats)
    assert [[m.sqnr_db for m in row] for row in results] == [
        [pytest.approx(oracle.metrics([x], fmt)["sqnr_db"]) for fmt in formats] for x in tensors
    ]
    assert measure_many([], formats) == []
    assert measure_many(tensors, []) == [[], []]


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_added_measurements_are_those_of_the_tensors_together(fmt):
    tensors = [gaussian(8, 64), gaussian(5, 40, seed=1) * 100, gaussian(3, 32, seed=2) * 1e-3]
    parts = [pickle.loads(pickle.dumps(measure(x, fmt))) for x in tensors]
    total = parts[0] + parts[1] + parts[2] + measure(torch.empty(0, 32), fmt)
    for name, expected in oracle.metrics(tensors, fmt).items():
        assert getattr(total, name) == pytest.approx(expected, rel=1e-5), name
    assert total.numel == sum(x.numel() for x in tensors)
    assert sum(total.scale_histogram.values()) == total.block_count
    assert sum(parts).sqnr_db == total.sqnr_db


@pytest.mark.parametrize("columnwise", [1, np.True_, np.int64(1)])
def test_flags_and_numbers_may_be_numpy_scalars(columnwise):
    how = {"columnwise": columnwise, "seed": np.int64(3), "amax": np.float32(5)}
    expected = quantize(X, "nvfp4:sr", columnwise=True, seed=3, amax=5.0)
    assert_same_bits(quantize(X, "nvfp4:sr", **how)[0], expected[0])
    shape = np.array(X.shape)
    assert dequantize(*expected, "nvfp4", columnwise=columnwise, shape=shape).shape == X.shape


STORED = quantize(X, "nvfp4")


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: quantize(X, "nvfp4", columnwise="both"), TypeError, "True or False, not 'both'"),
        (lambda: measure(X, "nvfp4", columnwise=2), TypeError, "True or False, not 2"),
        (lambda: fake_quantize(X, "nvfp4", columnwise=1.0), TypeError, "columnwise must be"),
        (lambda: dequantize(*STORED, "nvfp4", columnwise="no"), TypeError, "columnwise must be"),
        (lambda: quantize(X, ["nvfp4"]), TypeError, "format must be a string"),
        (lambda: dequantize(*STORED, ["nvfp4"]), TypeError, "format must be a string"),
        (lambda: quantize_both(X, "nvfp4", columnwise_format=4), TypeError, "format must be"),
        (lambda: quantize(X, "nvfp4", scale_layout=True), TypeError, "scale_layout must be"),
        (lambda: quantize(X, "nvfp4", backend=["cpu"]), TypeError, "backend must be"),
        (lambda: measure_many([X], ["nvfp4:sr"], seed=1.5), TypeError, "seed must be an integer"),
        (lambda: fake_quantize(X, "nvfp4", amax="1"), TypeError, "amax must be a real number"),
        (lambda: quantize(X, "nvfp4", amax=torch.tensor(1j)), TypeError, "amax must be a real"),
        (lambda: dequantize(*STORED, "nvfp4", dtype="float32"), TypeError, "a torch.dtype"),
        (lambda: dequantize(*STORED, "nvfp4", shape=(96.0, 64)), TypeError, "shape must be"),
        (lambda: quantize_both(X, "nvfp4", out=STORED), TypeError, "rowwise, columnwise"),
        (lambda: quantize_both(X, "nvfp4", out=(STORED, STORED)), ValueError, "share a tensor"),
        (lambda: quantize(X, "nvfp4", amax=10**400), ValueError, "finite in fp32"),
        (lambda: quantize_both(X, "mxfp8", amax=1.0), ValueError, "no tensor scale"),
        (lambda: measure_many(X, ["nvfp4"]), TypeError, "tensors must be a list"),
        (lambda: measure_many([X], "nvfp4"), TypeError, "formats must be a list"),
        (lambda: quantize(X, "nvfp4", groups=[96]), TypeError, "groups must be a torch.Tensor"),
        (lambda: quantize(X, "nvfp4", groups=torch.tensor([96])), TypeError, "int32"),
        (lambda: quantize(X, "nvfp4", groups=offsets()), ValueError, "an entry for each group"),
        (lambda: quantize(X[0], "nvfp4", groups=offsets(1)), ValueError, "rows of a matrix"),
        (lambda: quantize(X, "nvfp4", groups=offsets(64, 32)), ValueError, "from 64 to 32"),
        (lambda: quantize(X, "nvfp4", groups=offsets(97)), ValueError, "from 0 to 97"),
        (lambda: quantize_both(X, "nvfp4", groups=offsets(3, 96)), ValueError, "even row"),
        (lambda: measure(X, "nvfp4") + 1, TypeError, "unsupported operand"),
        (lambda: sum([dataclasses.replace(measure(X, "nvfp4"))] * 2), ValueError, "its fields"),
    ],
)
def test_a_bad_argument_is_named(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


@pytest.mark.parametrize("fmt", ["mxfp8:sr", "nvfp4:rht", "nvfp4:rowscaled", "fp8", "fp8:1x128"])
@pytest.mark.parametrize("columnwise", [False, True])
def test_groups_decode_as_each_would_alone(backend, fmt, columnwise):
    x, ends = hard_tensor("rows", (200, 144), torch.bfloat16, 3), (0, 130, 130, 181)
    how = {"columnwise": columnwise, "groups": torch.tensor(ends).int(), "backend": backend}
    expected = decoded_groups(x, fmt, ends, columnwise=columnwise, seed=1)
    assert_same_bits(fake_quantize(x, fmt, seed=1, **how), expected)
    stored = quantize(x, fmt, seed=torch.tensor([1]), scale_layout="padded", **how)
    assert_same_bits(
        dequantize(*stored, fmt, scale_layout="padded", dtype=x.dtype, **how), expected
    )


def test_groups_and_a_tensor_seed_compile_and_pass_the_gradient():
    x, ends = gaussian(64, 64).requires_grad_(), (16, 64)
    how = {"seed": torch.tensor(3), "groups": torch.tensor(ends).int()}
    run = torch.compile(fake_quantize, fullgraph=True, backend="aot_eager")
    for seed in (4, 5):
        how["seed"] += 1
        (y := run(x, "nvfp4:sr", **how)).sum().backward()
        assert_same_bits(y.detach(), decoded_groups(x.detach(), "nvfp4:sr", ends, seed=seed))
    assert (x.grad == 2).all()


@pytest.mark.parametrize("fmt", ["mxfp8:sr", "mxfp8:e5m2:rht:sr", "mxfp6:sr", "mxfp4:sr"])
def test_stochastic_rounding_of_the_mx_formats_has_no_bias(fmt):
    x = gaussian(16, 64, dtype=torch.bfloat16).float()
    draws = torch.stack([fake_quantize(x, fmt, seed=n) for n in range(256)])
    # A transform is rounded to bf16 first, which leaves a little more than a sixteenth.
    assert (draws.mean(0) - x).norm() < 0.08 * (draws[0] - x).norm()


def test_the_mx_transform_is_a_signed_hadamard_matrix():
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    signs = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1.0])
    x = gaussian(8, 64, dtype=torch.bfloat16)
    rotated = (x.double().view(-1, 16) * signs @ matrix.double() / 4).view(8, 64).bfloat16()
    for a, b in zip(quantize(x, "mxfp8:rht"), quantize(rotated, "mxfp8"), strict=True):
        assert_same_bits(a, b)
