from pathlib import Path

import pytest

from support.cli import codes, error, fpq, report, saved
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")

NAMES = ("lm_head.weight", "x.attn.weight", "x.mlp.weight")
CONFIG = """
checkpoint = "out/model"

[[rule]]
match = "*lm_head*"
skip = true

[[rule]]
match = "*.mlp.*"
format = "nvfp4"
min = { sqnr_db = 19.0 }

[[rule]]
match = "*"
format = "mxfp8"
orientation = "columnwise"
min = { sqnr_db = 30 }
max = { underflow_pct = 20 }
"""


@pytest.fixture
def project(workdir):
    saved("out/model/model.safetensors", {name: gaussian(64, 64) for name in NAMES})
    Path("fpq.toml").write_text(CONFIG)


def chosen(*args):
    return [
        (r["name"].split(".")[1], r["format"], r["orientation"])
        for r in report("stats", *args)["tensors"]
    ]


CONFIGURED = [("attn", "mxfp8", "columnwise"), ("mlp", "nvfp4", "columnwise")]


@pytest.mark.usefixtures("project")
class TestRules:
    def test_each_setting_comes_from_the_first_rule_that_has_it(self):
        assert chosen() == CONFIGURED
        assert report("check")["skipped"] == [
            {"name": NAMES[0], "reason": "skipped by rule: *lm_head*"}
        ]

    def test_a_flag_beats_the_file_and_a_rule_flag_beats_both(self):
        assert chosen("--format", "fp8", "--rule", "*mlp*=mxfp4", "--orientation", "rowwise") == [
            ("attn", "fp8", "rowwise"),
            ("mlp", "mxfp4", "rowwise"),
        ]
        assert chosen("--rule", "*mlp*=skip") == CONFIGURED[:1]

    def test_each_limit_resolves_by_itself(self):
        failed = report("check", "--format", "nvfp4", status=1)["findings"]
        assert [finding["name"] for finding in failed] == ["x.attn.weight"]
        fpq("check", "--format", "nvfp4", "--min", "sqnr_db=10")
        fpq("check", "--format", "nvfp4", "--amax", "1e6", "--min", "sqnr_db=-1", status=1)

    def test_a_pattern_that_matches_nothing_warns(self):
        args = "--rule", "*conv*=fp8", "--tensor", "x.*", "--tensor", "y.*", "--exclude", "z"
        assert codes(report("stats", *args)) == ["unmatched-pattern"] * 3

    def test_paths_are_relative_to_the_file(self, monkeypatch):
        monkeypatch.chdir("out")
        assert chosen() == chosen("--config", "../fpq.toml") == CONFIGURED

    def test_pyproject_serves_too(self):
        Path("fpq.toml").unlink()
        Path("pyproject.toml").write_text(
            "[tool.fpq]" + CONFIG.replace("[[rule", "[[tool.fpq.rule")
        )
        assert chosen() == CONFIGURED

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_a_file_saved_on_windows(self, encoding):
        Path("fpq.toml").write_bytes(CONFIG.replace("\n", "\r\n").encode(encoding))
        assert chosen() == CONFIGURED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('checkpont = "x"', "Did you mean 'checkpoint'"),
        ('format = "nvfp4"', "belongs in a [[rule]]"),
        ("checkpoint = 3", "path in quotes"),
        ("version = 2", "this fpq reads 1"),
        ("checkpoint = ", "not valid TOML"),
        ('[rule]\nmatch = "*"', "double brackets"),
        ('[[rule]]\nformat = "nvfp4"', "rule 1: it needs one pattern"),
        ('[[rule]]\nmatch = "*"\nformt = "nvfp4"', "Did you mean 'format'"),
        ('[[rule]]\nmatch = "*"\nformat = "nvfp5"', "Did you mean 'nvfp4'"),
        ('[[rule]]\nmatch = "*"\nskip = "false"', "true or false"),
        ('[[rule]]\nmatch = "*"\nmin = 20', "must be a table"),
        ('[[rule]]\nmatch = "*"\nmin = { sqnr = 20 }', "Did you mean 'sqnr_db'"),
        ('[[rule]]\nmatch = "*"\nmin = { sqnr_db = true }', "must be a number"),
        ('[[rule]]\nmatch = "*"\norientation = "col"', "rowwise, columnwise, both"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(text, cause):
    Path("fpq.toml").write_text(text)
    message = error("stats")
    assert message.startswith("error: fpq.toml")
    assert cause in message


def test_without_a_path_the_one_checkpoint_here_is_used():
    assert "no checkpoint. Pass a PATH" in error("stats")
    saved("a.safetensors", {"x.a": gaussian(4, 32)})
    assert chosen()[0][0] == "a"
    saved("b/model.safetensors", {"x.b": gaussian(4, 32)})
    assert "several checkpoints (a.safetensors, b" in error("stats")
    Path("a.safetensors").unlink()
    assert chosen()[0][0] == "b"
