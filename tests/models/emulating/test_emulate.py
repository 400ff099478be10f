import copy
import runpy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fpq_kernels
import fpqcli
from fpqcli import FpqError, Recipe, emulate
from support import nvidia
from support.cli import ROOT
from support.models import ARCHITECTURES, Net, decoded, language_model, loss_of, save_language_model
from support.tensors import gaussian

NO_SR = Recipe("no-sr", base="nvfp4:train", dgrad=("nvfp4", "nvfp4:2d"), wgrad=("nvfp4:rht",) * 2)


def linear(inputs=64, outputs=96, bias=False):
    layer = nn.Linear(inputs, outputs, bias)
    layer.weight.data = gaussian(outputs, inputs, seed=7)
    return layer


def products(layer, x, gradient):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), gradient)


def gradients(model, loss):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        assert (a.double() - b.double()).norm() <= tolerance * b.double().norm()


def by_oracle(x, weight, gradient, fmt):
    """Each product sums along the rows of both of its operands, as the oracle's blocks run."""
    pairs = (x, weight), (gradient, weight.T), (gradient.T, x.T)
    return [decoded(a, fmt) @ decoded(b, fmt).T for a, b in pairs]


@pytest.mark.parametrize("tokens", [64, 37, 1])
@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("kind", ["Linear", "Conv1D"])
def test_the_output_and_both_gradients_are_the_oracles(kind, fmt, tokens):
    x, gradient, layer = gaussian(tokens, 64), gaussian(tokens, 96, seed=1), linear()
    expected = by_oracle(x, layer.weight, gradient, fmt)
    if kind == "Conv1D":
        from transformers.pytorch_utils import Conv1D

        weight, layer = layer.weight, Conv1D(96, 64)
        layer.weight.data, expected[2] = weight.T.contiguous(), expected[2].T
    with emulate(layer, fmt):
        assert_close(products(layer, x, gradient), expected)


def test_mxfp8_is_torchaos_emulated_linear_layer():
    from torchao.prototype.moe_training.mxfp8_linear import mx_mm
    from torchao.prototype.mx_formats import config
    from torchao.quantization.quantize_.common.kernel_preference import KernelPreference

    layer = linear().bfloat16()
    x, gradient = gaussian(2, 32, 64).bfloat16(), gaussian(2, 32, 96, seed=1).bfloat16()
    with emulate(layer, "mxfp8"):
        ours = products(layer, x, gradient)
    casts = config.MXFP8Dim0CastKernelChoice.TORCH, config.MXFP8Dim1CastKernelChoice.TORCH
    how = 32, KernelPreference.EMULATED, *casts, config.ScaleCalculationMode.RCEIL, False
    layer.forward = lambda x: mx_mm.apply(x, layer.weight, *[torch.float8_e4m3fn] * 3, *how)
    assert_close(ours, products(layer, x, gradient), 1e-4)


def test_each_operand_of_a_recipe_has_its_own_format_and_direction():
    x, gradient, layer = gaussian(48, 64), gaussian(48, 96, seed=1), linear()

    def q(tensor, fmt):
        return fpq_kernels.fake_quantize(tensor.detach().contiguous(), fmt)

    tiles = q(layer.weight, "nvfp4:2d")
    rotated = q(gradient.T, "nvfp4:rht") @ q(x.T, "nvfp4:rht").T
    with emulate(layer, NO_SR):
        expected = q(x, "nvfp4") @ tiles.T, q(gradient, "nvfp4") @ tiles, rotated
        assert_close(products(layer, x, gradient), expected)
    with emulate(layer, Recipe("one", dgrad=("bfloat16", "nvfp4:2d"))):
        expected = x @ layer.weight.T, gradient @ tiles, gradient.T @ x
        assert_close(products(layer, x, gradient), expected)
    with emulate(layer, "nvfp4:train", weight_only=True):
        assert_close(products(layer, x, gradient), (x @ tiles.T, *expected[1:]))


def test_the_mean_of_stochastic_gradients_converges_as_the_root_of_their_number():
    x, gradient, layer = gaussian(64, 64), gaussian(64, 96, seed=1), linear()
    exact, state = products(layer, x, gradient), torch.get_rng_state()
    recipe = Recipe("sr", dgrad=("mxfp4:sr",) * 2, wgrad=("mxfp4:rht:sr", "mxfp4:rht:sr"))
    with emulate(layer, recipe, seed=1):
        draws = [products(layer, x, gradient) for _ in range(256)]
    assert torch.equal(state, torch.get_rng_state())
    for n in (1, 2):
        errors = torch.stack([draw[n] - exact[n] for draw in draws])
        for count in (16, 256):
            assert errors[:count].mean(0).norm() / errors[0].norm() == pytest.approx(
                count**-0.5, rel=0.15
            )


def test_the_noise_follows_from_the_seed_and_is_fresh_without_one():
    model, x = Net(), gaussian(32, 32)

    def drawn(**seed):
        with emulate(model, "nvfp4:train", **seed):
            return gradients(model, loss_of(model, x))

    assert torch.equal(drawn(seed=3), drawn(seed=3))
    assert not torch.equal(drawn(seed=3), drawn(seed=4))
    assert not torch.equal(drawn(), drawn())


