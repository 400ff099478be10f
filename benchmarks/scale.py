"""Memory, scaling, overlap and interrupts on large checkpoints. Linux only.

    python benchmarks/scale.py [--folder DIR] [SECTION ...]

It needs 60 GB of disk, and enough memory to keep a 10 GB checkpoint in the page cache. Each figure
is of a whole `fpq` process. With --folder the checkpoints are kept for the next run.
"""

import argparse
import compileall
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import fpq_kernels
import fpqcli
import synthetic

FPQ = [sys.executable, "-m", "fpqcli"]
ROUNDS = 3
#: Each has more than 2^31 elements.
HUGE = {"square": (46400, 46400), "wide": (64, 33_555_456), "tall": (8_388_864, 256)}
#: Those of Qwen3-30B-A3B, and ones so small that Python is nearly all of the work.
EXPERT, TINY = (768, 2048), (64, 128)


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def dense(self, layers: int) -> Path:
        return synthetic.write(self.folder / f"dense-{layers}", synthetic.dense(layers))

    def tiny(self, count: int) -> Path:
        return synthetic.write(self.folder / f"tiny-{count}", synthetic.experts(count, TINY))

    def huge(self, kind: str) -> Path:
        arrays = {"model.layers.0.mlp.down_proj.weight": ("BF16", HUGE[kind])}
        return synthetic.write(self.folder / kind, arrays)

    def quantized(self, source: Path, fmt: str = "nvfp4") -> Path:
        if not (target := source.with_name(f"{source.name}-{fmt}")).exists():
            fpq("quantize", source, "--format", fmt, "--output", target)
        return target

    def quantize_command(self, source: Path) -> list[object]:
        return ["quantize", source, "--format", "nvfp4", "--output", self.folder / "out", "--force"]

    def commands(self, source: Path) -> dict[str, list[object]]:
        stored, both = self.quantized(source), ["--orientation", "both"]
        return {
            "stats": ["stats", source, *both],
            "check": ["check", source, *both, "--min", "sqnr_db=10"],
            "stats --reference": ["stats", stored, "--reference", source, *both],
            "check --reference": ["check", stored, "--reference", source, *both, "--min", "gain=0"],
            "lint": ["lint", stored],
            "lint --reference": ["lint", stored, "--reference", source],
            "quantize": self.quantize_command(source),
        }

    def memory(self) -> None:
        for label, source in (("10 GB", self.dense(24)), *((k, self.huge(k)) for k in HUGE)):
            for name, args in self.commands(source).items():
                start = time.perf_counter()
                peak = peak_megabytes(*args)
                show(f"{name}, {label} ({time.perf_counter() - start:.1f} s)", peak, "MB", 400)

    def growth(self) -> None:
        pairs = {
            "bytes": (self.dense(2), self.dense(20)),
            "tensors": (self.tiny(5_000), self.tiny(50_000)),
        }
        for what, sources in pairs.items():
            small, large = map(self.commands, sources)
            for name in ("stats", "check", "lint", "lint --reference", "quantize"):
                ratio(f"{name}, 10x the {what}", command(*large[name]), command(*small[name]), 11)

    def headers(self) -> None:
        for label, arrays in (
            ("300,000 bf16 tensors", synthetic.experts(300_000, EXPERT)),
            ("300,000 NVFP4 arrays", synthetic.nvfp4_experts(75_000, EXPERT)),
        ):
            path = synthetic.write(self.folder / label.replace(" ", "-"), arrays, hollow=True)
            ratio(f"inspect, {label} / json.loads", command("inspect", path), parsing(path), 10)

    def rules(self) -> None:
        path, config = self.tiny(10_000), self.folder / "rules.toml"
        names = [row["name"] for row in fpqcli.inspect(path).tensors][::10]
        kinds = {
            "prefixes": [f"{name.rpartition('.')[0]}.*" for name in names],
            "inner text": [f"*{'.'.join(name.split('.')[2:-1])}*" for name in names],
            "several stars": ["*.{2}.*.{5}.{6}*".format(*name.split(".")) for name in names],
        }
        for kind, globs in kinds.items():
            config.write_text("".join(f'[[rule]]\nmatch = "{g}"\nskip = false\n' for g in globs))
            excluding = [word for glob in globs for word in ("--exclude", glob)]
            for args in (["inspect", path], ["stats", path], ["check", path, "--min", "gain=0"]):
                for what, flags in (("rules", ["--config", config]), ("--exclude", excluding)):
                    label = f"{args[0]}, 10,000 tensors, 1,000 {what} ({kind}) / none"
                    ratio(label, command(*args, *flags), command(*args), 2)

    def cores(self) -> None:
        cores = len(os.sched_getaffinity(0))
        middling = synthetic.write(self.folder / "experts", synthetic.experts(1500, EXPERT))
        for label, path in (("1,500 experts", middling), ("50,000 tiny", self.tiny(50_000))):
            one = command("stats", path, "--threads", 1)
            ratio(f"stats, {label}: 1 core / {cores}", one, command("stats", path))

    def cold(self) -> None:
        spare = max(1, len(os.sched_getaffinity(0)) - 1)
        middling = synthetic.write(self.folder / "experts", synthetic.experts(1500, EXPERT))
        for label, path in (("10 GB", self.dense(24)), ("1,500 experts", middling)):
            # Reading takes processor time too, above all from a virtual disk.
            for cores, flags in (("every core", []), ("one core spare", ["--threads", spare])):
                stats = command("stats", path, *flags)
                read, cold, warm = best_of(
                    evicted(path, reading(path)), evicted(path, stats), stats
                )
                times = f"{cold:.2f} s / read {read:.2f} s, warm {warm:.2f} s"
                show(f"cold stats, {label}, {cores} ({times})", cold / max(read, warm), "x", 1.3)

    def lint(self) -> None:
        moe = synthetic.nvfp4_experts(6144, EXPERT)
        for label, path in (
            ("NVFP4", self.quantized(self.dense(24))),
            ("MXFP8", self.quantized(self.dense(24), "mxfp8")),
            ("bf16", self.dense(24)),
            ("6,144 NVFP4 experts", synthetic.write(self.folder / "moe", moe)),
        ):
            pair = command("lint", path), reading(path)
            ratio(f"lint, {label} / reading it, cold", *(evicted(path, run) for run in pair), 2)
            ratio(f"lint, {label} / reading it, cached", *pair, 2)

    def diff(self) -> None:
        for label, path in (("bf16", self.dense(8)), ("NVFP4", self.quantized(self.dense(24)))):
            if not (copy := path.with_name(f"{path.name}-copy")).exists():
                shutil.copytree(path, copy)
            pair = command("diff", path, copy), reading(path, copy)
            cold = (evicted(path, evicted(copy, run)) for run in pair)
            ratio(f"diff, equal {label} files / reading both, cold", *cold, 1.5)
            ratio(f"diff, equal {label} files / reading both, cached", *pair, 1.5)
            show(f"diff, equal {label} files", peak_megabytes("diff", path, copy), "MB", 400)
        args = "diff", self.dense(2), self.quantized(self.dense(2)), "--format", "nvfp4"
        ratio("diff, NVFP4 against its original / stats", command(*args), command("stats", args[1]))
        show("diff, NVFP4 against its original", peak_megabytes(*args), "MB", 400)

    def interrupt(self) -> None:
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        for label, args in {
            "stats, 10 GB": ["stats", self.dense(24)],
            "stats, one tensor": ["stats", self.huge("square")],
            "stats, 50,000 tiny": ["stats", self.tiny(50_000)],
            "quantize, 10 GB": self.quantize_command(self.dense(24)),
        }.items():
            slowest = max(seconds_to_stop(args, after) for after in (0.1, 0.5, 1.5, 3.0))
            show(f"Ctrl-C, {label}", slowest, "s", 1)


