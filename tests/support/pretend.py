"""Makes the command believe that there is one GPU, whose memory is main memory."""

import torch

from fpq_kernels import transfer
from fpq_kernels.backend import select_backend
from fpqcli.measuring.gpu import streaming
from fpqcli.runtime import devices
from fpqcli.workflows import selftest


def pretend_gpu(monkeypatch, backend, piece_bytes=4096):
    """`backend` takes CPU tensors, and is what "cuda" selects."""
    to = torch.Tensor.to

    def select(name, device="cpu", threads=None):
        return backend if device.startswith("cuda") else select_backend(name, device, threads)

    def move(x, *args, **options):
        return x if args and str(args[0]).startswith("cuda") else to(x, *args, **options)

    monkeypatch.setattr(devices, "_torch_has_cuda", lambda: True)
    monkeypatch.setattr(devices, "_driver_device_count", lambda: 1)
    monkeypatch.setattr(devices, "select_backend", select)
    monkeypatch.setattr(selftest, "select_backend", select)
    monkeypatch.setattr(torch.Tensor, "to", move)
    monkeypatch.setattr(streaming, "Uploader", lambda _: transfer.Uploader("cpu", piece_bytes))
    monkeypatch.setattr(streaming, "own_stream", lambda _: transfer.own_stream("cpu"))
    monkeypatch.setattr(streaming, "free_bytes", lambda _: 1 << 40)