def test_rules_and_exclusions_choose_the_layers_and_the_model_is_restored():
    model, x = Net(), gaussian(32, 32)
    exact, keys, expected = model(x), list(model.state_dict()), copy.deepcopy(model)
    for name, layer in expected.named_modules():
        if isinstance(layer, nn.Linear) and "gate" not in name and name != "layers.0.up_proj":
            fmt = "mxfp8" if "layers.1" in name else "nvfp4"
            layer.weight.data = decoded(layer.weight, fmt).float()
    rules = {"layers.0.up_proj": "bfloat16", "*.1.*": Recipe("wide", base="mxfp8")}
    with emulate(model, "nvfp4", rules=rules, exclude="*gate*", weight_only=True):
        assert_close([model(x)], [expected(x)])
        assert list(model.state_dict()) == keys
        assert {type(p) for p in model.parameters()} == {nn.Parameter}
        with pytest.raises(FpqError, match="already being emulated"), emulate(model, "mxfp8"):
            pass
    with pytest.raises(RuntimeError), emulate(model, "nvfp4"):
        model(x[:, :5])
    assert torch.equal(model(x), exact)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_copy_that_is_made_within_the_block_multiplies_by_its_own_weights():
    model, x = Net(), gaussian(32, 32)
    with emulate(model, "nvfp4"):
        twin, before = copy.deepcopy(model), model(x)
        for parameter in model.parameters():
            parameter.data.zero_()
        assert torch.equal(twin(x), before)
    assert_close([twin(x)], [Net()(x)])


def test_autocast_quantizes_the_operands_that_it_would_multiply():
    x, gradient, layer = gaussian(32, 64), gaussian(32, 96, seed=1).bfloat16(), linear(bias=True)
    expected = by_oracle(x.bfloat16(), layer.weight.bfloat16(), gradient, "mxfp8")
    with emulate(layer, "mxfp8"), torch.autocast("cpu", torch.bfloat16):
        found = products(layer, x, gradient)
    assert [t.dtype for t in found] == [torch.bfloat16, torch.float32, torch.float32]
    assert_close(found, [expected[0] + layer.bias, *expected[1:]], 4e-3)


def test_nan_and_inf_are_not_hidden_by_a_format_that_has_none():
    x, layer = gaussian(32, 64), linear()
    x[3, 5] = torch.inf
    with emulate(layer, "nvfp4"):
        assert not layer(x)[3].isfinite().any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_pass_rounds_as_the_first_did(reentrant):
    model = Net()

    def run(wrap):
        model.zero_grad()
        with emulate(model, "nvfp4:sr", seed=0):
            outputs = [wrap(model, gaussian(32, 32, seed=n).requires_grad_()) for n in range(2)]
            for y in outputs:
                y.square().sum().backward()
        return [p.grad for p in model.parameters()]

    assert_close(
        run(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), run(lambda f, x: f(x))
    )


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_it_compiles_into_one_graph_that_rounds_afresh(backend):
    torch.compiler.reset()
    model, x = Net(1), gaussian(32, 32)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    exact = compiled(x)
    with emulate(compiled, NO_SR):
        assert_close(
            [gradients(model, loss_of(compiled, x))], [gradients(model, loss_of(model, x))], 0.02
        )
        assert not torch.allclose(compiled(x), exact, atol=1e-3)
    with emulate(compiled, "nvfp4:train"):
        assert not torch.equal(*(gradients(model, loss_of(compiled, x)) for _ in range(2)))
    assert torch.equal(compiled(x), exact)


@pytest.mark.usefixtures("workdir")
@pytest.mark.parametrize("watch_first", [False, True])
def test_watch_sees_an_emulated_run_and_does_not_change_it(watch_first):
    from contextlib import ExitStack

    model, x = Net(), gaussian(32, 32)
    with emulate(model, "nvfp4:train", seed=0):
        alone = gradients(model, loss_of(model, x))
    blocks = [
        emulate(model, "nvfp4:train", seed=0),
        watcher := fpqcli.watch(model, "log", formats=[NO_SR]),
    ]
    with ExitStack() as stack:
        for block in blocks[:: -1 if watch_first else 1]:
            stack.enter_context(block)
        assert torch.equal(gradients(model, loss_of(model, x)), alone)
    assert {"fprop", "dgrad", "wgrad"} <= {
        r["role"] for r in watcher.rows if r["format"] == "no-sr"
    }
    assert fpqcli.check("log")


