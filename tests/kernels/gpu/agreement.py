"""Compares the Triton back end, on any device, with the reference on the CPU."""

import torch

from fpq_kernels import dequantize, measure, quantize
from support.tensors import assert_same_bits, assert_same_measurement


def restrided(x, how, device):
    """The same values on the device, laid out as asked. What lies between them is huge."""
    x = x.to(device)
    rows, cols = x.shape
    if how == "dense":
        return x
    if how == "transposed":
        return x.T.contiguous().T
    if how == "repeated":
        return x[:1].expand(x.shape)
    first, step, spare = {"window": (8, 1, 24), "offset": (1, 1, 8), "gaps": (0, 2, 3)}[how]
    room = x.new_full((rows, cols * step + spare), 60000.0)
    return room[:, first : first + cols * step : step].copy_(x)


def dirty(results, device):
    """Buffers for `out=`, in which a byte that is not written shows."""
    buffers = tuple(torch.empty_like(result, device=device) for result in results)
    for buffer in buffers:
        buffer.view(torch.uint8).fill_(0x5A)
    return buffers


def assert_same_bytes(x, fmt, **how):
    how = {"seed": 0} | how
    expected = quantize(x.cpu(), fmt, backend="reference", **how)
    actual = quantize(x, fmt, backend="triton", out=dirty(expected, x.device), **how)
    for name, a, b in zip(("data", "scale_inv", "amax"), actual, expected, strict=True):
        assert_same_bits(a, b, f"{name} of {list(x.shape)} with {how}")
    return expected


def assert_same_decoding(stored, fmt, device, **how):
    assert_same_bits(
        dequantize(*(tensor.to(device) for tensor in stored), fmt, backend="triton", **how),
        dequantize(*stored, fmt, backend="reference", **how),
        f"dequantized with {how}",
    )


def assert_same_sums(x, fmt, **how):
    assert_same_measurement(
        measure(x, fmt, backend="triton", **how), measure(x.cpu(), fmt, backend="reference", **how)
    )
