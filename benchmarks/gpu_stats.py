"""Times `fpq stats` on a GPU beside the CPU, on synthetic checkpoints in the page cache.

    python benchmarks/gpu_stats.py [--device cuda] [--layers 16] [--experts 1024]

Exits with 1 if the two give different figures. A missed target is printed, not an error.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import fpqcli
import synthetic

#: The least GB/s after start-up.
TARGETS = {"large tensors": 25, "experts": 10}


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def agree(found: fpqcli.Report, expected: fpqcli.Report) -> bool:
    return all(
        math.isclose(a[key], b[key], rel_tol=3e-6)
        if isinstance(b[key], float)
        else a[key] == b[key]
        for a, b in zip(found.tensors, expected.tensors, strict=True)
        for key in b
    )


def compare(name: str, folder: Path, device: str) -> bool:
    """The first run in this process starts torch and CUDA, and compiles the kernels."""
    found, expected = (fpqcli.stats(folder, device=where) for where in (device, "cpu"))
    if not agree(found, expected):
        print(f"WRONG: the figures of {name} differ between {device} and the CPU")
        return False
    size = sum(file.stat().st_size for file in folder.iterdir()) / 1e9
    print(f"\n{name}: {size:.1f} GB, MXFP8 and NVFP4, {found.document['backend']} kernels")
    for where in dict.fromkeys(("cpu", device, "auto")):
        command = [sys.executable, "-m", "fpqcli", "stats", str(folder), "--device", where]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        print(f"{f'whole process, --device {where}':<44}{time.perf_counter() - start:>8.2f} s")
    seconds = min(seconds_of(lambda: fpqcli.stats(folder, device=device)) for _ in range(2))
    rate, target = size / seconds, TARGETS[name]
    verdict = f"target {target} GB/s: {'met' if rate >= target else 'MISSED'}"
    label = f"stats after start-up, {name}"
    print(f"{label:<44}{seconds:>8.2f} s{rate:>7.1f} GB/s  {verdict}", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=16, help="of 436 MB each; 0 for one matrix")
    parser.add_argument("--experts", type=int, default=1024, help="of 3 MB each")
    options = parser.parse_args()
    checkpoints = {
        "large tensors": synthetic.dense(options.layers) or synthetic.experts(2, (1024, 1024)),
        "experts": synthetic.experts(options.experts, (768, 2048)),
    }
    for name, arrays in checkpoints.items():
        with tempfile.TemporaryDirectory() as folder:
            if not compare(name, synthetic.write(Path(folder), arrays), options.device):
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
