"""The distribution, installed outside the checkout."""

import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
import yaml

from support.cli import ROOT, SAMPLES, in_subprocess

MODEL, EXPORT = SAMPLES / "model.safetensors", SAMPLES / "mixed"
OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
#: Each of these works without torch.
LIGHT = (
    f"stats {MODEL} -o report.html",
    f"inspect {EXPORT}",
    "size --shape 64x64",
    f"init {EXPORT} --reference {MODEL}",
    "check",
    "lint",
    f"diff {EXPORT} {EXPORT}",
    f"quantize {MODEL} --format nvfp4 -o quantized",
    "formats",
)
HEAVY = (
    "selftest",
    f"capture {EXPORT} --text {ROOT / 'LICENSE'} -o dump",
    f"eval {MODEL}",
    f"stats {MODEL} --backend reference",
    f"stats {MODEL} --device cuda",
)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_the_light_install_is_every_dependency_but_torch():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    light = (ROOT / "requirements-light.txt").read_text().splitlines()[1:]
    assert light == [package for package in declared if not package.startswith("torch")]


def test_the_manual_uses_the_actions_inputs_and_the_hooks_that_exist():
    manual = (ROOT / "docs/install.md").read_text()
    workflow, config = map(yaml.safe_load, re.findall(r"```yml\n(.*?)```", manual, re.S))
    inputs = yaml.safe_load((ROOT / "action.yml").read_text())["inputs"]
    assert workflow["steps"][-1]["with"].keys() <= inputs.keys()
    assert [name for name in inputs if f"| `{name}` |" not in manual] == []
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert config["repos"][0]["hooks"] == [{"id": hook["id"]} for hook in hooks]


@pytest.mark.usefixtures("workdir")
def test_without_torch_files_can_be_read_and_the_rest_says_what_to_install():
    script = f"""
import shlex, fpqcli, fpq_kernels, traceback
sys.modules["torch"] = None
from fpqcli.main import app
print([app(shlex.split(line), standalone_mode=False) or 0 for line in {LIGHT + HEAVY}], end="!")
for call in ("fpqcli.capture", "fpq_kernels.quantize", "fpqcli.evaluate('{MODEL}')"):
    try: eval(call)
    except Exception as error: print(*traceback.format_exception_only(error), file=sys.stderr)
"""
    done = in_subprocess("--version", before=script)
    assert f"{[0] * len(LIGHT) + [2] * len(HEAVY)}!" in done.stdout, done.stderr
    assert done.stderr.count("pip install torch") == len(HEAVY) + 3, done.stderr


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and a wheel that is built from it."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_action_and_the_hooks_install_each_source_without_torch(kind, built, workdir):
    """This runs the action's own script, and downloads the light install's packages."""
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    source = built.get(kind, f"git+{ROOT.as_uri()}@{commit}")
    script = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][-1]["run"]
    env = OUTSIDE | {"PYTHON": sys.executable, "GITHUB_ACTION_PATH": str(ROOT)}
    env |= {"FPQ_SOURCE": str(source), "FPQ_VENV": str(workdir / "a venv")}

    def action(arguments):
        options = {"env": env | {"FPQ_ARGS": arguments}, "capture_output": True, "text": True}
        return subprocess.run(["bash", "-e", "-c", script], **options)

    done = action(f"stats {MODEL} --json --tensor '*.0.mlp.*' -o '$a b.csv'")
    assert done.returncode == 0, done.stderr
    assert (json.loads(done.stdout)["backend"], Path("$a b.csv").exists()) == ("cpu", True)
    assert not list(workdir.glob("a venv/lib/*/site-packages/torch*"))
    assert [action(line).returncode for line in LIGHT[1:]] == [0] * len(LIGHT[1:])
    assert all("pip install torch" in action(line).stderr for line in HEAVY)
    assert action("check --min sqnr_db=99").returncode == 1
    for hook in yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text()):
        program, *words = shlex.split(hook["entry"])
        assert "PASSED" in run(ROOT / program, *words, env=env)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_wheel_built_from_the_sdist_works_beside_transformers(built, tmp_path):
    wheel, sdist = built["wheel"], built["sdist"]
    packages = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in packages if "dist-info" not in name} == {"fpqcli", "fpq_kernels"}
    assert sum(name.endswith(".so") for name in zipfile.ZipFile(wheel).namelist()) == 1
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert set(run("git", "ls-files", "fpqcli", "kernels", cwd=ROOT).split()) <= packed

    home = tmp_path / "venv"
    venv.create(home)
    python = home / "bin" / "python"
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )
    # The dependencies are borrowed. A path in a .pth file does not activate the editable install.
    (own,) = home.glob("lib/python*/site-packages")
    (own / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    outside = {"cwd": tmp_path, "env": OUTSIDE}

    # The page is made of files that are not Python, which the wheel must hold too.
    arguments = SAMPLES / "model.safetensors", "--json", "--output", "report.html"
    found = json.loads(run(home / "bin" / "fpq", "stats", *arguments, **outside))
    assert (found["backend"], len(found["totals"])) == ("cpu", 2)
    script = "import transformers, fpq_kernels.cpu._native as n; print(n.__file__)"
    assert run(python, "-c", script, **outside).startswith(str(own))
