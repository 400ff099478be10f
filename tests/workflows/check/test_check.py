import os
from pathlib import Path

import pytest
import torch

from support import oracle
from support.cli import SAMPLES, codes, error, fpq, in_subprocess, report, saved
from support.pages import Packed
from support.tensors import gaussian
from support.writers import modelopt_nvfp4

pytestmark = pytest.mark.usefixtures("workdir")

X = gaussian(64, 64)
SQNR = oracle.sqnr_db(X, oracle.decoded(X.numpy(), "nvfp4"))


@pytest.fixture
def model(workdir):
    return saved(
        "model.safetensors", {"w": X, "exact": torch.full((4, 32), 6.0), "norm": torch.ones(4)}
    )


def test_a_limit_passes_or_fails_by_a_hair(model):
    args = "check", model, "--format", "nvfp4", "--min"
    assert "PASSED: 2 tensors." in fpq(*args, f"sqnr_db={SQNR - 1e-4}").stdout
    assert "FAILED: 1 of 2 tensors." in fpq(*args, f"sqnr_db={SQNR + 1e-4}", status=1).stdout
    found = report(*args, "sqnr_db=25", status=1)
    assert (found["command"], found["passed"]) == ("check", False)
    assert [row["passed"] for row in found["tensors"]] == [True, False]
    message = f"nvfp4 sqnr_db is {SQNR:.5g}, below the minimum of 25."
    assert found["findings"] == [
        {"code": "limit", "severity": "error", "name": "w", "message": message}
    ]


def test_every_limit_applies_to_every_row(model):
    found = report(
        "check", model, "--min", "sqnr_db=25", "--max", "underflow_pct=1,total_bytes=4000", status=1
    )
    assert [f["message"].split(" is ")[0] for f in found["findings"]] == [
        "mxfp8 total_bytes",
        "nvfp4 sqnr_db",
        "nvfp4 underflow_pct",
    ]


def test_a_limit_can_ask_for_the_costly_metric(model):
    fpq("check", model, "--max", "max_blockwise_dynamic_range=3", status=1)


def test_nan_fails_unless_a_limit_allows_it():
    x = X.clone()
    x[0, :2] = torch.nan
    path = saved("m.safetensors", {"w": x})
    assert codes(report("check", path, "--min", "sqnr_db=1", status=1)) == ["nonfinite"]
    fpq("check", path, "--max", "nonfinite=1", status=1)
    fpq("check", path, "--max", "nonfinite=2")


def test_values_that_all_vanish_fail_a_cosine_limit():
    fpq(
        "check",
        saved("m.safetensors", {"w": X * 1e-9}),
        "--format",
        "nvfp4",
        "--amax",
        "1e4",
        "--min",
        "cosine=0.9",
        status=1,
    )


def test_no_limit_is_a_gate_on_nan_alone_and_says_so(model):
    result = fpq("check", model)
    assert "only NaN and Inf were checked" in result.stderr
    assert "PASSED: 2 tensors. NaN and Inf only." in result.stdout
    assert fpq("check", model, "--max", "nonfinite=0").stderr == ""
    for name in ("r.json", "r.xml", "r.md", "r.html"):
        fpq("check", model, "--output", name)
        text = Packed(name).data["heading"]["because"] if "html" in name else Path(name).read_text()
        assert "its figures, since no limit was given" in text


def test_a_pattern_that_matches_nothing_cannot_pass(model):
    assert "matches no tensor" in error("check", model, "--tensor", "*.mlp.*", "--min", "sqnr_db=1")
    assert "nothing was checked" in error("check", model, "--rule", "*=skip", "--min", "sqnr_db=1")
    Path("fpq.toml").write_text('[[rule]]\nmatch = "*.mpl.*"\nmin = { sqnr_db = 99 }')
    assert "no limit applies to any tensor" in error("check", model)


def test_scales_that_do_not_fit_cannot_pass():
    broken = modelopt_nvfp4("b", X)
    path = saved(
        "m.safetensors", modelopt_nvfp4("a", X) | broken | {"b_scale": broken["b_scale"][1:]}
    )
    assert "cannot check b" in error("check", path, "--max", "flushed_blocks=0")


