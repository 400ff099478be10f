"""fpqcli.stats, check and lint give what the commands give."""

import subprocess
import sys
from pathlib import Path

import pytest

import fpqcli
from support import oracle
from support.cli import SAMPLES, error, report, saved
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")

MODEL, MIXED = SAMPLES / "model.safetensors", SAMPLES / "mixed"


def test_stats():
    x = gaussian(64, 64)
    found = fpqcli.stats(saved("m.safetensors", {"w": x}), formats="nvfp4")
    expected = oracle.sqnr_db(x, oracle.decoded(x.numpy(), "nvfp4"))
    assert [row["sqnr_db"] for row in found.tensors] == [pytest.approx(expected, abs=1e-4)]
    assert found.document == report("stats", "m.safetensors", "--format", "nvfp4")
    assert (bool(found), found.failures) == (True, [])


def test_every_option_reaches_the_measurement():
    found = fpqcli.stats(
        MIXED,
        tensors=["*.0.*"],
        exclude="*norm*",
        rules={"*.mlp.*": "nvfp4:sr,mxfp4"},
        formats=["fp8"],
        orientation="both",
        metrics="max_blockwise_dynamic_range",
        amax=0.1,
        seed=5,
        requantize=True,
        stored_scale_layout="compact",
        threads=1,
        device="cpu",
    )
    flags = (
        "--tensor *.0.* --exclude *norm* --rule *.mlp.*=nvfp4:sr,mxfp4 --format fp8 --orientation "
        "both --metrics max_blockwise_dynamic_range --amax 0.1 --seed 5 --requantize"
    )
    assert found.document == report("stats", MIXED, *flags.split())


def test_a_failed_check_is_false_and_says_why(capsys):
    found = fpqcli.check(MIXED, reference=MODEL, min={"sqnr_db": 25}, output=Path("r.xml"))
    flags = "--reference", MODEL, "--min", "sqnr_db=25"
    assert capsys.readouterr() == ("", "")
    assert found.document == report("check", MIXED, *flags, status=1)
    assert (bool(found), found.passed) == (False, False)
    assert [(type(f), f.limit) for f in found.failures] == [(fpqcli.Failure, 25)] * 12
    assert "FAILED: 12 of 28 tensors." in repr(found)
    assert f"{found.failures[0].name}: nvfp4 sqnr_db is 20." in str(found)
    assert Path("r.xml").read_text().count("<failure") == 12


def test_a_baseline_is_shared_with_the_command():
    assert fpqcli.check(MODEL, baseline=Path("b.json"), update_baseline=True)
    assert report("check", MODEL, "--baseline", "b.json", "--tolerance-db", 0)["passed"]
    assert not fpqcli.check(MODEL, baseline="b.json", formats="mxfp8")


def test_lint():
    found = fpqcli.lint(MIXED, reference=MODEL, tp=4)
    assert found.document == report("lint", MIXED, "--reference", MODEL, "--tp", 4, status=1)
    assert {(f.code, f.name.split(".")[-2]) for f in found.failures} == {("tp-split", "down_proj")}
    assert fpqcli.lint(MIXED, tp=4, ignore="tp-split")


def test_what_cannot_run_raises_the_commands_error():
    with pytest.raises(fpqcli.FpqError) as caught:
        fpqcli.check(MIXED, min={"sqnr_db": 1})
    assert error("check", MIXED, "--min", "sqnr_db=1") == f"error: {caught.value}\n"
    with pytest.raises(fpqcli.FpqError, match="no limit was given"):
        fpqcli.check(MODEL)
    with pytest.raises(fpqcli.FpqError, match=r"seed must be an integer, not 1\.5"):
        fpqcli.stats(MODEL, formats="nvfp4:sr", seed=1.5)
    with pytest.raises(TypeError, match="'format'"):
        fpqcli.check(MODEL, min={"sqnr_db": 1}, format="nvfp4")
    with pytest.raises(TypeError, match="'formats'"):
        fpqcli.lint(MIXED, formats="nvfp4")


def test_it_needs_no_torch_and_leaves_signals_alone():
    script = (
        "import signal, sys, fpqcli\n"
        f"assert fpqcli.lint({str(MIXED)!r})\n"
        "assert 'torch' not in sys.modules and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
