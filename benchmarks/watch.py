"""What `fpqcli.watch` adds to a training step of SmolLM2-135M, and how fast its log is read.

python benchmarks/watch.py [--device cuda] [--tokens N] [step] [log]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import fpqcli
import timing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOG_ROWS = 1_000_000


def torchao_figures(x: torch.Tensor) -> list[torch.Tensor]:
    """The error, underflow and scale spread of both formats in both orientations."""
    figures, x = [], x.detach().flatten(0, -2)
    for matrix in (x.contiguous(), x.T.contiguous()):
        scale = per_tensor_amax_to_scale(matrix.abs().max().float())
        for stored in (
            MXTensor.to_mx(matrix, torch.float8_e4m3fn),
            NVFP4Tensor.to_nvfp4(matrix, per_tensor_scale=scale),
        ):
            q = stored.dequantize(torch.float32)
            lost = ((q == 0) & (matrix != 0)).sum()
            figures += [(q - matrix).square().sum(), lost, stored.scale.float().log2().std()]
    return figures


def torchao_hook(layer: torch.nn.Module, args: tuple, output: torch.Tensor) -> None:
    torchao_figures(args[0]), torchao_figures(layer.weight)
    output.register_hook(lambda gradient: torchao_figures(gradient) and None)


def step_costs(folder: Path, device: str, tokens: int) -> None:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    ids = torch.randint(1000, (tokens // 512, 512), device=device)

    def step() -> None:
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        torch.cpu.synchronize() if device == "cpu" else torch.cuda.synchronize()

    def watched() -> None:
        with fpqcli.watch(model, folder, optimizer=optimizer):
            step()

    def with_torchao() -> None:
        with ExitStack() as hooks:
            for layer in (m for m in model.modules() if isinstance(m, torch.nn.Linear)):
                hooks.enter_context(layer.register_forward_hook(torchao_hook))
            step()

    times = timing.timed({"plain": step, "watched": watched}, 2)
    timing.within(
        "A watched step, both formats", times["watched"], "a plain step", times["plain"], 1.5
    )
    start = time.perf_counter()
    with_torchao()
    peer = time.perf_counter() - start
    timing.faster("The same", times["watched"], "hooks with torchao, no products", peer, 1)

    # A step that is not watched differs from a plain one by less than their noise. All that it runs
    # of fpq are hooks on the model and the optimizer, so those are timed with nothing else to do.
    tiny = [torch.nn.Linear(32, 32) for _ in range(2)]
    idle, x = [torch.optim.SGD(own.parameters()) for own in tiny], torch.ones(32)
    with fpqcli.watch(tiny[0], folder, optimizer=idle[0], every=10**9, start_step=1):
        jobs = {
            name: lambda n=n: (tiny[n](x), idle[n].step())
            for n, name in enumerate(("hooked", "bare"))
        }
        found = timing.timed(jobs, 5, dict.fromkeys(jobs, 1000))
    extra = found["hooked"] - found["bare"]
    share = extra / times["plain"]
    timing.line(
        "Added to any other step",
        timing.duration(extra),
        "a plain step",
        f"{share:.4%}",
        "0.5%",
        share < 0.005,
    )


def log_costs(folder: Path) -> None:
    """The log repeats the rows of one real step of a small model."""
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(200)))
    with fpqcli.watch(model, folder):
        model(torch.randn(128, 128)).square().sum().backward()
    file = folder / "rank_0.jsonl"
    lines = file.read_bytes().splitlines(keepends=True)[1:]
    text = b"".join(lines)
    with file.open("ab") as stream:
        for step in range(1, LOG_ROWS // len(lines) + 1):
            stream.write(text.replace(b'{"step":0,', b'{"step":%d,' % step))
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", MEASURED, "stats", str(folder)], check=True)
    ours, start = time.perf_counter() - start, time.perf_counter()
    with file.open("rb") as stream:
        sum(1 for line in stream if json.loads(line))
    work = f"`fpq stats` on a million rows, {file.stat().st_size / 1e9:.1f} GB"
    timing.faster(work, ours, "`json.loads` of each line", time.perf_counter() - start, 1)


#: Runs fpq, and then prints the memory that it took.
MEASURED = """
import contextlib, io
from fpqcli.__main__ import run
with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
    run()
print(*(line for line in open("/proc/self/status") if line.startswith("VmHWM")), end="")
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=1024, help="in a step; a multiple of 512")
    parser.add_argument("sections", nargs="*", default=["step", "log"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if "step" in options.sections:
            step_costs(Path(scratch, "step"), options.device, options.tokens)
        if "log" in options.sections:
            log_costs(Path(scratch, "log"))
    sys.exit(bool(timing.missed))
