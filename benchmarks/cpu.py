"""Times the CPU kernels and the command beside their peers. docs/performance.md has the method.

python benchmarks/cpu.py [SECTION...]
"""

import compileall
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import fpq_kernels
import fpqcli
import peers
import synthetic
from fpq_kernels import fake_quantize, measure, quantize, quantize_both
from fpq_kernels.backend import select_backend
from fpq_kernels.searching import search_quantize
from fpqcli.checkpoints.opening import open_checkpoint
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.report import Wanted
from fpqcli.results.format_rows import format_catalogue
from fpqcli.runtime.devices import Compute
from fpqcli.settings.rules import Selection
from fpqcli.workflows.measured import stats_report
from fpqcli.workflows.stats import add_hotspots
from timing import duration, faster, line, missed, timed, within

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: From torchao, whose NVFP4 breaks a few ties otherwise than Transformer Engine.
MODEL_SQNR_DB = {"mxfp8": 31.511, "nvfp4": 20.503}
MAIN_FORMATS = ("mxfp8", "nvfp4")
FPQ = str(Path(sys.executable).with_name("fpq"))


def require_agreement(
    what: str, ours: float | None, sums: tuple[torch.Tensor, torch.Tensor]
) -> None:
    theirs = 10 * math.log10(sums[0] / sums[1])
    if ours is None or abs(ours - theirs) > 0.02:
        raise SystemExit(f"{what} gives {theirs:.3f} dB, but fpq gives {ours}")


def measuring(x: torch.Tensor) -> None:
    for fmt in MAIN_FORMATS:
        fused, torchao = (torch.compile(getattr(peers, f"{k}_{fmt}")) for k in ("fused", "torchao"))
        for name, peer in (("the fused peer", fused), ("torchao", torchao)):
            require_agreement(name, measure(x, fmt).sqnr_db, peer(x))
        t = timed(
            {
                "ours": partial(measure, x, fmt),
                "fused": partial(fused, x),
                "ao": partial(torchao, x),
            },
            9,
        )
        faster(f"`measure` {fmt}", t["ours"], "fused `torch.compile`", t["fused"], 7)
        faster(f"`measure` {fmt}", t["ours"], "compiled torchao", t["ao"], 30)


def quantizing(x: torch.Tensor) -> None:
    for fmt, target in zip(MAIN_FORMATS, (1.3, 2), strict=True):
        jobs: dict[str, Callable[[], object]] = {"copy": partial(torch.empty_like(x).copy_, x)}
        for way, columnwise in (("row", False), ("column", True)):
            out = quantize(x, fmt, columnwise=columnwise)
            jobs[f"quantize {way}"] = partial(quantize, x, fmt, columnwise=columnwise, out=out)
            jobs[f"measure {way}"] = partial(measure, x, fmt, columnwise=columnwise)
        t = timed(jobs, 21)
        within(f"`quantize` {fmt}, `out=`", t["quantize row"], "copy", t["copy"], target)
        for job in ("quantize", "measure"):
            within(
                f"`{job}` {fmt}, columnwise", t[f"{job} column"], "rowwise", t[f"{job} row"], 1.5
            )


def searching(x: torch.Tensor) -> None:
    weights = torch.rand(x.shape[1], generator=torch.Generator().manual_seed(0))
    for fmt in ("nvfp4", "mxfp4"):
        jobs = {
            "plain": partial(quantize, x, fmt),
            "unweighted": partial(quantize, x, f"{fmt}:search"),
            "weighted": partial(search_quantize, x, fmt, weights=weights),
        }
        t = timed(jobs, 9)
        for kind in ("unweighted", "weighted"):
            within(f"{kind} search, {fmt}", t[kind], "`quantize`", t["plain"], 8)


def training_calls(x: torch.Tensor) -> None:
    for fmt in MAIN_FORMATS:
        out = quantize_both(x, fmt)
        jobs = {
            "both": partial(quantize_both, x, fmt, out=out),
            "row": partial(quantize, x, fmt, out=out[0]),
            "column": partial(quantize, x, fmt, columnwise=True, out=out[1]),
        }
        t = timed(jobs, 21)
        apart = t["row"] + t["column"]
        within(f"`quantize_both` {fmt}, `out=`", t["both"], "two calls", apart, 0.85)
        t = timed({"fake": partial(fake_quantize, x, fmt), "clone": x.clone}, 9)
        within(f"`fake_quantize` {fmt}", t["fake"], "`clone`", t["clone"], 2)


