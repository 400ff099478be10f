import shutil
import tomllib
from pathlib import Path

import pytest
import torch

from support.cli import SAMPLES, codes, error, fpq, report, saved
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
TENSORS = {"a.weight": gaussian(8, 64), "b.weight": gaussian(8, 64, seed=1)}


def files():
    return {file.name: file.read_bytes() for file in Path().iterdir() if file.is_file()}


def test_a_bare_check_then_passes_until_the_checkpoint_gets_worse():
    path = saved('the "best" \\ m\xe9l\x7f.safetensors', TENSORS)
    assert "Wrote fpq.toml and fpq-baseline.json" in fpq("init").stdout
    assert report("check")["findings"] == []
    saved(path, TENSORS | {"b.weight": torch.tensor([6.0] + [5.0] * 15).repeat(8, 4)})
    failures = report("check", status=1)["failures"]
    assert {(f["code"], f["name"]) for f in failures} == {("baseline-fell", "b.weight")}


def test_the_flags_become_settings_and_the_commented_rule_works(workdir):
    shutil.copytree(SAMPLES, "s")
    assert "--reference" in error("init", "s/mixed")
    assert files() == {}
    flags = "--reference", "s/model.safetensors", "--exclude", "*embed*", "--format", "nvfp4"
    fpq("init", workdir / "s/mixed", *flags)
    text = Path("fpq.toml").read_text()
    settings = tomllib.loads(text)
    assert (settings["checkpoint"], settings["reference"]) == ("s/mixed", "s/model.safetensors")
    assert settings["rule"] == [
        {"match": "*embed*", "skip": True},
        {"match": "*", "format": ["nvfp4"]},
    ]
    assert not any(code.startswith("baseline") for code in codes(report("check")))
    for start in ("[[rule]]", "match", "min"):
        text = text.replace(f"# {start}", start)
    Path("fpq.toml").write_text(text.replace("18.0", "25.0"))
    assert {f["limit"] for f in report("check", status=1)["failures"]} == {25}


@pytest.mark.parametrize("name", ["fpq.toml", "fpq-baseline.json", "pyproject.toml"])
def test_it_replaces_and_hides_nothing(name):
    saved("m.safetensors", TENSORS)
    Path(name).write_text("[tool.fpq]\n")
    before = files()
    assert name in error("init")
    assert files() == before


def test_a_checkpoint_with_nan_gets_no_baseline():
    saved("m.safetensors", TENSORS | {"norm": torch.tensor([1.0, torch.nan])})
    assert "Nothing was written" in fpq("init", status=1).stdout
    assert list(files()) == ["m.safetensors"]


@pytest.mark.parametrize("name", ["optimizer.state.a.exp_avg", "opt_state/step"])
def test_check_and_lint_agree_on_nan_in_optimizer_state(name):
    saved("m.safetensors", TENSORS | {name: torch.full((4, 32), torch.nan)})
    for args in (["check", "--min", "sqnr_db=10"], ["lint"]):
        errors = [f for f in report(*args, status=1)["findings"] if f["severity"] == "error"]
        assert [finding["name"] for finding in errors] == [name]
        fpq(*args, "--exclude", name)
