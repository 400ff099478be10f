"""The distribution, installed outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import tarfile
import venv
import zipfile

import pytest

from support.cli import ROOT, SAMPLES


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(
    not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a git checkout"
)
def test_a_wheel_built_from_the_sdist_works_beside_transformers(tmp_path):
    """The sdist holds the tracked files, so this also stands for an install from git."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,), (sdist,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    packages = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in packages if "dist-info" not in name} == {"fpqcli", "fpq_kernels"}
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
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}

    # The page is made of files that are not Python, which the wheel must hold too.
    arguments = SAMPLES / "model.safetensors", "--json", "--output", "report.html"
    found = json.loads(run(home / "bin" / "fpq", "stats", *arguments, **outside))
    assert (found["backend"], len(found["totals"])) == ("cpu", 2)
    script = "import transformers, fpq_kernels.cpu._native as n; print(n.__file__)"
    assert run(python, "-c", script, **outside).startswith(str(own))
