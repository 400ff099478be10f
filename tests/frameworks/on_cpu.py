"""Lets Megatron and torchtitan run on a CPU. Neither's layers or optimizers are changed."""

import contextlib
import functools

import torch
from torch.nn import functional


def megatron():
    """Megatron names CUDA wherever it makes a tensor or forks its random state."""
    from megatron.core import tensor_parallel
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils

    def nothing(*_, **__):
        return None

    def on_cpu(make, *args, **options):
        return make(
            *args, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {})
        )

    def type_name(x, *args, **options):
        found = real_type(x, *args, **options)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    real_type, torch.Tensor.type = torch.Tensor.type, type_name
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = torch.cuda.Stream = random._set_cuda_rng_state = nothing
    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, functools.partial(on_cpu, getattr(torch, name)))
    tensor_parallel.model_parallel_cuda_manual_seed = torch.manual_seed
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    moe_utils.te_general_gemm = None


def torchtitan():
    """Flex attention has no backward pass on a CPU."""
    from torchtitan.models.common.attention import FlexAttention
    from torchtitan.models.common.decoder import Decoder

    def attention(_, *tensors, scale=None, **__):
        q, k, v = (x.transpose(1, 2) for x in tensors[:3])
        options = {"is_causal": True, "scale": scale, "enable_gqa": True}
        return (
            functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).contiguous()
        )

    FlexAttention.forward = attention
    Decoder.get_attention_masks = lambda *_, **__: None