def start(args: list[object]) -> subprocess.Popen:
    return subprocess.Popen(
        [*FPQ, *map(str, args)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def fpq(*args: object) -> None:
    process = start(list(args))
    errors = process.communicate()[1]
    if process.returncode:
        sys.exit(f"fpq {args[0]} exited with {process.returncode}: {errors.decode()}")


def peak_megabytes(*args: object) -> float:
    """The sum of the high-water marks of the process and its children, so shared pages repeat."""
    process, marks = start(list(args)), {}
    while process.poll() is None:
        with suppress(OSError, IndexError):
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            for pid in (process.pid, *children):
                status = Path(f"/proc/{pid}/status").read_text()
                marks[pid] = int(status.split("VmHWM:")[1].split()[0])
        time.sleep(0.005)
    if process.returncode:
        sys.exit(f"fpq {args[0]} exited with {process.returncode}: {process.stderr.read()}")
    return sum(marks.values()) * 1024 / 1e6


def seconds_to_stop(args: list[object], after: float) -> float:
    process = start(args)
    time.sleep(after)
    sent = time.perf_counter()
    process.send_signal(signal.SIGINT)
    process.communicate()
    return time.perf_counter() - sent


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def command(*args: object) -> Callable[[], float]:
    return lambda: timed(lambda: fpq(*args))


def reading(*folders: Path) -> Callable[[], float]:
    shards = [file for folder in folders for file in sorted(folder.glob("*.safetensors"))]
    return lambda: timed(lambda: subprocess.run(["cat", *shards], stdout=subprocess.DEVNULL))


def parsing(folder: Path) -> Callable[[], float]:
    def header(path: Path) -> bytes:
        with path.open("rb") as file:
            return file.read(int.from_bytes(file.read(8), "little"))

    headers = [header(path) for path in folder.glob("*.safetensors")]
    return lambda: timed(lambda: [len(json.loads(text)) for text in headers])


def evicted(folder: Path, run: Callable[[], float]) -> Callable[[], float]:
    def from_disk() -> float:
        for path in folder.glob("*.safetensors"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return run()

    return from_disk


def best_of(*runs: Callable[[], float]) -> list[float]:
    """In turns, so that each meets the same noise."""
    return list(map(min, zip(*([run() for run in runs] for _ in range(ROUNDS)), strict=True)))


def ratio(
    label: str, ours: Callable[[], float], peer: Callable[[], float], most: float | None = None
) -> None:
    first, second = best_of(ours, peer)
    show(f"{label} ({first:.2f} s / {second:.2f} s)", first / second, "x", most)


def show(label: str, figure: float, unit: str, most: float | None) -> None:
    verdict = "" if most is None else f"{'ok' if figure <= most else 'MISSED'}: at most {most}"
    print(f"{label:<88} {figure:>7.{0 if unit == 'MB' else 2}f} {unit:<2}  {verdict}", flush=True)


def main() -> None:
    sections = ["memory", "growth", "headers", "rules", "cores", "cold", "lint", "diff"]
    sections += ["interrupt"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    args = parser.parse_args()
    if unknown := set(args.sections) - set(sections):
        parser.error(f"there is no section {min(unknown)}")
    for package in (fpqcli, fpq_kernels):  # as pip leaves them
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.folder or Path(scratch))
        for section in args.sections or sections:
            getattr(bench, section)()


if __name__ == "__main__":
    main()
