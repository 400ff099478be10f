"""Loads model folders with vLLM's own loader, on the CPU. It runs in vLLM's environment.

    python vllm_loader.py RESULTS FOLDER...

For each folder it writes RESULTS/NAME.safetensors, with each parameter of vLLM's model as the
loader left it and quantized ones decoded, or else RESULTS/NAME.txt with the error. The wheel's
kernels need a GPU, so the step that picks one is replaced, and no model is run.
"""

import os
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR", "HF_HUB_OFFLINE": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
os.environ["VLLM_MLA_DISABLE"] = "1"  # Its CPU attention has no such form.

import torch
import vllm.triton_utils
from safetensors.torch import save_file
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum

QUANTIZATION = "vllm.model_executor.layers.quantization"
SCHEMES = f"{QUANTIZATION}.compressed_tensors.schemes.compressed_tensors_"
EXPERTS = f"{QUANTIZATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def do_without_kernels():
    """Stands in for the choice of each kernel, which takes no part in reading the files."""
    for module, name in (
        (f"{SCHEMES}w4a4_nvfp4", "init_nvfp4_linear_kernel"),
        (f"{SCHEMES}w4a4_mxfp4", "init_mxfp4_linear_kernel"),
        (f"{SCHEMES}w8a8_mxfp8", "init_mxfp8_linear_kernel"),
        (f"{SCHEMES}w8a8_fp8", "init_fp8_linear_kernel"),
    ):
        setattr(import_module(module), name, MagicMock())
    for module, name in (
        (f"{EXPERTS}w4a4_nvfp4", "select_nvfp4_moe_backend"),
        (f"{EXPERTS}w8a8_mxfp8", "select_mxfp8_moe_backend"),
        (f"{EXPERTS}w8a8_fp8", "select_fp8_moe_backend"),
        (f"{QUANTIZATION}.mxfp4", "select_mxfp4_moe_backend"),
    ):
        setattr(import_module(module), name, MagicMock(return_value=(MagicMock(), MagicMock())))
    update = current_platform.check_and_update_config

    def update_without_triton(config):
        found, vllm.triton_utils.HAS_TRITON = vllm.triton_utils.HAS_TRITON, True
        update(config)
        vllm.triton_utils.HAS_TRITON = found

    current_platform.check_and_update_config = update_without_triton
    attention = AttentionBackendEnum.CPU_ATTN.get_path()  # It could not run with an FP8 cache.
    current_platform.get_attn_backend_cls = lambda *_, **__: attention
    # Otherwise vLLM starts a process for each architecture, only to import it.
    registry._run_in_subprocess = lambda inspect: inspect()


def load(folder, rendezvous):
    arguments = EngineArgs(folder, skip_tokenizer_init=True, enforce_eager=True, dtype="bfloat16")
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
        destroy_model_parallel()  # A model with experts needs groups that a dense one lacks.
        ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        for parameter in model.parameters():
            # All ones is NaN in every floating dtype, so what the loader skips will show.
            parameter.data.reshape(-1).view(torch.uint8).fill_(255)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return dict(model.named_parameters())


def decoded(parameters):
    """Applies the scales, with the one tensor scale that vLLM keeps for a fused layer."""
    found = {}
    for name, parameter in parameters.items():
        name, values = name.removesuffix("_packed"), parameter.data
        if name.endswith(("weight_scale", "weight_global_scale")):
            continue
        if (scales := parameters.get(f"{name}_scale")) is not None and name.endswith("weight"):
            if values.dtype == torch.uint8:
                values = E2M1[torch.stack([values & 15, values >> 4], -1).flatten(-2).long()]
            scales = scales.data
            scales = 2 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
            if scales.ndim < values.ndim:  # FP8 has a scale for each part, and the largest is kept.
                scales = scales.view(*values.shape[:-2], 1, -1).amax(-1, keepdim=True)
            for axis in (-1, -2):
                scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
            values = values.float() * scales
            if (divisor := parameters.get(f"{name}_global_scale")) is not None:
                divisor = divisor.data
                values /= (
                    divisor.max() if values.ndim == 2 else divisor.view(len(values), -1, 1)[:, :1]
                )
        found[name] = values.float().contiguous().clone()
    return found


def main(results, *folders):
    do_without_kernels()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLLM_CACHE_ROOT"] = scratch
        for folder in folders:
            result = Path(results, Path(folder).name)
            try:
                save_file(decoded(load(folder, Path(scratch, "ranks"))), f"{result}.safetensors")
            except Exception:
                Path(f"{result}.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
