"""What the GPU kernels are timed against. Each function gives a call that quantizes x rowwise."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fpq_kernels.formats import parse_format
from fpq_kernels.reference import casts, codec

Call = Callable[[], object]


def compiled_reference(x: Tensor, fmt: str) -> Call:
    spec = parse_format(fmt)

    def reference(x: Tensor) -> tuple[Tensor, ...]:
        result = codec.quantize(x.float(), spec, "bfloat16", None, 0)
        data = casts.pack(spec.element, casts.encode(spec.element, result.elements))
        return data, result.scales.code, result.amax

    return partial(torch.compile(reference), x)


def compiled_torchao(x: Tensor, fmt: str) -> Call:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    def mxfp8(x: Tensor) -> object:
        return to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)

    def nvfp4(x: Tensor) -> object:
        return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))

    return partial(torch.compile(mxfp8 if fmt == "mxfp8" else nvfp4), x)


def transformer_engine(x: Tensor, fmt: str) -> Call:
    from transformer_engine.pytorch.constants import TE_DType
    from transformer_engine.pytorch.tensor import mxfp8_tensor, nvfp4_tensor

    if torch.cuda.get_device_capability(x.device) < (10, 0):
        raise RuntimeError("its MXFP8 and NVFP4 recipes need a Blackwell GPU")
    if fmt == "nvfp4":
        return partial(nvfp4_tensor.NVFP4Quantizer(rowwise=True, columnwise=False), x)
    element = TE_DType[torch.float8_e4m3fn]
    return partial(mxfp8_tensor.MXFP8Quantizer(element, rowwise=True, columnwise=False), x)


RIVALS = {
    "reference, compiled": compiled_reference,
    "torchao, compiled": compiled_torchao,
    "Transformer Engine": transformer_engine,
}