def test_a_rule_may_keep_a_tensor_in_high_precision(model):
    found = report("check", model, "--rule", "w=bf16", "--min", "sqnr_db=99")
    assert {row["name"] for row in found["tensors"]} == {"exact"}
    assert "plain dtype" in error("check", model, "--format", "bf16", "--min", "sqnr_db=99")


def test_a_gate_that_cannot_check_exits_2(model):
    assert "nothing was checked" in error("check", model, "--tensor", "norm", "--min", "sqnr_db=1")
    assert "--reference" in error("check", SAMPLES / "mixed", "--min", "sqnr_db=1")
    assert "Did you mean 'sqnr_db'" in error("check", model, "--min", "sqnr=1")
    assert "KEY=VALUE" in error("check", model, "--min", "20")
    assert "must be a number" in error("check", model, "--min", "sqnr_db=nan")


def test_stored_tensors_are_gated():
    fpq("check", SAMPLES / "mixed", "--max", "flushed_blocks=0")
    args = "check", SAMPLES / "mixed", "--reference", SAMPLES / "model.safetensors", "--min"
    fpq(*args, "sqnr_db=20")
    failed = {f["name"] for f in report(*args, "sqnr_db=25", status=1)["findings"]}
    assert len(failed) == 12
    assert all(".mlp." in name for name in failed)


def test_a_closed_pipe_keeps_the_exit_status(model):
    reader, writer = os.pipe()
    os.close(reader)
    done = in_subprocess("check", model, "--min", "sqnr_db=99", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")


def test_a_crash_is_not_a_failed_gate(model, monkeypatch):
    monkeypatch.setattr("fpqcli.workflows.check.workflow.apply_gate", lambda *_: 1 / 0)
    assert "Traceback" not in fpq("check", model, status=2).stderr
    assert "Traceback" in fpq("check", model, "--debug", status=2).stderr


def test_nan_fails_in_tensors_that_are_not_quantized_too():
    bad = torch.full((4, 4), torch.nan)
    path = saved("m.safetensors", modelopt_nvfp4("w", X) | {"norm": bad[0], "embed": bad})
    found = report("check", path, status=1)
    assert [(f["name"], f["message"]) for f in found["findings"][:2]] == [
        ("embed", "16 NaN or Inf."),
        ("norm", "4 NaN or Inf."),
    ]
    assert "FAILED: 2 of 3" in fpq("check", path, status=1).stdout
    fpq("check", path, "--exclude", "norm", "--rule", "embed=skip")


def test_a_gate_never_passes_on_what_it_could_not_compare(model):
    reference = (
        "--reference",
        saved("b.safetensors", {"w": X[:5], "exact": torch.full((4, 32), 6.0)}),
    )
    assert "cannot check norm: unpaired" in error("check", model, *reference, "--min", "sqnr_db=1")
    assert "cannot check w" in error(
        "check", model, *reference, "--min", "sqnr_db=1", "--exclude", "norm"
    )
    assert "nothing was checked" in error(
        "check", model, *reference, "--format", "nvfp4", "--tensor", "norm"
    )
    assert "needs blocks" in error("check", model, "--reference", model, "--min", "block_sqnr_db=1")
    assert "already nvfp4" in error(
        "check", SAMPLES / "mixed", "--tensor", "*.mlp.*", "--format", "mxfp4"
    )


def test_nan_in_an_input_scale_fails():
    path = saved(
        "m.safetensors", modelopt_nvfp4("a.weight", X) | {"a.input_scale": torch.tensor(torch.nan)}
    )
    found = report("check", path, "--max", "nonfinite=0", status=1)["failures"]
    assert [(f["code"], f["name"]) for f in found] == [("nonfinite", "a.input_scale")]


def test_a_tensor_of_zeros_passes_with_a_warning():
    path = saved("m.safetensors", {"w": X * 0})
    assert codes(report("check", path, "--min", "sqnr_db=20")) == ["all-zeros"]