def new_results(x: torch.Tensor) -> None:
    for fmt in MAIN_FORMATS:
        jobs = {
            "both": partial(quantize_both, x, fmt),
            "apart": lambda fmt=fmt: [quantize(x, fmt, columnwise=way) for way in (False, True)],
        }
        t = timed(jobs, 11)
        within(f"`quantize_both` {fmt}", t["both"], "two calls", t["apart"], 0.85)


def recipes(x: torch.Tensor) -> None:
    targets = {"nvfp4:2d": 1.6, "nvfp4:sr": 2.2, "nvfp4:rht": 2.6, "nvfp4:rht:sr": 3.3}
    jobs: dict[str, Callable[[], object]] = {"copy": partial(torch.empty_like(x).copy_, x)}
    for fmt in (targets := targets | {"fp8:1x128": 1.3, "mxfp8": 1.4}):
        call = partial(quantize, x.half() if fmt == "mxfp8" else x, fmt, columnwise="rht" in fmt)
        jobs[fmt] = partial(call, out=call())
    t = timed(jobs, 11)
    for fmt, target in targets.items():
        work = f"`quantize` {fmt}{' from fp16' * (fmt == 'mxfp8')}, `out=`"
        within(work, t[fmt], "copy", t["copy"], target)


def small_calls(x: torch.Tensor) -> None:
    small = x[:32, :128].contiguous()
    for fmt in MAIN_FORMATS:
        jobs = {
            "new": partial(quantize, small, fmt),
            "out": partial(quantize, small, fmt, out=quantize(small, fmt)),
            "ao": partial(getattr(peers, f"torchao_quantize_{fmt}"), small),
            "measure": lambda fmt=fmt: measure(small, fmt).sqnr_db,
        }
        # Samples of similar length, since the first milliseconds after a pause run slower.
        t = timed(jobs, 21, calls={"new": 10_000, "out": 15_000, "ao": 400, "measure": 3000})
        faster(f"32x128 {fmt}", t["new"], "eager torchao", t["ao"], 20)
        faster(f"32x128 {fmt}, `out=`", t["out"], "eager torchao", t["ao"], 30)
        kept = {k: lambda job=jobs[k]: [job() for _ in range(500)] for k in ("new", "ao")}
        ours, theirs = (seconds / 500 for seconds in timed(kept, 11).values())
        faster(f"32x128 {fmt}, 500 results kept", ours, "eager torchao", theirs, 20)
        within(f"32x128 `measure` {fmt}", t["measure"], "`quantize`", t["new"], 4)


def every_format(x: torch.Tensor) -> None:
    names = [row["format"] for row in format_catalogue()] + ["nvfp4:4over6:2d", "nvfp4:2d:rht:sr"]
    jobs = {name: partial(measure, x, name) for name in names}
    # Plain NVFP4 has a kernel of its own for bf16. In fp16 it shows what the general kernel costs.
    t = timed(jobs | {"general": partial(measure, x.half(), "nvfp4")}, 7)
    for name in (name for name in names if name != "nvfp4"):
        costly = {"rht", "sr", "4over6", "search"} & set(name.split(":"))
        within(f"`measure` {name}", t[name], "nvfp4 in fp16", t["general"], 4 if costly else 2)


def stored(x: torch.Tensor) -> None:
    data, scale, amax = quantize(x, "nvfp4")
    tensors = {
        "w.weight_packed": data,
        "w.weight_scale": scale,
        "w.weight_global_scale": 2688 / amax,
    }
    with tempfile.TemporaryDirectory() as folder:
        quantized, original = f"{folder}/q.safetensors", f"{folder}/x.safetensors"
        save_file(tensors, quantized)
        save_file({"w.weight": x}, original)

        def ours() -> float:
            request = Subject(open_checkpoint(quantized), Selection(), open_checkpoint(original))
            return stats_report(request, Compute("cpu"), Wanted()).totals[0]["sqnr_db"]

        theirs = partial(peers.compressed_tensors_sums, quantized, original)
        require_agreement("compressed-tensors", ours(), theirs())
        t = timed({"ours": ours, "theirs": theirs}, 5)
    faster(
        "stored nvfp4 against its original",
        t["ours"],
        "compressed-tensors and torch sums",
        t["theirs"],
        10,
    )


