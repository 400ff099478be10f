"""No limit goes unused without a word, and no output destroys a file."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from junitparser import JUnitXml

import fpqcli
from support.cli import codes, error, fpq, report, saved
from support.llama import Model
from support.tensors import gaussian


@pytest.fixture(autouse=True)
def model(workdir):
    weights = {"a.weight": gaussian(32, 64), "b.weight": gaussian(32, 64, seed=1)}
    return saved("m.safetensors", weights | {"norm.weight": gaussian(1, 64)[0]})


def rule(match, limits):
    return f'[[rule]]\nmatch = "{match}"\n{limits}\n'


@pytest.mark.parametrize("match", ["c.*", "norm.*"])
def test_a_rule_whose_limit_applies_to_nothing_stops_the_gate(model, match):
    Path("fpq.toml").write_text(rule(match, "min = { sqnr_db = 99 }"))
    assert f"rule 1: pattern '{match}'" in error("check", model, "--min", "cosine=0.5")


def test_a_limit_may_lie_idle_on_tensors_that_the_user_left_out(model):
    Path("fpq.toml").write_text(rule("b.*", "min = { sqnr_db = 99 }"))
    fpq("check", model, "--min", "cosine=0.5", "--exclude", "b.*")


def test_a_limit_that_an_earlier_rule_hides_warns(model):
    Path("fpq.toml").write_text(rule("*", "min.sqnr_db = 1") + rule("a.*", "min.sqnr_db = 99"))
    assert codes(report("check", model)) == ["unused-limit"]


def test_a_limit_for_one_format(model):
    fpq("check", model, "--min", "sqnr_db=30", "--min", "sqnr_db@NVFP4=19")
    found = report("check", model, "--min", "sqnr_db@nvfp4=25", status=1)
    assert {failure["format"] for failure in found["failures"]} == {"nvfp4"}
    fpq("check", model, "--format", "nvfp4:2d", "--min", "sqnr_db@nvfp4=25", status=1)
    assert "sqnr_db@mxfp4" in error("check", model, "--min", "sqnr_db@mxfp4=1,cosine=0")
    assert not fpqcli.check(model, min={"sqnr_db@mxfp8": 40})
    Path("fpq.toml").write_text(rule("a.*", 'min = { sqnr_db = 30, "sqnr_db@nvfp4" = 19 }'))
    fpq("check", model)


def test_a_limit_given_twice(model):
    assert "given twice" in error("check", model, "--min", "sqnr_db=40", "--min", "sqnr_db=1")
    Path("fpq.toml").write_text(rule("*", "min = { sqnr_db = 40, SQNR_DB = 1 }"))
    assert "given twice" in error("check", model)


@pytest.mark.parametrize("table", ["tool.fpqcli", "tool.FPQ", "fpq"])
def test_a_table_under_another_name(model, table):
    Path("pyproject.toml").write_text(f'[{table}]\nbaseline = "b.json"')
    assert "[tool.fpq]" in error("check", model)


def test_a_dangling_or_a_second_configuration(model):
    Path("pyproject.toml").write_text('[tool.fpq]\nbaseline = "b.json"')
    Path("fpq.toml").symlink_to("gone.toml")
    assert "a link to gone.toml" in error("check", model)
    Path("gone.toml").write_text("")
    assert "config-passed-over" in codes(report("check", model))


def test_the_reference_the_tolerance_and_lints_settings_can_be_configured():
    export = Model("fp8")
    export.save()
    settings = 'checkpoint = "m"\nreference = "original"\nbaseline = "b.json"\n'
    Path("fpq.toml").write_text(settings)
    fpq("check", "--update-baseline")
    export.arrays["model.layers.0.mlp.up_proj.weight_scale_inv"] *= 1.01
    export.save()
    fpq("check", status=1)
    Path("fpq.toml").write_text(settings + "tolerance_db = 2\n[lint]\ntp = 4")
    fpq("check")
    assert set(codes(report("lint", status=1))) == {"tp-split"}
    assert report("stats", "original")["tensors"][0]["origin"] == "simulated"


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("--dump-blocks", "other/model-00002-of-00002.safetensors"),
        ("--dump-blocks", "other/notes.json"),
        ("--output", "tokenizer.json"),
        ("--output", "README.md"),
        ("--output", "cache/models--org--model/snapshots/abc/recipe.json"),
        ("--output", "link.json"),
        ("--output", "base.json"),
    ],
)
def test_an_output_never_replaces_a_models_file_or_a_baseline(model, flag, name):
    fpq("check", model, "--baseline", "base.json", "--update-baseline")
    saved("other/model-00002-of-00002.safetensors", {"w": gaussian(2, 2)})
    Path("cache/models--org--model/snapshots/abc").mkdir(parents=True)
    for text in ("other/config.json", "other/notes.json", "tokenizer.json", "README.md", name):
        if not Path(text).exists() and text != "link.json":
            Path(text).write_text("{}")
    Path("link.json").symlink_to("other/config.json")
    before = Path(name).read_bytes()
    command = ["stats"] if flag == "--dump-blocks" else ["check", "--max", "nonfinite=0"]
    assert name in error(*command, model, flag, name)
    assert Path(name).read_bytes() == before


def test_an_output_replaces_an_earlier_one_of_its_kind_even_in_a_model(model):
    Path("config.json").write_text("{}")
    blocks = [f"--dump-blocks=b.{suffix}" for suffix in ("safetensors", "csv", "json")]
    for _ in range(2):
        fpq("stats", model, *blocks, "--output", "r.json", "--output", "r.csv")


def test_updates_that_run_at_once_keep_each_others_rows():
    saved("many.safetensors", {f"w{n}.weight": gaussian(8, 32) for n in range(4)})
    command = [sys.executable, "-m", "fpqcli", "check", "many.safetensors", "--format", "nvfp4"]
    command += ["--baseline", "b.json", "--update-baseline", "--tensor"]
    runs = [subprocess.Popen([*command, f"w{n}.weight"]) for n in range(4)]
    assert [run.wait() for run in runs] == [0] * 4
    assert len(json.loads(Path("b.json").read_text())["baseline"]) == 4


@pytest.mark.parametrize("mistake", [["--tensor", "absent"], ["--no-such-flag"], ["--min", "x=1"]])
def test_a_run_with_no_verdict_voids_an_earlier_junit_file(model, mistake):
    args = "check", model, "--max", "nonfinite=0", "--output", "r.xml"
    fpq(*args)
    assert JUnitXml.fromfile("r.xml").errors == 0
    fpq(*args, *mistake, status=2)
    assert JUnitXml.fromfile("r.xml").errors == 1


def test_capture_refuses_a_git_lfs_pointer():
    Path("t.txt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n")
    assert "git lfs pull" in error("capture", "gpt2", "--text", "t.txt", "--output", "dump")
