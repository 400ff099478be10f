"""Runs the GPU tests and benchmarks, offline and within ten minutes, and writes one report.

    python benchmarks/gpu_report.py [--output gpu-report.md] [--rehearse]

Exits with 1 if a test fails, a result is wrong or a part runs out of time. A missed target is
reported, not an error. `--rehearse` runs every part, small, on the CPU.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_VERDICT = re.compile(r"^(.*?)\s{2,}(\S.*?)\s+target (.*): (met|MISSED)$", re.MULTILINE)
_ENVIRONMENT = """
from fpqcli.workflows.selftest import environment
for name, fact in environment().items(): print(f"{name}: {fact}")
"""


class Part(NamedTuple):
    title: str
    #: The arguments of a Python process.
    arguments: Sequence[str]
    limit_s: float


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    output: str


def parts(rehearse: bool) -> list[Part]:
    """The limits add up to less than ten minutes. Later parts reuse the tests' kernels."""
    tests = ["-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
    kernels, stats = ["benchmarks/gpu.py", "--no-rivals"], ["benchmarks/gpu_stats.py"]
    models = ["benchmarks/gpu_models.py"]
    if rehearse:
        models += ["--device", "cpu", "--width", "64"]
        tests += ["tests/kernels/gpu/test_launch.py", "-k", "importing_the_package"]
        kernels += ["--device", "cpu", "--size", "128", "--seconds", "0"]
        stats += ["--device", "cpu", "--layers", "0", "--experts", "2"]
    else:
        # Compiling the kernels is what takes the time, so every core has a process.
        tests += ["tests/kernels/gpu", "-m", "gpu", "-n", "auto", "--maxprocesses", "16"]
    return [
        Part("Tests", tests, 230),
        Part("Kernels", kernels, 130),
        Part("fpq stats", stats, 95),
        Part("eval, GPTQ and watch", models, 110),
        Part("Environment", ["-c", _ENVIRONMENT], 20),
    ]


def missing(rehearse: bool) -> str | None:
    """What this Python lacks. Without a GPU the tests would be skipped, and so seem to pass."""
    try:
        for module in ("fpq_kernels.cpu._native", "xdist", "hypothesis", "ml_dtypes", "torchao"):
            if find_spec(module) is None:
                raise ModuleNotFoundError(name=module)
    except ModuleNotFoundError as error:
        return f'has no {error.name}: run `pip install -e ".[dev]"` with it'
    if rehearse:
        return None
    import torch

    return None if torch.cuda.is_available() else "finds no CUDA device: `--rehearse` needs none"


def run(part: Part) -> Outcome:
    settings = {"HF_HUB_OFFLINE": "1"}
    if "pytest" in part.arguments:
        settings["OMP_NUM_THREADS"] = "1"  # There is a process for each core.
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-u", *part.arguments],
        cwd=ROOT,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=part.limit_s)
            verdict = "FAILED" if process.returncode else "passed"
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGKILL)
            output, verdict = process.communicate()[0], "STOPPED before its end"
    return Outcome(verdict, time.monotonic() - started, output.strip())


def markdown(outcomes: dict[str, Outcome], rehearse: bool) -> str:
    lines = [f"# fpq GPU report, {date.today()}", ""]
    if rehearse:
        lines += [
            "This is a rehearsal on the CPU: no GPU was used, and its figures mean nothing.",
            "",
        ]
    lines += ["| Part | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {title} | {o.verdict} | {o.seconds:.0f} |" for title, o in outcomes.items()]
    lines += ["", "The targets are for an H100 or H200. The sections below head the figures.", ""]
    lines += ["| Work | Figures | Target | Result |", "|---|---|---|---|"]
    for outcome in outcomes.values():
        for work, figures, target, result in _VERDICT.findall(outcome.output):
            lines.append(
                f"| {work} | {', '.join(re.split(r'  +', figures))} | {target} | {result} |"
            )
    for title, outcome in outcomes.items():
        lines += ["", f"## {title}", "", "````text", outcome.output, "````"]
    return "\n".join(lines) + "\n"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--rehearse", action="store_true", help="small, and on the CPU")
    options = parser.parse_args(argv)
    if problem := missing(options.rehearse):
        parser.error(f"{sys.executable} {problem}. `make gpu-report GPU_PYTHON=...` names another.")
    outcomes = {}
    for part in parts(options.rehearse):
        outcome = outcomes[part.title] = run(part)
        print(f"{part.title}: {outcome.verdict} in {outcome.seconds:.0f} s", flush=True)
        options.output.write_text(markdown(outcomes, options.rehearse))
    print(f"Wrote {options.output}")
    return int(any(outcome.verdict != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
