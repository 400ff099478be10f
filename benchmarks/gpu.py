"""Checks the GPU kernels against the reference, then times them. Runs offline, from a checkout.

    python benchmarks/gpu.py [--size 16384]

Exits with 1 if a result is wrong, before any timing. A missed target is printed, not an error: the
targets are for an H100 or H200 at 16384x16384. `--device cpu` rehearses it on the C++ kernels.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))

from fpq_kernels import dequantize, fake_quantize, measure, quantize, quantize_both
from fpq_kernels.backend import select_backend
from fpq_kernels.formats import parse_format
from gpu_rivals import RIVALS, Call

MAIN_FORMATS = ("mxfp8", "nvfp4")
FORMATS = (
    *(*MAIN_FORMATS, "mxfp4", "nvfp4:2d", "nvfp4:rht", "nvfp4:sr", "nvfp4:4over6"),
    *("fp8", "fp8:row", "fp8:1x128", "fp8:128x128"),
)
#: The least share of a copy's bandwidth that `quantize` should reach, by format and `columnwise`.
#: Rowwise, that is what 0.2.0 reached on an H200, less three points for noise.
TARGET_SHARES = {
    ("mxfp8", False): 0.97,
    ("nvfp4", False): 0.90,
    ("nvfp4", True): 0.85,
    ("mxfp4", True): 0.85,
}
#: The most time that these may take to quantize, over plain NVFP4's.
TARGET_OVER_NVFP4 = dict.fromkeys(("nvfp4:rht", "nvfp4:sr", "fp8:1x128"), 1.5)
TARGET_MEASURE_US = {"mxfp8": 320, "nvfp4": 480}
#: The most time that a 32x128 `quantize` with `out=` may take, over `Tensor.copy_`.
TARGET_SMALL_CALL = 1.2
#: No rival starts compiling later than this.
LAST_START_S = 220


def same_bits(a: Tensor, b: Tensor) -> bool:
    if a.dtype.itemsize > 1:
        a, b = (torch.where(t.isnan(), torch.nan, t) for t in (a.cpu(), b.cpu()))
    return torch.equal(a.view(torch.uint8).to(b.device), b.view(torch.uint8))


def close(name: str, a: object, b: object) -> bool:
    if not (isinstance(a, float) and isinstance(b, float)):
        return a == b
    return math.isclose(
        a, b, rel_tol=2e-6, abs_tol=1e-5 if name.endswith(("_db", "log2_std")) else 0
    )


def small_faults(device: str, backend: str) -> Iterator[str]:
    """Every format and orientation. On a GPU, the threads compile their kernels side by side."""
    with ThreadPoolExecutor(None if device != "cpu" else 1) as pool:
        ways = product(FORMATS, (False, True))
        for faults in pool.map(lambda way: list(faults_of(*way, device, backend)), ways):
            yield from faults


def faults_of(fmt: str, columnwise: bool, device: str, backend: str) -> Iterator[str]:
    """On ordinary values and on any bits at all, against the reference on the CPU."""
    random, shape = torch.Generator().manual_seed(0), (192, 256)
    ordinary = torch.randn(shape, generator=random).bfloat16()
    any_bits = torch.randint(-(2**15), 2**15, shape, generator=random).short()
    how = {"columnwise": columnwise, "scale_layout": "padded"}
    case = f"{fmt} {list(shape)} {how}"
    for x in (ordinary, any_bits.view(torch.bfloat16)):
        expected = quantize(x, fmt, seed=0, backend="reference", **how)
        actual = quantize(x.to(device), fmt, seed=0, backend=backend, **how)
        if not all(map(same_bits, actual, expected)):
            yield f"quantize {case}"
        decode = partial(dequantize, format=fmt, shape=shape, dtype=x.dtype, **how)
        stored = [tensor.to(device) for tensor in expected]
        if not same_bits(decode(*stored, backend=backend), decode(*expected, backend="reference")):
            yield f"dequantize {case}"
        found = asdict(measure(x.to(device), fmt, columnwise=columnwise, backend=backend))
        wanted = asdict(measure(x, fmt, columnwise=columnwise, backend="reference"))
        if wrong := [name for name in wanted if not close(name, found[name], wanted[name])]:
            yield f"measure {case}: {', '.join(wrong)}"


def large_faults(x: Tensor, backend: str) -> Iterator[str]:
    """The tensor that is timed, against the reference on its device, a band at a time."""
    for fmt, columnwise in product(MAIN_FORMATS, (False, True)):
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


def moved_bytes(x: Tensor, fmt: str, reads: int, copies: int = 1) -> int:
    spec = parse_format(fmt)
    scales = x.numel() // spec.block_cols if spec.scale_bytes == 1 else 0
    return reads * x.nbytes + copies * (x.numel() // spec.element.codes_per_byte + scales)


def passes(fmt: str) -> int:
    """How often x is read: an amax of the tensor or of its rows takes a pass of its own."""
    return 1 + parse_format(fmt).needs_amax_pass


def verdict(met: bool, target: str) -> str:
    return f"target {target}: {'met' if met else 'MISSED'}"


class Timer:
    """Prints times beside that of a copy of x."""

    def __init__(self, x: Tensor, seconds: float) -> None:
        self.timed = partial(seconds_per_call, device=x.device, duration_s=seconds)
        copy = partial(torch.empty_like(x).copy_, x)
        self.bandwidth = 2 * x.nbytes / self.timed(copy)
        print(f"\n{f'bf16 {list(x.shape)}':<44}{'us':>11}{'GB/s':>9}{'of copy':>9}")
        self.report("copy", copy, 2 * x.nbytes)

    def report(
        self, label: str, call: Call, moved: int, judge: Callable[[float], str] = lambda _: ""
    ) -> float:
        """`judge` gives the verdict on the seconds that are returned."""
        seconds = self.timed(call)
        figures = f"{seconds * 1e6:>11.1f}{moved / seconds / 1e9:>9.0f}"
        share = moved / seconds / self.bandwidth
        print(f"{label:<44}{figures}{share:>9.0%}  {judge(seconds)}".rstrip(), flush=True)
        return seconds


def time_formats(x: Tensor, timer: Timer, backend: str) -> None:
    nvfp4_s = math.inf
    for fmt, columnwise in product(FORMATS, (False, True)):
        how = {"format": fmt, "columnwise": columnwise, "backend": backend}
        label = f"{fmt} {'columnwise' if columnwise else 'rowwise'}"
        moved = moved_bytes(x, fmt, passes(fmt))
        judge = partial(judge_quantize, fmt, columnwise, moved / timer.bandwidth, nvfp4_s)
        for layout in ("compact", "swizzled")[: 2 if (fmt, columnwise) in TARGET_SHARES else 1]:
            out = quantize(x, scale_layout=layout, **how)
            call = partial(quantize, x, scale_layout=layout, out=out, **how)
            seconds = timer.report(f"quantize {label} {layout}", call, moved, judge)
            if (fmt, columnwise, layout) == ("nvfp4", False, "compact"):
                nvfp4_s = seconds
        if fmt in MAIN_FORMATS:
            decode = partial(dequantize, *quantize(x, **how), dtype=x.dtype, **how)
            timer.report(f"dequantize {label}", decode, moved_bytes(x, fmt, 1))
        most_us = None if columnwise else TARGET_MEASURE_US.get(fmt)
        judge = partial(judge_microseconds, most_us)
        timer.report(f"measure {label}", partial(measure, x, **how), passes(fmt) * x.nbytes, judge)


def judge_quantize(
    fmt: str, columnwise: bool, ideal_s: float, nvfp4_s: float, seconds: float
) -> str:
    """`ideal_s` is the time that its bytes take at the bandwidth of a copy."""
    if share := TARGET_SHARES.get((fmt, columnwise)):
        return verdict(ideal_s / seconds >= share, f"{share:.0%}")
    most = None if columnwise else TARGET_OVER_NVFP4.get(fmt)
    return verdict(seconds <= most * nvfp4_s, f"{most}x nvfp4") if most else ""


def judge_microseconds(most: float | None, seconds: float) -> str:
    return "" if most is None else verdict(seconds * 1e6 <= most, f"{most} us")


def time_other_calls(x: Tensor, timer: Timer, backend: str) -> None:
    ragged, faulty = x[1:, 1:].contiguous(), x.clone()
    faulty[1, 1], faulty[64:67] = torch.nan, faulty[64:67] * 1e-25
    ends = torch.arange(1, 5, dtype=torch.int32, device=x.device) * (len(x) // 4)
    for fmt in MAIN_FORMATS:
        reads, how = passes(fmt), {"format": fmt, "backend": backend}
        for label, call, moved in (
            ("quantize_both", partial(quantize_both, x), moved_bytes(x, fmt, reads, 2)),
            ("fake_quantize", partial(fake_quantize, x), (reads + 1) * x.nbytes),
            ("quantize in 4 groups", partial(quantize, x, groups=ends), moved_bytes(x, fmt, reads)),
            ("quantize with odd sides", partial(quantize, ragged), moved_bytes(x, fmt, reads)),
            ("measure with NaN and faint rows", partial(measure, faulty), reads * x.nbytes),
        ):
            timer.report(f"{label} {fmt}", partial(call, **how), moved)
    kernels = select_backend(backend, str(x.device))
    timer.report("describe", partial(kernels.describe, kernels.from_tensor(x)), x.nbytes)


def time_small_calls(x: Tensor, timer: Timer, backend: str) -> None:
    print(f"\n{'Small calls with out=':<44}{'us':>11}{'copy_':>9}{'ratio':>9}")
    for fmt, shape in product(MAIN_FORMATS, ((32, 128), (32, 4096))):
        small = x.new_ones(shape)
        out, copy = quantize(small, fmt, backend=backend), partial(small.clone().copy_, small)
        ours, theirs = (
            timer.timed(partial(quantize, small, fmt, out=out, backend=backend)),
            timer.timed(copy),
        )
        note = verdict(ours <= TARGET_SMALL_CALL * theirs, f"{TARGET_SMALL_CALL}x")
        figures = f"{ours * 1e6:>11.1f}{theirs * 1e6:>9.1f}{ours / theirs:>9.2f}"
        label = f"quantize {fmt} {list(shape)}"
        print(f"{label:<44}{figures}  {note if shape == (32, 128) else ''}".rstrip(), flush=True)


def time_rivals(x: Tensor, timer: Timer, started: float) -> None:
    print("\nOthers' rowwise quantize, by the same count of bytes. Their results are not checked.")
    for (name, build), fmt in product(RIVALS.items(), MAIN_FORMATS):
        try:
            if time.monotonic() - started > LAST_START_S:
                raise TimeoutError("out of time")
            timer.report(f"{name}: {fmt}", build(x, fmt), moved_bytes(x, fmt, passes(fmt)))
        except Exception as error:  # A rival that is missing or broken must not end the run.
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            print(f"{f'{name}: {fmt}':<44}skipped: {reason}", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backend", help="by default triton on a GPU, and cpu on the CPU")
    parser.add_argument("--size", type=int, default=16384, help="rows and columns")
    parser.add_argument("--seconds", type=float, default=0.2, help="spent on each timing")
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
    timer = Timer(x, options.seconds)
    for part in (time_formats, time_other_calls, time_small_calls):
        part(x, timer, options.backend)
    if options.rivals:
        time_rivals(x, timer, started)
    print(f"\nFinished in {time.monotonic() - started:.0f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
