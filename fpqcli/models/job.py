"""Small facts about the job that a model runs in, and checks of the arguments that describe it."""

import os

import torch

from fpq_kernels.transfer import indexed
from fpqcli.errors import FpqError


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
    return indexed(device)


def first_line(error: BaseException) -> str:
    """An exception's class and the first line of its message, to quote within a sentence."""
    words = str(error).strip().partition("\n")[0].rstrip(".")
    return words if isinstance(error, FpqError) else f"{type(error).__name__}: {words}"
