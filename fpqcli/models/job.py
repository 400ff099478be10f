"""Small facts about the job that a model runs in, and checks of the arguments that describe it."""

import os
import re

import torch

from fpq_kernels.transfer import indexed
from fpqcli.errors import FpqError
from fpqcli.runtime.launch import ranks
from fpqcli.runtime.memory import memory_limit


def rank_and_size() -> tuple[int, int]:
    """This process's rank, and the number of ranks, which is 0 if nothing gives it."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    settings = {name: os.environ.get(name) or "0" for name in ("RANK", "WORLD_SIZE")}
    for name, setting in settings.items():
        if not setting.isdecimal():
            raise FpqError(f"{name} must be a whole number, not {setting!r}.")
    return int(settings["RANK"]), int(settings["WORLD_SIZE"])


def chosen_device(device: str) -> str:
    """Resolves "auto", and gives a GPU its index. Running a model is enough work for any GPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and ranks().local_size > 1:
        device = f"cuda:{ranks().local_rank % torch.cuda.device_count()}"
    return indexed(device)


def first_line(error: BaseException) -> str:
    """An exception's class and the first line of its message, to quote within a sentence."""
    words = str(error).strip().partition("\n")[0].rstrip(".")
    return words if isinstance(error, FpqError) else f"{type(error).__name__}: {words}"


def memory_of(device: str) -> int:
    """The bytes of memory that work on this device can have at most."""
    return memory_limit() if device == "cpu" else torch.cuda.mem_get_info(device)[1]


def require_not_out_of_memory(error: BaseException, device: str) -> None:
    """Raises a plain message if torch's error means that an allocation failed."""
    if isinstance(error, torch.OutOfMemoryError):
        raise FpqError(
            f"{device} ran out of memory. Lower --length, or use --device cpu."
        ) from None
    if isinstance(error, RuntimeError) and re.search("can't allocate memory|bad_alloc", str(error)):
        raise FpqError("the machine ran out of memory. Lower --length or --steps.") from None


def has_fast_bfloat16(device: str) -> bool:
    """Without it fp32 is many times faster. fp16 is no choice: gradients underflow in it."""
    if device == "cpu":
        return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
    with torch.cuda.device(device):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
