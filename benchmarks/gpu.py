"""Checks the GPU kernels against the reference, then times them. Runs offline, from a checkout.

    python benchmarks/gpu.py [--size 16384]

Exits with 1 if a result is wrong, before any timing. A missed target is printed, not an error: the
targets are for an H100 at 16384x16384. `--device cpu` rehearses the script on the C++ kernels.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))

from fpq_kernels import dequantize, measure, quantize
from fpq_kernels.backend import select_backend
from fpq_kernels.formats import parse_format
from fpq_kernels.reference import casts, codec

FORMATS = ("mxfp8", "mxfp8:e5m2", "mxfp4", "nvfp4", "nvfp4:2d")
#: Rowwise `quantize`'s share of the bandwidth of a copy.
TARGET_SHARES = {"mxfp8": 0.9, "nvfp4": 0.8}
TARGET_SMALL_CALL_US = 10
#: No rival starts compiling later than this, so that the whole run fits in five minutes.
LAST_START_S = 220

Call = Callable[[], object]


def same_bits(a: Tensor, b: Tensor) -> bool:
    if a.dtype.itemsize > 1:
        a, b = (torch.where(t.isnan(), torch.nan, t) for t in (a.cpu(), b.cpu()))
    return torch.equal(a.view(torch.uint8).to(b.device), b.view(torch.uint8))


def close(name: str, a: object, b: object) -> bool:
    if not (isinstance(a, float) and isinstance(b, float)):
        return a == b
    return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-5 if name.endswith("_db") else 0)


def small_faults(device: str, backend: str) -> Iterator[str]:
    """Every format and walk, on ordinary values and on any bits at all, against the CPU."""
    random = torch.Generator().manual_seed(0)
    walks = [((192, 256), False, "swizzled"), ((256, 192), True, "padded")]
    for fmt, (shape, columnwise, layout) in product(
        FORMATS, [*walks, ((67, 133), False, "compact")]
    ):
        ordinary = torch.randn(shape, generator=random).bfloat16()
        any_bits = torch.randint(-(2**15), 2**15, shape, generator=random).short()
        how = {"columnwise": columnwise, "scale_layout": layout}
        for x in (ordinary, any_bits.view(torch.bfloat16)):
            case = f"{fmt} {list(shape)} {how}"
            expected = quantize(x, fmt, backend="reference", **how)
            actual = quantize(x.to(device), fmt, backend=backend, **how)
            if not all(map(same_bits, actual, expected)):
                yield f"quantize {case}"
            decode = partial(dequantize, format=fmt, shape=shape, dtype=x.dtype, **how)
            stored = [tensor.to(device) for tensor in expected]
            if not same_bits(
                decode(*stored, backend=backend), decode(*expected, backend="reference")
            ):
                yield f"dequantize {case}"
            found = asdict(measure(x.to(device), fmt, columnwise=columnwise, backend=backend))
            wanted = asdict(measure(x, fmt, columnwise=columnwise, backend="reference"))
            if wrong := [name for name in wanted if not close(name, found[name], wanted[name])]:
                yield f"measure {case}: {', '.join(wrong)}"


def large_faults(x: Tensor, backend: str) -> Iterator[str]:
    """The tensor that is timed, against the reference on its device, a band at a time."""
    for fmt, columnwise in product(TARGET_SHARES, (False, True)):
        data, scale_inv, amax = quantize(x, fmt, columnwise=columnwise, backend=backend)
        fine = same_bits(amax, x.abs().max().float().reshape(1))
        if columnwise and fmt == "mxfp8":
            data, scale_inv = data.T, scale_inv.T
        fixed = amax if fmt == "nvfp4" else None
        for parts in zip(
            *(t.split(1024) for t in (x.T if columnwise else x, data, scale_inv)), strict=True
        ):
            expected = quantize(parts[0], fmt, amax=fixed, backend="reference")
            fine &= all(map(same_bits, parts[1:], expected))
        if not fine:
            yield f"quantize {fmt} {list(x.shape)} columnwise={columnwise}"


def seconds_per_call(call: Call, device: torch.device, duration_s: float) -> float:
    """The median of five batches. Within a batch the host does not wait for the device."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    batch(1)
    calls = max(1, round(duration_s / 5 / batch(3)))
    return statistics.median(batch(calls) for _ in range(5))


def moved_bytes(x: Tensor, fmt: str, reads: int) -> int:
    spec = parse_format(fmt)
    return reads * x.nbytes + x.numel() * spec.element.bits // 8 + x.numel() // spec.block_cols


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


def verdict(met: bool, target: str) -> str:
    return f"target {target}: {'met' if met else 'MISSED'}"


