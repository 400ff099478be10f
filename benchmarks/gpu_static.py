"""What the Triton kernels compile to, for each NVIDIA target. Needs no GPU.

    python benchmarks/gpu_static.py [--all] [--target 90]

Prints SASS instructions per element, the widest load and store, registers and spills, and exits
with 1 past a budget. Counts rank designs; they are not timings. docs/gpu.md has the method.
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
from fpq_kernels.gpu.launch import Job
from fpq_kernels.gpu.tiling import Memory
from fpq_kernels.groups import GroupedGeometry

TARGETS = (80, 89, 90, 100, 120)
SIDE = 16384
#: The kernels that have a budget in every recipe. "careful" is the second launch of `measure`,
#: and "blocks" gives each block's error, for the block map and the worst blocks.
JOBS = ("quantize", "measure", "careful", "blocks")
#: The most instructions per element of each of `JOBS`, rowwise in bf16, on sm_90 and sm_100.
RECIPES = {
    "mxfp8": (9, 22, 36, 37),
    "nvfp4": (20, 30, 44, 46),
    "nvfp4:2d": (20, 28, 44, 46),
    "nvfp4:1x32": (21, 31, 44, 47),
    "nvfp4:rowscaled": (22, 37, 48, 48),
    "nvfp4:rht": (30, 54, 63, 65),
    "nvfp4:sr": (33, 47, 57, 60),
    "nvfp4:4over6": (50, 62, 73, 75),
    "mxfp8:2d": (9, 22, 36, 37),
    "mxfp6": (22, 26, 38, 40),
    "mxfp4": (17, 26, 38, 40),
    "fp8": (11, 30, 44, 44),
    "fp8:row": (14, 27, 38, 45),
    "fp8:1x128": (14, 28, 41, 45),
    "fp8:128x128": (12, 26, 41, 44),
}
BUDGETED_TARGETS = (90, 100)


@dataclass(frozen=True)
class Case:
    job: str
    format: str = "nvfp4"
    #: "rowwise", "columnwise", or "ragged" for rows that no vector fits.
    walk: str = "rowwise"

    def plan(self, arch: int) -> Job:
        side = SIDE - (self.walk == "ragged")
        fmt, memory = parse_format(self.format), Memory(torch.bfloat16, (side, 1))
        geometry = Geometry(fmt, (side, side), self.walk == "columnwise")
        match self.job:
            case "quantize":
                return plans.quantize(geometry, memory, arch)[0]
            case "measure" | "careful":
                return plans.measure(geometry, memory, arch).jobs[self.job == "careful"]
            case "blocks":
                return plans.list_blocks(geometry, memory, arch, errors_only=True)
            case "describe":
                return plans.describe(geometry.matrix, memory, arch).jobs[0]
            case "quantize_both":
                columnwise = Geometry(fmt, (side, side), True)
                return plans.quantize_squares([geometry, columnwise], memory, arch)
            case "groups":
                return plans.quantize_squares([GroupedGeometry(geometry, 8)], memory, arch)
        return getattr(plans, self.job)(geometry, memory, arch)

    def rounds(self, job: Job) -> float:
        """How often a program goes round its loops over tiles, if it has any."""
        tiles = (SIDE // job.spec.tile_rows) * (SIDE // 128)
        return max(1.0, tiles / job.programs)


BUDGETS = {
    **{
        Case(job, name): budget
        for name, budgets in RECIPES.items()
        for job, budget in zip(JOBS, budgets, strict=True)
    },
    Case("quantize", "nvfp4", "columnwise"): 22,
    Case("quantize", "mxfp4", "columnwise"): 19,
    Case("quantize", "mxfp8", "ragged"): 19,
    Case("quantize_both", "mxfp8"): 18,
    Case("quantize_both", "nvfp4"): 36,
    Case("groups", "mxfp8"): 10,
    Case("groups", "nvfp4"): 19,
    Case("fake_quantize", "mxfp8"): 12,
    Case("fake_quantize", "nvfp4"): 25,
    Case("dequantize", "mxfp8"): 10,
    Case("dequantize", "nvfp4"): 15,
    Case("find_amax", "nvfp4"): 6,
    Case("find_amax", "nvfp4:rht"): 12,
    Case("describe"): 28,
}
#: Without `--all`, only the kernels of the two main formats are compiled.
MAIN = [Case(job, name) for job in ("quantize", "measure") for name in ("mxfp8", "nvfp4")]


@dataclass(frozen=True)
class Figures:
    per_element: float
    load_bits: int
    store_bits: int
    registers: int
    spill_bytes: int


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", path]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def read_figures(listing: str, elements: int, rounds: float = 1.0) -> Figures:
    """What lies outside every loop is shared among the `rounds` that a program makes."""
    line = r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(?!NOP)([A-Z][\w.]*)([^;]*)"
    code = [(int(at, 16), op, rest) for at, op, rest in re.findall(line, listing, re.M)]
    usage = re.search(r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", listing)
    if not code or usage is None:
        raise ValueError("cuobjdump's listing has no instructions or no resource usage")
    jumps = ((at, re.search(r"0x([0-9a-f]+)", rest)) for at, op, rest in code if op[:3] == "BRA")
    loops = [range(int(to[1], 16), at + 1) for at, to in jumps if to and int(to[1], 16) < at]
    repeated = sum(any(at in loop for loop in loops) for at, _, _ in code)
    count = repeated + (len(code) - repeated) / (rounds if repeated else 1)

    def widest(name: str) -> int:
        sizes = (
            re.search(r"\.[US]?(8|16|64|128|256)\b", op) for _, op, _ in code if op[:4] == name
        )
        return max((int(size[1]) if size else 32 for size in sizes), default=0)

    registers, stack, local = map(int, usage.groups())
    return Figures(count / elements, widest("LDG."), widest("STG."), registers, stack + local)


def faults(case: Case, arch: int, figures: Figures) -> Iterator[str]:
    if arch in BUDGETED_TARGETS and figures.per_element > BUDGETS[case]:
        yield f"over {BUDGETS[case]} instructions per element"
    if figures.spill_bytes:
        yield "spills"
    side = "store" if case.job == "dequantize" else "load"
    if case.walk == "rowwise" and getattr(figures, f"{side}_bits") < 128:
        yield f"no 128-bit {side}s"


def figures_of(case: Case, arch: int) -> Figures:
    job = case.plan(arch)
    listing = disassemble(job.compile().asm["cubin"])
    return read_figures(listing, job.spec.depth * job.spec.run, case.rounds(job))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="every kernel and recipe")
    parser.add_argument("--target", type=int, action="append", help="such as 90; repeatable")
    options = parser.parse_args()

    row = "{:<7}{:<15}{:<17}{:<11}{:>12}{:>7}{:>6}{:>6}{:>10}{:>7}  {}"
    print(f"Triton {triton.__version__}")
    header = "target kernel format walk per_element budget load store registers spills"
    print(row.format(*header.split(), "").rstrip())
    cases = list(BUDGETS) if options.all else MAIN
    work = [(case, arch) for arch in options.target or TARGETS for case in cases]
    failures = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda pair: figures_of(*pair), work)
        for (case, arch), figures in zip(work, results, strict=True):
            found = list(faults(case, arch, figures))
            failures += bool(found)
            cells = (
                *(f"sm_{arch}", case.job, case.format, case.walk, f"{figures.per_element:.1f}"),
                BUDGETS[case] if arch in BUDGETED_TARGETS else "",
                *(figures.load_bits, figures.store_bits, figures.registers, figures.spill_bytes),
                f"FAIL: {', '.join(found)}" if found else "",
            )
            print(row.format(*cells).rstrip(), flush=True)
    print(f"{failures} past a budget" if failures else "All within budget")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
