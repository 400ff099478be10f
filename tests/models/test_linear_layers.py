"""Every kind of layer gives the figures of the same arithmetic in plain nn.Linear layers."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.mx_formats.utils import to_blocked

import fpqcli
from fpqcli.models.local_tensors import dense
from support import nvidia
from support.models import language_model
from support.tensors import gaussian
from support.watching import assert_layer_is, logged

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize(
    "kind",
    [
        *("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear", "OpsGroupedLinear"),
        *("ColumnParallelLinear", "TEFusedMLP"),
    ],
)
def test_nvidias_layers_are_read_through_their_norms_and_activations(kind):
    torch.manual_seed(0)
    model, seen = nn.ModuleDict({"layer": getattr(nvidia, kind)(64, 32)}), {}
    for name, twin in model.layer.plain.items():
        twin.register_forward_hook(
            lambda m, a, y, name=name: (y.retain_grad(), seen.update({name: (a[0], m.weight, y)}))[
                1
            ]
        )
    extra = {"m_splits": [32, 0, 64]} if kind.endswith("GroupedLinear") else {}
    with fpqcli.watch(model, "log", formats="mxfp8"), fpqcli.capture(model, "dump"):
        output = model.layer(gaussian(96, 64), **extra)
        (output[0] if isinstance(output, tuple) else output).square().sum().backward()
    dump = load_file("dump/rank_0/step_000000.safetensors")
    assert len(logged()) == 9 * len(seen) == 4.5 * len(dump)
    for name, (x, weight, y) in seen.items():
        assert_layer_is(logged(), f"layer{name}", x.detach(), weight, y.grad)
        torch.testing.assert_close(dump[f"layer{name}.output_grad"], y.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*cannot attach")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 32}),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 64, "head_dim": 32}),
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_each_experts_inputs_and_gradients_multiply_to_its_weights_gradient(kind, settings):
    model = language_model(kind, torch.float32, num_hidden_layers=1, pad_token_id=0, **settings)
    tokens = torch.arange(1, 41)[None]
    with fpqcli.watch(model, "log", formats="mxfp8"), fpqcli.capture(model, "dump"):
        model(tokens, labels=tokens).loss.backward()
    dump, rows = load_file("dump/rank_0/step_000000.safetensors"), logged()
    ((name, stack),) = ((n, m) for n, m in model.named_modules() if n.endswith("experts"))
    first, second = (
        p.grad if kind == "qwen3_moe" else p.grad.mT for p in (stack.gate_up_proj, stack.down_proj)
    )
    halves = (first[:, ::2], first[:, 1::2]) if kind == "gpt_oss" else first.chunk(2, 1)
    for role, gradients in zip(("gate", "up", "down"), (*halves, second), strict=True):
        for expert, expected in enumerate(gradients):
            layer = f"{name}.{expert}.{role}_proj"
            found = dump[f"{layer}.output_grad"].T @ dump[f"{layer}.input"]
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
            (row,) = (r for r in rows if (r["name"], r["role"]) == (layer, "wgrad"))
            assert row["l2_norm"] == pytest.approx(float(expected.norm()), rel=1e-4)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(gaussian(64, 32))

    def forward(self, x):
        return x @ self.kernel


def test_an_unknown_matrix_is_listed_until_its_module_is_named():
    model, x = nn.Sequential(nn.Linear(64, 64), Own()), gaussian(32, 64)
    with pytest.warns(RuntimeWarning, match=r"1\.kernel"), fpqcli.watch(model, "first"):
        model(x)
    assert "1.kernel" in fpqcli.stats("first").findings[0].message
    for n, key in enumerate((Own, "1")):
        with fpqcli.watch(model, f"log{n}", layers={key: "kernel.T"}) as watcher:
            (y := model(x)).square().sum().backward()
        assert watcher.findings == []
        assert_layer_is(watcher.rows, "1", model[0](x).detach(), model[1].kernel.T, 2 * y.detach())
    with pytest.raises(fpqcli.FpqError, match="has a matrix named 'weight'"):
        fpqcli.watch(model, "log", layers={Own: "weight"})


def test_conv1d_is_measured_along_its_inputs():
    from transformers.pytorch_utils import Conv1D

    model, x = Conv1D(32, 64), gaussian(32, 64)
    with fpqcli.watch(model, "log") as watcher:
        (y := model(x)).square().sum().backward()
    assert_layer_is(watcher.rows, "", x, model.weight.T, 2 * y.detach())


def test_a_weight_with_an_axis_of_projections_is_one_layer():
    """torchtitan 0.4 holds gate and up as [2, F, D], and returns [..., 2, F]."""

    class Stacked(nn.Linear):
        def forward(self, x):
            return (x @ self.weight.flatten(0, 1).T).unflatten(-1, (2, -1))

    model, x = Stacked(64, 64, False), gaussian(32, 64)
    model.weight = nn.Parameter(gaussian(64, 64, seed=1).view(2, 32, 64))
    with fpqcli.watch(model, "log") as watcher, fpqcli.capture(model, "dump"):
        (y := model(x)).square().sum().backward()
    assert_layer_is(watcher.rows, "", x, model.weight.flatten(0, 1), 2 * y.detach().flatten(1))
    assert load_file("dump/rank_0/step_000000.safetensors")["output_grad"].shape == (32, 64)


def test_torchtitans_grouped_linear_is_a_layer_for_each_expert():
    class GroupedLinear(nn.Module):
        def forward(self, input_RI, offsets_E):
            parts = input_RI.tensor_split(offsets_E[:-1].tolist())
            products = [x @ w.flatten(0, 1).T for x, w in zip(parts, self.weight, strict=True)]
            return torch.cat(products).unflatten(-1, (2, -1))

    model, x = GroupedLinear(), gaussian(96, 64).bfloat16()
    stack = gaussian(192, 64, seed=1).bfloat16()
    model.group_size, model.weight = 3, nn.Parameter(stack.view(3, 2, 32, 64))
    with fpqcli.watch(model, "log", formats="mxfp8") as watcher:
        (y := model(x, torch.tensor([32, 32, 96]))).square().sum().backward()
    assert {row["name"] for row in watcher.rows} == {"0", "2"}
    operands = x[32:], stack[128:], 2 * y.detach()[32:].flatten(1)
    assert_layer_is(watcher.rows, "2", *(operand.float() for operand in operands))


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_a_weight_that_torchtitan_quantized_as_it_gathered_is_read_from_its_operands(fmt):
    original = gaussian(128, 64)
    if fmt == "nvfp4":
        theirs = NVFP4Tensor.to_nvfp4(original, 16, original.abs().max() / 2688)
        held = {"weight_qdata_fprop": theirs.qdata, "weight_amax": original.abs().max()}
        held["weight_scale_fprop"] = to_blocked(theirs.scale)
    else:
        theirs = MXTensor.to_mx(original, torch.float8_e4m3fn)
        held = {"weight_qdata_dgrad_NK": theirs.qdata}
        held["weight_scale_fprop_swizzled"] = to_blocked(theirs.scale)
    weight = torch.empty(128, 64).as_subclass(type("Unsharded", (torch.Tensor,), {}))
    weight.operands = SimpleNamespace(**held)
    torch.testing.assert_close(dense(weight).float(), theirs.dequantize(torch.float32))
