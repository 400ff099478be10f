"""Writes the sample checkpoints beside this file, or into the folder given. Seeded."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from fpq_kernels import quantize

HIDDEN, INTERMEDIATE, KEY_VALUE, VOCABULARY, LAYERS = 128, 288, 64, 500, 4
OUTLIER_CHANNELS = {37: 40.0, 200: 25.0, 411: 60.0}


def bf16(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.float32)).bfloat16()


def model() -> dict[str, torch.Tensor]:
    """Llama-shaped, with tails that grow heavier with depth."""
    random = np.random.RandomState(0)
    shapes = {
        "self_attn.q_proj": (HIDDEN, HIDDEN),
        "self_attn.k_proj": (KEY_VALUE, HIDDEN),
        "self_attn.v_proj": (KEY_VALUE, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
        "mlp.up_proj": (INTERMEDIATE, HIDDEN),
        "mlp.down_proj": (HIDDEN, INTERMEDIATE),
    }
    tensors = {"model.embed_tokens.weight": random.normal(0, 0.05, (VOCABULARY, HIDDEN))}
    for layer in range(LAYERS):
        for name, shape in shapes.items():
            weight = 0.02 * random.standard_t(12 - 2 * layer, shape)
            tensors[f"model.layers.{layer}.{name}.weight"] = weight
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = random.normal(1, 0.1, HIDDEN)
    tensors["model.norm.weight"] = random.normal(1, 0.1, HIDDEN)
    return {name: bf16(values) for name, values in tensors.items()}


def activations() -> dict[str, torch.Tensor]:
    """Two sequences of 96 tokens. The second ends after 64, and is padded with zeros."""
    x = np.random.RandomState(1).normal(0, 1, (2, 96, 512))
    for channel, factor in OUTLIER_CHANNELS.items():
        x[..., channel] *= factor
    x[1, 64:] = 0
    return {"layers.0.mlp.input": bf16(x)}


def mixed_export(original: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Attention as MXFP8 and MLPs as NVFP4, under ModelOpt's names."""
    tensors = {}
    for name, weight in original.items():
        if not name.endswith("_proj.weight"):
            tensors[name] = weight
        elif ".mlp." in name:
            # Engines fuse the gate and up projections, so the two share a tensor scale.
            fused = {name, name.replace("gate_", "up_"), name.replace("up_", "gate_")}
            amax = max(original[other].abs().max() for other in fused).float().reshape(1)
            tensors[name], tensors[f"{name}_scale"], _ = quantize(weight, "nvfp4", amax=amax)
            tensors[f"{name}_scale_2"] = (amax / (6 * 448)).reshape(())
        else:
            tensors[name], scale, _ = quantize(weight, "mxfp8")
            tensors[f"{name}_scale"] = scale.view(torch.uint8)
    return tensors


def main(folder: Path) -> None:
    original = model()
    (folder / "mixed").mkdir(parents=True, exist_ok=True)
    save_file(original, folder / "model.safetensors")
    save_file(activations(), folder / "activations.safetensors")
    save_file(mixed_export(original), folder / "mixed" / "model.safetensors")
    layers = {
        name.removesuffix(".weight"): {"quant_algo": "W4A16_NVFP4" if ".mlp." in name else "MXFP8"}
        for name in original
        if name.endswith("_proj.weight")
    }
    quantization = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
    }
    config = {"model_type": "llama", "quantization_config": quantization}
    (folder / "mixed" / "config.json").write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
