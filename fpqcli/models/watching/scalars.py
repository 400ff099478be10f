"""The numbers that a job records beside its watched steps, such as its loss."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpqcli.errors import FpqError
from fpqcli.results.rows import Row


class Scalars:
    """Copies each number from its device without waiting, and gives it out once it has arrived."""

    def __init__(self) -> None:
        self._pending: list[tuple[int, dict[str, Any], list[Any]]] = []

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """Takes numbers that `require_numbers` has passed."""
        copies, events = dict(values), []
        for name, value in values.items():
            if isinstance(value, Tensor):
                local = getattr(value, "_local_tensor", value).detach()
                copies[name] = local.to("cpu", non_blocking=local.is_cuda, copy=True)
                if local.is_cuda:
                    events.append(torch.cuda.current_stream(local.device).record_event())
        self._pending.append((step, copies, events))

    def flush(self, write: Callable[[list[Row]], None], wait: bool = False) -> None:
        """Writes the numbers that have arrived, or with `wait` all of them."""
        while self._pending and (wait or all(event.query() for event in self._pending[0][2])):
            step, values, events = self._pending.pop(0)
            for event in events:
                event.synchronize()
            write([{"step": step} | {name: float(value) for name, value in values.items()}])


def require_numbers(values: Mapping[str, Any]) -> None:
    """Raises for anything but single real numbers. It reads no tensor's value."""
    for name, value in values.items():
        is_tensor = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
        is_array = isinstance(value, np.ndarray) and value.ndim == 0
        if name == "step":
            raise FpqError("record gives each number its step, so none can be named step.")
        if not (is_tensor or is_array or isinstance(value, numbers.Real)):
            shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
            raise FpqError(
                f"record takes single numbers, but {name} is a {type(value).__name__}{shape}."
            )
