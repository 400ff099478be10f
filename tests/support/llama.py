"""A tiny Llama's checkpoint as a dict of tensors, in which a test plants a fault."""

import json
from pathlib import Path

import torch

from fpq_kernels import quantize
from support.cli import report, saved
from support.tensors import gaussian

ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
#: Above every weight's amax, so that fused layers can share it.
AMAX = 0.125
INPUT_AMAX = 8.0


def settings_for(method, excluded=()):
    excluded = ["lm_head", *excluded]
    if method == "fp8":
        return {"weight_block_size": [32, 32], "modules_to_not_convert": excluded}
    if method == "modelopt":
        return {"quant_algo": "NVFP4", "ignore": excluded}
    group = {"targets": ["Linear"], "weights": NVFP4}
    group["input_activations"] = NVFP4 | {"dynamic": "local"}
    return {"config_groups": {"group_0": group}, "ignore": excluded}


def stored(method, module, weight):
    if method == "fp8":
        scale = torch.full([-(-n // 32) for n in weight.shape], AMAX / 448)
        codes = (weight.float() * 448 / AMAX).to(torch.float8_e4m3fn)
        return {f"{module}.weight": codes, f"{module}.weight_scale_inv": scale}
    data, scales, _ = quantize(weight, "nvfp4", amax=AMAX)
    names, values = ("weight", "weight_scale_2", "input_scale"), (AMAX / 2688, INPUT_AMAX / 2688)
    if method == "compressed-tensors":
        names = "weight_packed", "weight_global_scale", "input_global_scale"
        values = 2688 / AMAX, 2688 / INPUT_AMAX
    arrays = dict(zip(names, (data, *(torch.tensor([v]) for v in values)), strict=True))
    return {f"{module}.{k}": v for k, v in (arrays | {"weight_scale": scales}).items()}


class Model:
    """`layers` are the linear layers of each block. Those whose names end in `plain` stay bf16."""

    def __init__(self, method, layers=(*ATTENTION, *MLP), plain=(), excluded=(), depth=2, **config):
        self.method = method
        self.settings = {"quant_method": method} | settings_for(method, excluded)
        self.config = {"model_type": "llama", "num_hidden_layers": depth} | config
        self.config.setdefault("tie_word_embeddings", False)
        self.original, self.arrays = {}, {}
        for module in ("model.embed_tokens", "lm_head"):
            self.add(module, quantized=False)
        for n in range(depth):
            for norm in ("input_layernorm", "post_attention_layernorm"):
                name = f"model.layers.{n}.{norm}.weight"
                self.original[name] = torch.ones(64, dtype=torch.bfloat16)
                self.arrays[name] = self.original[name].clone()
            for module in (f"model.layers.{n}.{layer}" for layer in layers):
                self.add(module, not module.endswith(tuple(plain)))

    def add(self, module, quantized):
        weight = (gaussian(64, 64, seed=len(self.original)) * 0.02).bfloat16()
        self.original[f"{module}.weight"] = weight
        own = stored(self.method, module, weight) if quantized else {}
        self.arrays |= own or {f"{module}.weight": weight.clone()}

    def remove(self, part):
        self.arrays = {name: value for name, value in self.arrays.items() if part not in name}

    def save(self):
        saved("m/model.safetensors", self.arrays)
        saved("original/model.safetensors", self.original)
        config = self.config | {"quantization_config": self.settings}
        Path("m/config.json").write_text(json.dumps(config))

    def findings(self, *args, severity="error"):
        """Lint's findings as pairs of a code and a name. The exit status must agree with them."""
        self.save()
        found = report("lint", "m", *args, status=None)
        assert found["passed"] == all(f["severity"] != "error" for f in found["findings"])
        self.messages = " ".join(f["message"] for f in found["findings"])
        return [(f["code"], f["name"]) for f in found["findings"] if f["severity"] == severity]

    def codes(self, *args, **options):
        return {code for code, _ in self.findings(*args, **options)}
