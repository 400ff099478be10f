"""The functions in fpqcli give what the commands give."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fpqcli
from support import oracle
from support.cli import ROOT, SAMPLES, error, report, saved
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")

MODEL, MIXED = SAMPLES / "model.safetensors", SAMPLES / "mixed"
RELEASE = ROOT / "tests/promises/0.2.0"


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
    with pytest.raises(fpqcli.FpqError, match=r"seed cannot be 1\.5 \(Expected `int`"):
        fpqcli.stats(MODEL, formats="nvfp4:sr", seed=1.5)
    with pytest.raises(TypeError, match="'format'"):
        fpqcli.check(MODEL, min={"sqnr_db": 1}, format="nvfp4")
    with pytest.raises(TypeError, match="'formats'"):
        fpqcli.lint(MIXED, formats="nvfp4")


def test_inspect_and_size():
    found = fpqcli.inspect(MIXED, tensors="*.mlp.*")
    assert found.document == report("inspect", MIXED, "--tensor", "*.mlp.*")
    found = fpqcli.size(
        shapes="128x64", formats="mxfp8", tp=2, collective="all-reduce", world_size=4
    )
    flags = "--shape 128x64 --format mxfp8 --tp 2 --collective all-reduce --world-size 4"
    assert found.document == report("size", *flags.split())
    assert found.tensors[0]["data_bytes"] == 128 * 64


def test_a_plan_is_saved_and_then_written_as_the_release_wrote_it():
    model, dump = RELEASE / "model", RELEASE / "dump"
    found = fpqcli.plan(model, dump=dump, bits=6, output="plan.toml")
    assert found.document == report("plan", model, "--dump", dump, "--bits", 6)
    written = fpqcli.quantize(
        model, config=RELEASE / "plan.toml", dump=dump, method="nearest", output=Path("q")
    )
    assert written.document["output"] == "q"
    weights = (folder / "model.safetensors" for folder in (Path("q"), RELEASE / "quantized"))
    assert len({file.read_bytes() for file in weights}) == 1
    with pytest.raises(fpqcli.FpqError, match="Pass --force"):
        fpqcli.quantize(model, config="plan.toml", output="q")
    assert fpqcli.quantize(model, config="plan.toml", output="q", force=True)


def test_values_may_be_of_torch_and_numpy_types():
    typed = {"device": torch.device("cpu"), "amax": torch.tensor(0.5), "seed": np.int64(3)}
    found = fpqcli.stats(MODEL, formats=("nvfp4:sr",), threads=np.int32(1), reference=None, **typed)
    flags = "--format nvfp4:sr --amax 0.5 --seed 3"
    assert found.document == report("stats", MODEL, *flags.split())
    assert not fpqcli.check(MODEL, min={"sqnr_db": np.float32(25)})


@pytest.mark.parametrize(
    "options",
    [
        *({"path": 3}, {"path": b"m"}, {"formats": 8}, {"tensors": [None]}, {"rules": ["*=nvfp4"]}),
        *({"min": 20}, {"threads": "2"}, {"threads": 0}, {"amax": "1"}, {"orientation": True}),
        *({"device": 0}, {"output": 1}, {"config": "a\0"}, {"tolerance_db": [1]}, {"dump": 2.5}),
    ],
    ids=str,
)
def test_a_bad_value_raises_an_error_that_names_its_keyword(options):
    with pytest.raises(fpqcli.FpqError, match=next(iter(options))):
        fpqcli.check(**{"path": MODEL, "max": {"nonfinite": 0}} | options)


def test_it_needs_neither_torch_nor_typer_and_leaves_signals_alone():
    script = (
        "import signal, sys, fpqcli\n"
        f"assert fpqcli.lint({str(MIXED)!r}) and fpqcli.stats({str(MODEL)!r})\n"
        f"assert fpqcli.quantize({str(MODEL)!r}, formats='nvfp4', output='q')\n"
        "assert not {'torch', 'typer', 'click'} & sys.modules.keys()\n"
        "assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
