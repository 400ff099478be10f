"""The README's examples run, and the docs keep up with the code."""

import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import typer
import yaml
from safetensors.torch import load_file

from fpq_kernels.formats import FAMILIES
from fpqcli.main import app
from fpqcli.results.metrics import METRICS
from fpqcli.workflows.lint.codes import CODES
from support.cli import ROOT, SAMPLES, fpq
from support.tensors import assert_same_bits

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def fenced(language):
    return [
        pytest.param(block, id=f"{page.name}-{n}")
        for page in PAGES
        for n, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))
    ]


def page(name):
    return (ROOT / "docs" / name).read_text()


@pytest.fixture
def checkout(workdir):
    shutil.copytree(SAMPLES, "sample_checkpoints")
    shutil.copy(ROOT / "fpq.toml", ".")


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("block", fenced("console"))
def test_commands_run_and_print_what_is_shown(block):
    examples = re.findall(r"^\$ fpq (.*)\n((?:(?!\$ ).*\n)*)", block, re.M)
    assert examples
    for command, shown in examples:
        printed = fpq(*shlex.split(command, comments=True)).stdout.splitlines()
        assert [line for line in shown.splitlines() if line not in (*printed, "...", "")] == []


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("block", fenced("yaml"))
def test_ci_examples_run(block):
    Path("out/model").mkdir(parents=True)
    shutil.copy(SAMPLES / "model.safetensors", "out/model")
    shutil.copytree(SAMPLES / "mixed", "out/quantized")
    shutil.copy(SAMPLES / "mixed.baseline.json", "quant-baseline.json")
    pipeline = yaml.safe_load(block)
    if "jobs" in pipeline:
        steps = pipeline["jobs"]["gate"]["steps"]
        commands, files = [step.get("run", "") for step in steps], [steps[-1]["with"]["path"]]
    else:
        (job,) = pipeline.values()
        commands, files = job["script"], job["artifacts"]["reports"]["junit"]
    for command in (command for command in commands if command.startswith("fpq ")):
        assert "PASSED" in fpq(*shlex.split(command)[1:]).stdout
    assert all(Path(file).read_text().count("<testcase") == 38 for file in files)


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("block", fenced("python"))
def test_python_examples_run(block):
    assert "assert " in block, "an example shows what it expects"
    exec(block, {})


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("block", fenced("toml"))
def test_configurations_load(block):
    Path("fpq.toml").write_text(block)
    assert "PASSED" in fpq("check", "sample_checkpoints/model.safetensors").stdout


@pytest.mark.usefixtures("workdir")
def test_a_kernel_can_be_checked_from_cpp_as_shown():
    pattern = r"```cpp\n(.*?)```\s*```text\n\$ fpq (.*?)\n(.*?)```"
    ((source, command, shown),) = re.findall(pattern, page("diff.md"), re.S)
    subprocess.run(["c++", "-x", "c++", "-", "-o", "dump"], input=source, text=True, check=True)
    subprocess.run(["./dump"], check=True)
    assert shown in fpq(*command.split(), status=1).stdout


def test_every_metric_is_documented_as_it_is_declared():
    for m in METRICS.values():
        assert f"| `{m.name}` | {m.unit} | {m.better} | {m.meaning} |" in page("metrics.md")


def test_every_flag_option_and_finding_is_documented():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for c in commands for p in c.params for flag in p.opts if flag.startswith("--")}
    manual = "".join(file.read_text() for file in PAGES[1:])
    assert [flag for flag in flags if f"`{flag}" not in manual] == []
    options = {option.name for family in FAMILIES.values() for option in family.options}
    assert [name for name in options if f"`{name}`" not in page("formats.md")] == []
    source = "".join(path.read_text() for path in (ROOT / "fpqcli").rglob("*.py"))
    found = re.findall(r'(?:Finding\(|\.warn\(|\.note\(|messages\[)\s*"([a-z0-9-]+)"', source)
    assert len(found) > 15
    assert [code for code in found if f"`{code}`" not in manual] == []
    assert [code for code in CODES if f"`{code}`" not in page("lint.md") + page("results.md")] == []
    linting = "".join(
        p.read_text()
        for folder in ("workflows/lint", "judging")
        for p in (ROOT / "fpqcli" / folder).rglob("*.py")
    )
    reported = set(re.findall(r'(?:Finding|Misreading)\(\s*"([a-z-]+)"', linting))
    assert {"tp-split", "nibble-order"} <= reported <= set(CODES)


def test_links_lead_somewhere():
    for file in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", file.read_text()):
            assert (file.parent / target).exists(), (file.name, target)


def test_the_samples_are_what_their_script_makes(tmp_path):
    runpy.run_path(str(SAMPLES / "make_samples.py"))["main"](tmp_path)
    files = list(SAMPLES.rglob("*.safetensors"))
    assert sum(file.stat().st_size for file in files) < 3e6
    for file in files:
        kept, made = load_file(file), load_file(tmp_path / file.relative_to(SAMPLES))
        assert kept.keys() == made.keys()
        for name in kept:
            assert_same_bits(kept[name], made[name], name)
