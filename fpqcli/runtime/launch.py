"""Finds out whether torchrun started this process, without importing torch."""

import os
from pathlib import Path

from fpqcli.runtime.ranks import ALONE, Ranks

_MARK = "TORCHELASTIC_RUN_ID"
_DIVIDED = ("stats", "check", "lint", "eval", "quantize")
_joined: list[Ranks] = []


def ranks() -> Ranks:
    """The torchrun job that this process has joined, or a job of one rank."""
    return _joined[0] if _joined else ALONE


def takes_part(command: str) -> bool:
    """Joins any torchrun job, and says whether this rank should run the command."""
    if _MARK not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1" or _is_inherited():
        return True
    if command not in _DIVIDED:
        return os.environ.get("RANK", "0") == "0"
    from fpqcli.runtime.torchrun import TorchRanks

    _joined.append(TorchRanks())
    return True


def _is_inherited() -> bool:
    """A training job may run fpq from one of its ranks. To wait for the others would hang."""
    try:
        variables = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
    except OSError:
        return False
    return any(variable.startswith(f"{_MARK}=".encode()) for variable in variables)
