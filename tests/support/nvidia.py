"""Stand-ins for the layers of Transformer Engine 2.21 and of Megatron.

Each has the class name, attributes and signature of the real one. Its arithmetic runs through
`plain`, a twin made of nn.Linear layers with the same parameters, which gives the expected values.
"""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional


class _Base(nn.Module):
    def twin(self, name, inputs, outputs, bias=True):
        layer = nn.Linear(inputs, outputs, bias)
        vars(self).setdefault("plain", {})[name] = layer
        return layer

    def add_norm(self, width, normalization):
        self.normalization, self.eps, self.zero_centered_gamma = normalization, 1e-5, True
        self.layer_norm_weight = nn.Parameter(torch.rand(width))
        self.layer_norm_bias = nn.Parameter(torch.rand(width))

    def norm(self, x):
        is_rms = self.normalization == "RMSNorm"
        x = x if is_rms else x - x.mean(-1, keepdim=True)
        x = (
            x
            * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
            * (1 + self.layer_norm_weight)
        )
        return x if is_rms else x + self.layer_norm_bias


class Linear(_Base):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.in_features, self.out_features, self.parallel_mode = inputs, outputs, None
        self.weight_names, self.weight = ["weight"], self.twin("", inputs, outputs).weight

    def forward(self, inp, is_first_microbatch=None):
        return self.plain[""](inp)


class LayerNormLinear(_Base):
    """With `parameters_split` and `return_layernorm_output`."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.in_features, self.weight_names = inputs, ["query_weight", "key_weight"]
        halves = self.twin("", inputs, outputs).weight.detach().chunk(2)
        self.query_weight, self.key_weight = map(nn.Parameter, halves)
        self.add_norm(inputs, "LayerNorm")

    def forward(self, inp, is_first_microbatch=None):
        return self.plain[""](normalized := self.norm(inp)), normalized


class LayerNormMLP(_Base):
    def __init__(self, inputs, outputs):
        super().__init__()
        first, second = self.twin(".fc1", inputs, 128), self.twin(".fc2", 64, outputs)
        self.fc1_weight, self.fc1_bias, self.fc2_weight = first.weight, first.bias, second.weight
        self.activation, self.activation_params, self.set_parallel_mode = "swiglu", None, False
        self.add_norm(inputs, "RMSNorm")

    def forward(self, inp, is_first_microbatch=None):
        gate, linear = self.plain[".fc1"](self.norm(inp)).chunk(2, -1)
        return self.plain[".fc2"](functional.silu(gate) * linear)


class GroupedLinear(_Base):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.num_gemms = 3
        for n in range(3):
            self.register_parameter(f"weight{n}", self.twin(f".{n}", inputs, outputs).weight)

    def forward(self, inp, m_splits, is_first_microbatch=None):
        parts = zip(self.plain.values(), inp.split(m_splits), strict=True)
        return torch.cat([layer(part) for layer, part in parts if len(part)])


class ColumnParallelLinear(_Base):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = self.twin("", inputs, outputs, False).weight
        self.tp_group = SimpleNamespace(size=lambda: 2, rank=lambda: 1)

    def forward(self, input_, weight=None, runtime_gather_output=None):
        return self.plain[""](input_), None


class TEFusedMLP(_Base):
    """Megatron's. It never calls its two layers."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.config = SimpleNamespace(activation_func=functional.silu, gated_linear_unit=True)
        self.linear_fc1, self.linear_fc2 = Linear(inputs, 128), Linear(64, outputs)
        self.linear_fc1.bias = self.linear_fc1.plain[""].bias
        vars(self)["plain"] = {f".{name}": layer.plain[""] for name, layer in self.named_children()}

    def forward(self, hidden_states):
        gate, linear = self.plain[".linear_fc1"](hidden_states).chunk(2, -1)
        return self.plain[".linear_fc2"](functional.silu(gate) * linear), None


def OpsGroupedLinear(inputs, outputs):
    """The class of te.ops, which counts its experts under another name."""
    layer = GroupedLinear(inputs, outputs)
    layer.num_groups = vars(layer).pop("num_gemms")
    return layer
