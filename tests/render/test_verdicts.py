"""JUnit, Markdown and GitHub Actions, read back with other people's parsers."""

from pathlib import Path

import pytest
import torch
from junitparser import Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt

from support.cli import error, fpq, report, saved
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")

X = gaussian(32, 64)
NAMES = [
    "<b>&amp;</b>]]>",
    "a|b\\|c",
    "`x` ``` *y* [z](http://z)",
    "::error::x ##[error]y 100%0A",
    "line\nbreak\x1b[2J\x00",
]
SHOWN = [
    name.replace("\n", "\\n").replace("\x1b", "\\x1b").replace("\0", "\\x00") for name in NAMES
]
FAILING = "--format", "nvfp4", "--min", "sqnr_db=25"


@pytest.fixture
def awkward(workdir):
    return saved("m.safetensors", dict.fromkeys(NAMES, X))


@pytest.fixture
def actions(workdir, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    Path("summary.md").write_text("earlier step\n")


def cases(path):
    (suite,) = JUnitXml.fromfile(path)
    found = {(case.classname, case.name): case.result for case in suite}
    kinds = [type(result) for results in found.values() for result in results]
    assert (suite.tests, suite.failures) == (len(found), kinds.count(Failure))
    assert suite.skipped == kinds.count(Skipped)
    return found


def test_junit_has_a_case_for_each_row_and_each_failure_without_one():
    saved("m.safetensors", {"w": X, "gone": X, "norm": X[0], "bias": X[0]})
    gate = "check", "m.safetensors", "--baseline", "b.json"
    fpq(*gate, "--update-baseline")
    saved("m.safetensors", {"w": X, "norm": X[0], "bias": X[0] * torch.nan})
    fpq(*gate, "--min", "sqnr_db=25", "--output", "r.xml", status=1)
    found = cases("r.xml")
    assert {key: [r.type or "skipped" for r in results] for key, results in found.items()} == {
        ("fpq.check.mxfp8.rowwise", "w"): [],
        ("fpq.check.nvfp4.rowwise", "w"): ["limit"],
        ("fpq.check.mxfp8.rowwise", "gone"): ["baseline-missing"],
        ("fpq.check.nvfp4.rowwise", "gone"): ["baseline-missing"],
        ("fpq.check", "bias"): ["nonfinite"],
        ("fpq.check", "norm"): ["skipped"],
    }
    assert "--block worst:5" in found["fpq.check.nvfp4.rowwise", "w"][0].text


def test_junit_and_markdown_for_a_lint():
    saved("m.safetensors", {"w": X, "b": X[0] * torch.inf, "x.weight_scale": torch.ones(1)})
    fpq("lint", "m.safetensors", "--output", "r.xml", "--output", "r.md", status=1)
    failed = {name: [r.type for r in results] for (_, name), results in cases("r.xml").items()}
    assert failed == {"w": [], "b": ["nonfinite-value"], "x.weight_scale": ["orphan-scale"]}
    assert "## fpq lint: FAILED: 2 errors" in Path("r.md").read_text()
    assert "error orphan-scale: x.weight_scale" in Path("r.md").read_text()


def test_names_stay_text_in_junit(awkward):
    fpq("check", awkward, *FAILING, "--output", "r.xml", status=1)
    assert {name for _, name in cases("r.xml")} == set(SHOWN)


def test_names_stay_text_in_markdown(awkward):
    found = report(
        "check",
        awkward,
        *FAILING,
        "--tensor",
        "*",
        "--exclude",
        "<i>",
        "--output",
        "r.md",
        status=1,
    )
    tokens = MarkdownIt("commonmark").enable("table").parse(Path("r.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert "html_block" not in {token.type for token in tokens}
    assert {child.content for child in inline if child.type == "code_inline"} >= set(SHOWN)
    text = [child.content for child in inline if child.type == "text"]
    assert text[0] == "fpq check: FAILED: 5 of 5 tensors"
    assert text.count(f"{found['failures'][0]['value']:.8g}") == 5


def test_markdown_fits_a_comment_however_many_fail():
    saved("m.safetensors", {f"model.layers.{n}.mlp.weight": X[:1] for n in range(700)})
    fpq("check", "m.safetensors", *FAILING, "--output", "r.md", status=1)
    assert "And 650 more" in Path("r.md").read_text()
    assert len(Path("r.md").read_text()) < 65536


def runner_commands(result):
    lines = (result.stdout + result.stderr).splitlines()
    assert not any("##[" in line for line in lines if not line.startswith("::"))
    return [line for line in lines if line.lstrip().startswith("::")]


@pytest.mark.usefixtures("actions")
@pytest.mark.parametrize("more", [["--all"], ["--json"]])
def test_github_gets_an_annotation_for_each_failure_and_none_from_a_name(awkward, more):
    commands = runner_commands(fpq("check", awkward, *FAILING, *more, "--output", "r.md", status=1))
    assert len(commands) == 5
    for command, name in zip(commands, sorted(SHOWN), strict=True):
        start, _, data = command[2:].partition("::")
        first, second = data.replace("%0A", "\n").replace("%25", "%").split("\n")
        assert start == "error title=fpq check (limit)"
        assert first.startswith(f"{name}: nvfp4 sqnr_db is 20.")
        assert second.startswith("fpq stats m.safetensors --tensor")
    assert Path("summary.md").read_text() == "earlier step\n\n" + Path("r.md").read_text()


@pytest.mark.usefixtures("actions")
def test_github_gets_ten_annotations_at_most_and_hears_of_errors():
    saved("m.safetensors", {f"w{n}": X for n in range(12)})
    commands = runner_commands(fpq("check", "m.safetensors", *FAILING, status=1))
    assert len(commands) == 10
    assert "And 3 more" in commands[-1]
    (command,) = runner_commands(fpq("check", "absent", *FAILING, status=2))
    assert command.startswith("::error title=fpq check::absent: no such file")


@pytest.mark.usefixtures("actions")
def test_a_summary_that_cannot_be_written_changes_no_verdict(awkward, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "no/such/file")
    (command,) = runner_commands(fpq("check", awkward, "--min", "sqnr_db=1"))
    assert "cannot write the step summary" in command


def test_other_commands_have_no_verdict_to_write(awkward):
    assert "must end in" in error("stats", awkward, "--output", "r.xml")
    assert runner_commands(fpq("check", saved("p.safetensors", {"w": X}), *FAILING, status=1)) == []
