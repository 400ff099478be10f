"""The quantizing functions inside torch.compile(fullgraph=True)."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fpq_kernels import dequantize, fake_quantize, quantize, quantize_both
from support.tensors import assert_same_bits, gaussian

X = gaussian(40, 96, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert a.dtype == b.dtype
        assert_same_bits(a, b)


@pytest.mark.parametrize(
    ("fmt", "how"),
    [
        ("mxfp8", {"scale_layout": "swizzled"}),
        ("mxfp8:e5m2", {"columnwise": True, "scale_layout": "padded"}),
        ("mxfp4", {}),
        ("nvfp4", {"columnwise": True}),
        ("nvfp4:rowscaled", {}),
        ("fp8:1x128", {"scale_layout": "padded"}),
    ],
)
def test_a_round_trip_traces_whole_with_the_shapes_that_it_runs_with(fmt, how):
    def round_trip(x):
        stored = quantize(x, fmt, **how)
        # While tracing, these come from the operators' declared shapes.
        declared = [(t.shape, t.dtype) for t in stored]
        values = dequantize(*stored, fmt, dtype=x.dtype, **how)
        return (*stored, values), [*declared, (values.shape, values.dtype)]

    (actual, declared), (expected, real) = compiled(round_trip)(X), round_trip(X)
    assert_same(actual, expected)
    assert declared == real


# On the CPU, Inductor cannot write to an input of dtype E8M0, even with a plain `copy_`.
@pytest.mark.parametrize(("fmt", "compiler"), [("mxfp8", "aot_eager"), ("nvfp4", "inductor")])
def test_out_is_written_in_place(fmt, compiler):
    def fill(x, out):
        quantize(x, fmt, out=out)
        return dequantize(*out, fmt)

    out = quantize(X * 0, fmt)
    assert_same([compiled(fill, compiler)(X, out)], [dequantize(*quantize(X, fmt), fmt)])
    assert_same(out, quantize(X, fmt))


def test_inductor_carries_e8m0_scales_from_call_to_call():
    def twice(x):
        return quantize(dequantize(*quantize(x, "mxfp8"), "mxfp8"), "mxfp4", columnwise=True)

    assert_same(compiled(twice, "inductor")(X), twice(X))


def test_one_graph_serves_any_shape():
    def round_trip(x):
        stored = quantize(x, "nvfp4", scale_layout="swizzled")
        return *stored, dequantize(*stored, "nvfp4", scale_layout="swizzled", shape=x.shape)

    counter = CompileCounterWithBackend("aot_eager")
    traced = compiled(round_trip, counter, dynamic=True)
    for shape in ((40, 96), (130, 33), (7, 500)):
        assert_same(traced(gaussian(*shape)), round_trip(gaussian(*shape)))
    assert counter.frame_count == 1


def test_a_new_amax_or_seed_each_step_does_not_compile_again():
    def step(x, amax, seed):
        return quantize(x, "nvfp4:sr", amax=amax, seed=seed)

    counter = CompileCounterWithBackend("aot_eager")
    traced = compiled(step, counter)
    for n in range(2, 8):
        assert_same(traced(X, n / 0.7, n), step(X, n / 0.7, n))
    assert counter.frame_count <= 3


@pytest.mark.parametrize("seed", [0, -1, 2**64 - 1, 2**70 + 5])
def test_any_seed_and_a_tensor_amax(seed):
    def step(x, amax):
        return quantize(x, "nvfp4:sr", amax=amax, seed=seed)

    assert_same(compiled(step)(X, torch.tensor(3.0)), step(X, torch.tensor(3.0)))


def test_an_input_that_needs_gradients_gives_results_that_do_not():
    def straight_through(x):
        return x + (dequantize(*quantize(x, "nvfp4"), "nvfp4") - x).detach()

    x = X.float().requires_grad_()
    compiled(straight_through)(x).sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))
    assert not any(t.requires_grad for t in compiled(lambda x: quantize(x, "nvfp4"))(x))


def test_fake_quantize_traces_with_its_gradient():
    def layer(x):
        return fake_quantize(x * 2, "nvfp4:sr", columnwise=True, amax=9.0, seed=4)

    x = X.clone().requires_grad_()
    y = compiled(layer)(x)
    assert_same([y.detach()], [layer(X)])
    y.backward(X)
    assert torch.equal(x.grad, 2 * X)


def test_both_orientations_of_groups_trace_with_the_shapes_that_they_run_with():
    def step(x, groups, out=None):
        how = {"columnwise_format": "nvfp4:rht", "scale_layout": "swizzled"}
        rowwise, columnwise = quantize_both(x, "mxfp8", groups=groups, out=out, **how)
        return (*rowwise, *columnwise), [t.shape for t in (*rowwise, *columnwise)]

    groups = torch.tensor([16, 16, 40], dtype=torch.int32)
    (actual, declared), (expected, real) = compiled(step)(X, groups), step(X, groups)
    assert_same(actual, expected)
    assert declared == real
    out, _ = step(X * 0, groups)
    compiled(step)(X, groups, (out[:3], out[3:]))
    assert_same(out, expected)


@pytest.mark.parametrize(
    ("fmt", "how", "cause"),
    [
        ("nvpf4", {}, "Did you mean 'nvfp4'"),
        ("nvfp4", {"columnwise": "both"}, "columnwise must be True or False"),
        ("nvfp4:sr", {"seed": 1.5}, "seed must be an integer"),
    ],
)
def test_a_wrong_argument_is_named(fmt, how, cause):
    with pytest.raises(Exception, match=cause):
        torch.compile(lambda x: quantize(x, fmt, **how), backend="aot_eager")(X)


@pytest.mark.exhaustive
def test_eager_calls_register_no_operator_and_a_first_call_can_be_traced():
    script = """
import sys, torch, fpq_kernels
x = torch.ones(4, 32)
first = lambda x: fpq_kernels.quantize(x, "mxfp8")
eager = first(x)
assert "fpq_kernels.tracing" not in sys.modules and "torch._dynamo" not in sys.modules
del fpq_kernels.quantize
traced = torch.compile(first, fullgraph=True, backend="eager")(x)
assert torch.equal(traced[0].float(), eager[0].float())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
