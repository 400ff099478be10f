"""The quality of each method and of a plan, by `fpq eval`. docs/performance.md has the method.

    python benchmarks/plan.py [--rival PYTHON] [methods] [plan] [second]

PYTHON is that of an environment of its own, with llmcompressor installed.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fpqcli
import language
import timing

BITS, SECOND_MODEL = 5.45, "distilbert/distilgpt2"
#: Sequences and their length.
CALIBRATION, UNSEEN = (8, 512), (8, 256)
#: Where a layer runs within its block. Those with one number are fused.
ORDER = {"q": 0, "k": 0, "v": 0, "o": 1, "gate": 2, "up": 2, "down": 3}


def last_layers(model: str) -> dict[str, str]:
    """Rules for as many of the last layers in MXFP8 as the budget has room for."""
    rows = fpqcli.size(model, tensors="*_proj.weight").tensors
    sizes = {(row["name"], row["format"]): row["total_bytes"] for row in rows}
    small = [row for row in rows if row["format"] == "nvfp4"]
    room = sum(BITS * row["numel"] / 8 - row["total_bytes"] for row in small)
    units: dict[tuple[int, int], list[str]] = {}
    for row in small:
        block, role = re.search(r"\.([0-9]+)\.\w+\.([a-z]+)_proj", row["name"]).groups()
        units.setdefault((int(block), ORDER[role]), []).append(row["name"])
    rules = {}
    for _, names in sorted(units.items(), reverse=True):
        if (cost := sum(sizes[n, "mxfp8"] - sizes[n, "nvfp4"] for n in names)) <= room:
            room -= cost
            rules |= dict.fromkeys(names, "mxfp8")
    return rules


class Bench:
    """Calibrates on a manual, and judges on a licence and on code."""

    def __init__(self, name: str) -> None:
        self.model = language.downloaded(name)
        self.text, unseen = language.texts()
        Path("text.txt").write_text(self.text, encoding="utf-8")
        self.ids = {
            kind: language.saved_ids(self.model, text, UNSEEN, Path(f"{kind}.npy"))
            for kind, text in unseen.items()
        }
        self.sizes = dict(zip(("steps", "length"), CALIBRATION, strict=True))

    def write(self, folder: str, **options: object) -> float:
        """Returns the seconds that it took."""
        start = time.perf_counter()
        fpqcli.quantize(self.model, output=folder, **options)
        seconds = time.perf_counter() - start
        assert fpqcli.lint(folder, reference=self.model), folder
        return seconds

    def capture(self, *flags: str) -> None:
        sizes = (f"--{key}={value}" for key, value in self.sizes.items())
        command = ["capture", self.model, "--text", "text.txt", "--output", "dump", "--force"]
        subprocess.run(
            [sys.executable, "-m", "fpqcli", *command, *sizes, *flags],
            check=True,
            capture_output=True,
        )

    def rows(self, model: str, **options: object) -> dict[str, dict]:
        """The figures of one variant, by the kind of text."""
        return {
            kind: fpqcli.evaluate(model, tokens=ids, **options).models[0]
            for kind, ids in self.ids.items()
        }

    def stored(self, folder: str, weight_only: bool = False) -> dict[str, dict]:
        return self.rows(folder, reference=self.model, weight_only=weight_only)

    def methods(self, rival: str | None) -> None:
        self.capture()
        for method in ("nearest", "search"):
            self.write(method, formats="nvfp4", method=method, dump="dump")
        calibrating = {"formats": "nvfp4", "method": "gptq", "calibrate": "text.txt", **self.sizes}
        seconds = self.write("gptq", **calibrating)
        self.write("gptq-weights", **calibrating, weight_only=True)
        weights, both, best = (
            self.stored("nearest", True),
            self.stored("nearest"),
            self.stored("gptq"),
        )
        over("Weight-only `search`", self.stored("search", True), "`nearest`", weights, 0.5)
        over("Weight-only `gptq`", self.stored("gptq-weights"), "`nearest`", weights, 0.35)
        over("`gptq` with NVFP4 inputs", best, "`nearest`", both, 0.6)
        original = language.load(self.model)
        theirs, _ = language.independent_figures(original, Path("gptq"), self.ids["code"])
        agrees = abs(theirs - best["code"]["kl_mean"]) <= best["code"]["kl_stderr"]
        timing.line(
            "The same", f"{theirs:.4f}", "by compressed-tensors", "", "the error bar", agrees
        )
        if rival:
            ids = language.saved_ids(self.model, self.text, CALIBRATION, Path("calibration.npy"))
            script = Path(__file__).with_name("llm_compressor.py")
            done = subprocess.run(
                [rival, script, self.model, ids, "rival"],
                check=True,
                stdout=subprocess.PIPE,
                text=True,
            )
            over("`gptq` with NVFP4 inputs", best, "llm-compressor", self.stored("rival"), 0.85)
            timing.within(
                "Its time", seconds, "llm-compressor", float(done.stdout.split()[-1]), 0.5
            )

    def plan(self) -> None:
        if not Path("dump").exists():
            self.capture()
        last = {"formats": "nvfp4", "method": "nearest", "rules": last_layers(self.model)}
        self.write("last", **last, dump="dump")
        fpqcli.plan(self.model, dump="dump", bits=BITS, method="gptq", output="plan.toml")
        self.write("plan", config="plan.toml", calibrate="text.txt", **self.sizes)
        over(
            f"A plan and `gptq` at {BITS} bits",
            from_dump := self.stored("plan"),
            "the last layers in MXFP8",
            self.stored("last"),
            0.45,
        )
        text = {"calibrate": "text.txt", **self.sizes}
        plan = fpqcli.plan(self.model, **text, bits=BITS, output="direct.toml").document
        self.write("direct", config="direct.toml", **text)
        over("The same with --calibrate", self.stored("direct"), "from a dump", from_dump, 1)
        run = fpqcli.evaluate("direct", reference=self.model, text="text.txt", **self.sizes)
        predicted, kl = plan["predicted_kl"], run.models[0]["kl_mean"]
        figures = f"{predicted:.4f}", f"eval's {kl:.4f}", f"{predicted / kl:.2f}", "1 +- 0.2"
        timing.line("Its predicted_kl", *figures, abs(predicted / kl - 1) <= 0.2)

    def simulated(self) -> None:
        """For a model of Conv1D layers, which no checkpoint can hold."""
        self.capture("--no-gradients", f"--max-tokens={CALIBRATION[1]}")

        def run(method: str, weight_only: bool) -> dict[str, dict]:
            options = {"formats": "nvfp4", "dump": "dump", "weight_only": weight_only}
            return self.rows(self.model, method=method, **options)

        weights = run("nearest", True)
        over("Weight-only `search`", run("search", True), "`nearest`", weights, 0.5)
        over("Weight-only `gptq`", run("gptq", True), "`nearest`", weights, 0.35)
        over(
            "`gptq` with NVFP4 inputs", run("gptq", False), "`nearest`", run("nearest", False), 0.6
        )


def over(work: str, ours: dict, peer: str, theirs: dict, target: float) -> None:
    for kind in ours:
        rows = ours[kind], theirs[kind]
        a, b = (f"{row['kl_mean']:.4f} +- {row['kl_stderr']:.4f}" for row in rows)
        ratio = rows[0]["kl_mean"] / rows[1]["kl_mean"]
        figures = a, f"{peer}, {b}", f"{ratio:.2f}", f"{target:g}"
        timing.line(f"{work}, on {kind}", *figures, ratio <= target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rival", metavar="PYTHON", type=lambda path: str(Path(path).absolute()))
    parser.add_argument("sections", nargs="*", default=["methods", "plan", "second"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        bench = Bench(language.MODEL)
        if "methods" in options.sections:
            bench.methods(options.rival)
        if "plan" in options.sections:
            bench.plan()
        if "second" in options.sections:
            print(SECOND_MODEL)
            Bench(SECOND_MODEL).simulated()
    sys.exit(bool(timing.missed))