def time_everything(x: Tensor, options: argparse.Namespace, started: float) -> None:
    timed = partial(seconds_per_call, device=x.device, duration_s=options.seconds)
    backend = options.backend
    copy_s = timed(partial(torch.empty_like(x).copy_, x))

    def report(label: str, seconds: float, moved: int, target: float | None = None) -> None:
        share = (moved / seconds) / (2 * x.nbytes / copy_s)
        note = "" if target is None else verdict(share >= target, f"{target:.0%}")
        line = (
            f"{label:<44}{seconds * 1e6:>11.1f}{moved / seconds / 1e9:>9.0f}{share:>9.0%}  {note}"
        )
        print(line.rstrip(), flush=True)

    print(f"\n{f'bf16 {list(x.shape)}':<44}{'us':>11}{'GB/s':>9}{'of copy':>9}")
    report("copy", copy_s, 2 * x.nbytes)
    for fmt, columnwise in product(FORMATS, (False, True)):
        how = {"format": fmt, "columnwise": columnwise, "backend": backend}
        label = f"{fmt} {'columnwise' if columnwise else 'rowwise'}"
        reads = 2 if parse_format(fmt).has_tensor_scale else 1  # The amax pass reads x too.
        for layout in ("compact", "swizzled"):
            out = quantize(x, scale_layout=layout, **how)
            seconds = timed(partial(quantize, x, scale_layout=layout, out=out, **how))
            target = None if columnwise or layout != "compact" else TARGET_SHARES.get(fmt)
            report(f"quantize {label} {layout}", seconds, moved_bytes(x, fmt, reads), target)
        decode = partial(dequantize, *quantize(x, **how), dtype=x.dtype, **how)
        report(f"dequantize {label}", timed(decode), moved_bytes(x, fmt, 1))
        report(f"measure {label}", timed(partial(measure, x, **how)), reads * x.nbytes)
    kernels = select_backend(backend, str(x.device))
    report("describe", timed(partial(kernels.describe, kernels.from_tensor(x))), x.nbytes)

    print("\nSmall calls with out=")
    for fmt, shape in product(TARGET_SHARES, ((32, 128), (32, 4096))):
        small = x.new_ones(shape)
        out = quantize(small, fmt, backend=backend)
        us = timed(partial(quantize, small, fmt, out=out, backend=backend)) * 1e6
        note = verdict(us < TARGET_SMALL_CALL_US, f"{TARGET_SMALL_CALL_US} us")
        print(f"{f'quantize {fmt} {list(shape)}':<44}{us:>11.1f}{'':>20}{note}", flush=True)

    if options.rivals:
        print(
            "\nOthers' rowwise quantize, by the same count of bytes. Their results are not checked."
        )
    for (name, build), fmt in product(RIVALS.items(), TARGET_SHARES) if options.rivals else ():
        try:
            if time.monotonic() - started > LAST_START_S:
                raise TimeoutError("out of time")
            reads = 2 if parse_format(fmt).has_tensor_scale else 1
            report(f"{name}: {fmt}", timed(build(x, fmt)), moved_bytes(x, fmt, reads))
        except Exception as error:  # A rival that is missing or broken must not end the run.
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            print(f"{f'{name}: {fmt}':<44}skipped: {reason}", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backend", help="by default triton on a GPU, and cpu on the CPU")
    parser.add_argument("--size", type=int, default=16384, help="rows and columns")
    parser.add_argument("--seconds", type=float, default=0.25, help="spent on each timing")
    parser.add_argument("--rivals", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args(argv)
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device. `--device cpu --size 1024` rehearses without one.")
    if options.size <= 0 or options.size % 128:
        parser.error("--size must be a positive multiple of 128")
    options.backend = options.backend or ("triton" if device.type == "cuda" else "cpu")

    about = f"{options.backend} back end, torch {torch.__version__}"
    if device.type == "cuda":
        import triton

        if not select_backend("triton", options.device).has_kernels(parse_format("mxfp8")):
            parser.error("the Triton kernels need an NVIDIA GPU of compute capability 8.0 or more")
        about = f"{torch.cuda.get_device_name(device)}, {about}, Triton {triton.__version__}"
    print(about, flush=True)

    torch.manual_seed(0)
    x = torch.randn(options.size, options.size, dtype=torch.bfloat16, device=device)
    for check in (small_faults(options.device, options.backend), large_faults(x, options.backend)):
        if faults := list(check):
            print(*(f"WRONG: {fault}" for fault in faults), sep="\n")
            return 1
    print("Bytes, counts and sums agree with the reference.", flush=True)
    time_everything(x, options, started)
    print(f"\nFinished in {time.monotonic() - started:.0f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