def one_tensor(x: torch.Tensor) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_file({"w.weight": x}, path := f"{folder}/x.safetensors")

        def stats(located: bool) -> None:
            request = Subject(open_checkpoint(path), Selection())
            report = stats_report(request, Compute("cpu"), Wanted(hotspots=located))
            if located:
                add_hotspots(report, lambda *_: None)

        jobs = {
            "located": partial(stats, True),
            "plain": partial(stats, False),
            "measure": lambda: [measure(x, fmt) for fmt in MAIN_FORMATS],
        }
        t = timed(jobs, 9)
    work = "`stats` on one tensor, with its map and outliers"
    within(work, t["located"], "`measure` in both formats", t["measure"], 2)
    within(work, t["located"], "`stats` without them", t["plain"], 2)


def small_tensors(_: torch.Tensor) -> None:
    """What one more 64x128 tensor adds to the whole command, in both formats and on one core."""
    counts = {"few": 1000, "many": 21_000}
    with tempfile.TemporaryDirectory() as folder:
        jobs = {}
        for name, count in counts.items():
            path = synthetic.write(Path(folder, name), synthetic.experts(count, (64, 128)))
            command = [FPQ, "stats", path, "--device", "cpu", "--threads", "1"]
            jobs[name] = partial(subprocess.run, command, check=True, capture_output=True)
        t = timed(jobs, 3)
    each = (t["many"] - t["few"]) / (counts["many"] - counts["few"])
    line("`fpq stats`, each small tensor", duration(each), "", "", "150 us", each <= 150e-6)


def whole_process(_: torch.Tensor) -> None:
    from huggingface_hub import hf_hub_download

    # pip compiles an installed package, torch included, to bytecode; an editable install is not.
    for package in (fpqcli, fpq_kernels):
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    command = [FPQ, "stats", hf_hub_download(MODEL, "model.safetensors")]
    run = partial(subprocess.run, check=True, capture_output=True, text=True)
    totals = json.loads(run([*command, "--json"]).stdout)["totals"]
    if any(abs(row["sqnr_db"] - MODEL_SQNR_DB[row["format"]]) > 0.001 for row in totals):
        raise SystemExit(f"the totals of {MODEL} are not {MODEL_SQNR_DB}")
    t = timed(
        {
            "ours": partial(run, command),
            "torch": partial(run, [sys.executable, "-c", "import torch"]),
        },
        7,
    )
    within("`fpq stats` SmolLM2-135M", t["ours"], "`import torch`", t["torch"], 0.5)
    # A child starts with its parent's peak, so a small process has to be the parent.
    watcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = int(run([sys.executable, "-c", watcher, *command]).stdout)
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    line("the same, peak memory", f"{megabytes:.0f} MB", "", "", "400 MB", megabytes < 400)


SECTIONS = {
    "measure": measuring,
    "quantize": quantizing,
    "search": searching,
    "training": training_calls,
    "new": new_results,
    "recipes": recipes,
    "small": small_calls,
    "formats": every_format,
    "stored": stored,
    "tensor": one_tensor,
    "tensors": small_tensors,
    "process": whole_process,
}


def main(names: list[str]) -> int:
    if unknown := set(names) - SECTIONS.keys():
        raise SystemExit(f"unknown section {min(unknown)}: choose from {', '.join(SECTIONS)}")
    kernels = select_backend("cpu")
    torch.set_num_threads(kernels.threads)
    print(f"{kernels.isa}, {kernels.threads} threads, torch {torch.__version__}\n")
    print("| Work | fpq | Peer | Ratio | Target |\n|---|---|---|---|---|")
    x = torch.randn(8192, 8192, generator=torch.Generator().manual_seed(0)).bfloat16()
    for name in names or SECTIONS:
        SECTIONS[name](x)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