@pytest.mark.filterwarnings("ignore:emulate leaves these exact")
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss", "llama4_text", "granitemoe"])
def test_stacked_experts_compute_what_their_own_code_does(kind):
    model = language_model(kind, torch.float32, **ARCHITECTURES[kind])
    ids = torch.randint(1, 64, (2, 19), generator=torch.Generator().manual_seed(0))

    def run():
        return [loss := model(input_ids=ids, labels=ids).loss, gradients(model, loss)]

    exact = run()
    # With fp32 scales for each row, e4m3 changes a weight little, and the bf16 format not at all.
    with emulate(model, Recipe("nearly", wgrad=("bfloat16", "fp8:row")), include="*experts*"):
        found = run()
    assert_close(found[:1], exact[:1])
    assert 1e-4 < (found[1] - exact[1]).norm() / exact[1].norm() < 0.03


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_each_expert_is_a_linear_layer_on_its_own_tokens(fmt):
    model = language_model("qwen3_moe", torch.float32, **ARCHITECTURES["qwen3_moe"])
    experts, x, gradient = (
        model.model.layers[0].mlp.experts,
        gaussian(45, 64),
        gaussian(45, 64, seed=1),
    )
    choices = torch.tensor([0] * 7 + [3] * 38)[
        torch.randperm(45, generator=torch.Generator().manual_seed(0))
    ]
    with emulate(model, fmt, include="model.layers.0.mlp.experts.*"):
        (y := experts(x, choices[:, None], torch.ones(45, 1))).backward(gradient)
    for n in (0, 3):
        rows, (gate, up) = choices == n, experts.gate_up_proj[n].chunk(2)
        a, b = (decoded(x[rows], fmt) @ decoded(w, fmt).T for w in (gate, up))
        expected = by_oracle(nn.functional.silu(a) * b, experts.down_proj[n], gradient[rows], fmt)
        assert_close([y[rows], experts.down_proj.grad[n]], expected[::2], 1e-3)
    assert not experts.down_proj.grad[1:3].any()


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.out = nn.Parameter(gaussian(32, 32)), nn.Linear(32, 32)

    def forward(self, x):
        return self.out(x @ self.w)


def test_a_layer_that_cannot_be_emulated_is_an_error_unless_it_is_excluded():
    with pytest.raises(FpqError, match=r"cannot attach to these matrix parameters: w\."):
        emulate(Bare(), "nvfp4")
    assert emulate(Bare(), "nvfp4", exclude="w").layers == ["out"]
    attention = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    with pytest.raises(FpqError, match=r"self_attn\.in_proj_weight"):
        emulate(attention, "nvfp4")
    with torch.no_grad():
        exact = attention(x := gaussian(2, 8, 32))
        with emulate(attention, "nvfp4", exclude="self_attn.*"):
            assert not torch.allclose(attention(x), exact, atol=1e-2)
    layer = nvidia.LayerNormMLP(32, 64)
    with pytest.raises(FpqError, match="cannot emulate"), emulate(layer, "nvfp4"):
        layer(gaussian(8, 32))


def test_a_module_of_ones_own_is_emulated_once_it_is_named():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(gaussian(32, 64))

        def forward(self, x):
            return 2 * (x @ self.kernel)

    x, layer = gaussian(8, 32), Own()
    with emulate(layer, "nvfp4", layers={Own: "kernel.T"}):
        assert_close([layer(x)], [2 * decoded(x, "nvfp4") @ decoded(layer.kernel.T, "nvfp4").T])


def test_what_stays_exact_is_warned_of(monkeypatch):
    monkeypatch.setattr("fpqcli.models.emulating.seams.Gemm.were_compiled", False)
    model = Net(1)
    with pytest.warns(RuntimeWarning, match="no call of 2 of the layers"), emulate(model, "nvfp4"):
        model.layers[0].up_proj(gaussian(8, 32))
    with pytest.warns(RuntimeWarning, match=r"leaves these exact: 0\.weight"):
        emulate(nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(32, 32)), "nvfp4")
    with pytest.warns(RuntimeWarning, match="matches no layer"):
        emulate(model, "nvfp4", rules={"*.31.*": "mxfp8"})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Recipe("nvfp4"), "already means something"),
        (lambda: Recipe("a", fprop="nvfp4"), "two formats, for the input and the weight"),
        (lambda: Recipe("a", wgrad=("nvfp4", "nvfp5")), "nvfp5"),
        (lambda: emulate(Net(), Recipe("a", base="a")), "its own base"),
        (lambda: emulate(Net(), "nvfp4,mxfp8"), "one format or recipe"),
        (lambda: emulate(Net()), "one format or recipe"),
        (lambda: emulate(Net(), "nvfp4:trian"), "nvfp4"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(make, message):
    with pytest.raises(FpqError, match=message):
        make()


@pytest.mark.usefixtures("workdir")
def test_the_example_gives_an_encoders_output_cosine(monkeypatch):
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=64, intermediate_size=64, initializer_range=0.1, **sizes
    )
    torch.manual_seed(0)
    save_language_model(transformers.BertModel(config), "encoder")
    monkeypatch.setattr("sys.argv", ["", "encoder"])
    cosines = runpy.run_path(str(ROOT / "examples/emulate_embeddings.py"))["cosines"]
    assert 0.9 < cosines["nvfp4"] < 0.995 < cosines["mxfp8"] < 0.99999
