"""Counts what a call asks of torch, and how often it would wait for a GPU."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@contextmanager
def counting_waits():
    """Gives a list with the thread of each call that brings values from a device to the host."""
    waits = []

    def counted(method):
        return lambda *args: waits.append(threading.current_thread()) or method(*args)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__"):
            patch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
        yield waits
