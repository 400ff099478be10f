"""What the CPU kernels are timed against."""

import torch
from compressed_tensors.compressors import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file
from torch import Tensor
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import (
    NVFP4Tensor,
    nvfp4_quantize,
    per_tensor_amax_to_scale,
)


def _rounded(y: Tensor, mantissa_bits: int, min_normal: float, largest: float) -> Tensor:
    """Rounding by a magic addend, which Inductor vectorises; it does not vectorise FP8 casts."""
    y = y.clamp(-largest, largest)
    binade = (y.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=min_normal)
    magic = binade * (1.5 * 2.0 ** (23 - mantissa_bits))
    return (y + magic) - magic


def _sums(x: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Only the two sums that SQNR needs: far less than `measure` gives."""
    return x.square().sum(-1).sum(), (x - q).square().sum(-1).sum()


def fused_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.reshape(-1, 32).float()
    ratio = blocks.abs().amax(-1, keepdim=True) * (1 / 448)
    exponent = (ratio.view(torch.int32) + 0x7FFFFF) & 0x7F800000
    encode = (0x7F000000 - exponent).view(torch.float32)
    return _sums(blocks, _rounded(blocks * encode, 3, 2.0**-6, 448) * exponent.view(torch.float32))


def fused_nvfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.reshape(-1, 16).float()
    block_amax = blocks.abs().amax(-1, keepdim=True)
    tensor_scale = block_amax.amax() / 2688
    scale = _rounded(block_amax / (6 * tensor_scale), 3, 2.0**-6, 448) * tensor_scale
    encode = (1 / scale).clamp(max=3e38)
    return _sums(blocks, _rounded(blocks * encode, 1, 1.0, 6) * scale)


def torchao_quantize_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    return to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)


def torchao_quantize_nvfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))


def torchao_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scale, data = torchao_quantize_mxfp8(x)
    return _sums(x.float(), to_dtype(data, scale, torch.float8_e4m3fn, 32, torch.float32))


def torchao_nvfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    tensor = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    return _sums(x.float(), tensor.dequantize(torch.float32))


def compressed_tensors_sums(quantized: str, original: str) -> tuple[Tensor, Tensor]:
    state = {name.removeprefix("w."): tensor for name, tensor in load_file(quantized).items()}
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    q = NVFP4PackedCompressor.decompress(state, scheme)["weight"].float()
    return _sums(load_file(original)["w.weight"].float(), q)
