"""With no seed, stochastic rounding draws one from torch's generator, as dropout does."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fpq_kernels import dequantize, fake_quantize, measure, measure_many, quantize, quantize_both
from support.tensors import gaussian

X = gaussian(32, 64)
ROUNDINGS = {
    "quantize": lambda x: dequantize(*quantize(x, "nvfp4:sr"), "nvfp4:sr"),
    "quantize_both": lambda x: dequantize(
        *quantize_both(x, "nvfp4", columnwise_format="NVFP4:SR")[1], "nvfp4:sr", columnwise=True
    ),
    "fake_quantize": lambda x: fake_quantize(x, "nvfp4:sr"),
}


def compiled(function, backend):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend) if backend else function


@pytest.mark.parametrize("name", ROUNDINGS)
@pytest.mark.parametrize(
    "compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_the_mean_of_many_draws_converges_and_follows_torchs_seed(name, compiler):
    twice = compiled(lambda x: (ROUNDINGS[name](x), ROUNDINGS[name](x)), compiler)
    torch.manual_seed(0)
    draws = torch.stack([y for _ in range(32) for y in twice(X)])
    assert not torch.equal(draws[0], draws[1])
    # 64 independent draws would have an eighth of one's error, but for the values that clip.
    assert (draws.mean(0) - X).norm() < 0.2 * (draws[0] - X).norm()
    torch.manual_seed(0)
    assert torch.equal(twice(X)[0], draws[0])


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_a_recomputed_pass_rounds_as_the_first_did(compiler):
    def loss(x):
        y = checkpoint(lambda x: fake_quantize(x, "nvfp4:sr").square(), x, use_reentrant=False)
        return y.sum() / 2, y

    x = X.clone().requires_grad_()
    total, squares = compiled(loss, compiler)(x)
    total.backward()
    assert torch.equal(x.grad.square(), squares)


def test_nothing_else_touches_the_generator():
    state = torch.get_rng_state()
    assert measure(X, "nvfp4:sr") == measure(X, "nvfp4:sr", seed=0)
    measure_many([X], ["nvfp4:sr"])
    quantize(X, "nvfp4:sr", seed=0)
    quantize_both(X, "nvfp4")
    compiled(lambda x: fake_quantize(x, "nvfp4"), "aot_eager")(X)
    assert torch.equal(torch.get_rng_state(), state)
