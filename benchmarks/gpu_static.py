"""What the Triton kernels compile to, for each NVIDIA target. Needs no GPU.

    python benchmarks/gpu_static.py [--all] [--target 90]

Prints SASS instructions per element, the widest load and store, registers and spills, and exits
with 1 past a budget. A count is the whole kernel, rare branches included, over the elements that
one thread takes. Counts rank designs; they are not timings.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import triton

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))

from fpq_kernels.formats import parse_format
from fpq_kernels.geometry import Geometry
from fpq_kernels.gpu import plans
from fpq_kernels.gpu.launch import Job, compile_kernel

TARGETS = (80, 89, 90, 100, 120)
SIDE = 16384
FORMATS = ("mxfp8", "mxfp8:e5m2", "mxfp4", "nvfp4", "nvfp4:2d")
WALKS = ("rowwise", "columnwise", "ragged")


@dataclass(frozen=True)
class Case:
    kernel: str
    format: str = ""
    walk: str = "rowwise"
    dtype: torch.dtype = torch.bfloat16

    def job(self, arch: int) -> Job:
        shape = (SIDE - 1, SIDE - 1) if self.walk == "ragged" else (SIDE, SIDE)
        memory = plans.Memory(self.dtype, (shape[1], 1))
        if self.kernel == "clear_amax":
            return plans.clear_amax(arch)
        if not self.format:
            return getattr(plans, self.kernel)(shape, memory, arch)
        geometry = Geometry(parse_format(self.format), shape, self.walk == "columnwise")
        if self.kernel == "quantize":
            return plans.quantize(geometry, memory, arch)[0]
        return getattr(plans, self.kernel)(geometry, memory, arch)


#: The most instructions per element, by target.
BUDGETS = {
    Case("quantize", "mxfp8"): {90: 10, 100: 10},
    Case("quantize", "nvfp4"): {90: 20, 100: 13},
    Case("measure", "mxfp8"): {90: 32, 100: 32},
    Case("measure", "nvfp4"): {90: 32, 100: 32},
}
#: What `measure` is tuned toward. Missing it is printed, and only passing the budget fails.
MEASURE_GOAL = 30


@dataclass(frozen=True)
class Figures:
    per_element: float
    load_bits: int
    store_bits: int
    registers: int
    spill_bytes: int


def cases(everything: bool) -> Iterator[Case]:
    """Every kernel, for the two main formats. `everything`: for each format, walk and dtype."""
    yield Case("clear_amax")
    for dtype in (torch.bfloat16, torch.float16, torch.float32)[: 3 if everything else 1]:
        for kernel in ("find_amax", "describe"):
            for walk in ("rowwise", "ragged") if everything else WALKS[:1]:
                yield Case(kernel, "", walk, dtype)
        for kernel in ("quantize", "dequantize", "measure"):
            for name in FORMATS if everything else ("mxfp8", "nvfp4"):
                for walk in WALKS if everything else WALKS[:1]:
                    yield Case(kernel, name, walk, dtype)


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", path]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def read_figures(listing: str, elements: int) -> Figures:
    opcodes = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", listing, re.M)
    usage = re.search(r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", listing)
    if not opcodes or usage is None:
        raise ValueError("cuobjdump's listing has no instructions or no resource usage")

    def widest(name: str) -> int:
        sizes = (re.search(r"\.[US]?(8|16|64|128|256)\b", op) for op in opcodes if op[:4] == name)
        return max((int(size[1]) if size else 32 for size in sizes), default=0)

    registers, stack, local = map(int, usage.groups())
    count = sum(opcode != "NOP" for opcode in opcodes)
    return Figures(count / elements, widest("LDG."), widest("STG."), registers, stack + local)


def faults(case: Case, arch: int, figures: Figures) -> Iterator[str]:
    budget = BUDGETS.get(case, {}).get(arch)
    if budget is not None and figures.per_element > budget:
        yield f"over {budget} instructions per element"
    if figures.spill_bytes:
        yield "spills"
    if case.walk == "rowwise" and case.kernel != "clear_amax":
        side = "store" if case.kernel == "dequantize" else "load"
        if getattr(figures, f"{side}_bits") < 128:
            yield f"no 128-bit {side}s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="every format, walk and dtype")
    parser.add_argument("--target", type=int, action="append", help="such as 90; repeatable")
    options = parser.parse_args()

    row = "{:<7}{:<12}{:<12}{:<12}{:<10}{:>12}{:>7}{:>6}{:>6}{:>10}{:>7}  {}"
    print(f"Triton {triton.__version__}")
    header = "target kernel format walk dtype per_element budget load store registers spills"
    print(row.format(*header.split(), "").rstrip())
    failures = 0
    for arch in options.target or TARGETS:
        jobs = {case: case.job(arch) for case in cases(options.all)}
        cubins = (compile_kernel(job.kernel, job.spec).asm["cubin"] for job in jobs.values())
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            listings = pool.map(disassemble, cubins)
        for (case, job), listing in zip(jobs.items(), listings, strict=True):
            figures = read_figures(listing, job.spec.depth * job.spec.run)
            found = list(faults(case, arch, figures))
            failures += bool(found)
            note = f"FAIL: {', '.join(found)}" if found else ""
            if case.kernel == "measure" and case in BUDGETS and figures.per_element > MEASURE_GOAL:
                note = note or f"misses the goal of {MEASURE_GOAL}"
            cells = (
                f"sm_{arch}",
                case.kernel,
                case.format,
                case.walk,
                job.spec.dtype,
                f"{figures.per_element:.1f}",
                BUDGETS.get(case, {}).get(arch, ""),
                figures.load_bits,
                figures.store_bits,
                figures.registers,
                figures.spill_bytes,
                note,
            )
            print(row.format(*cells).rstrip(), flush=True)
    print(f"{failures} past a budget" if failures else "All within budget")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
