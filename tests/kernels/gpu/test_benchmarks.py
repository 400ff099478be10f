"""The GPU benchmarks work as far as they can without a GPU, and fail when they should."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
REHEARSAL = ["--device", "cpu", "--size", "128", "--seconds", "0", "--no-rivals"]
LISTING = """
  REG:40 STACK:16 SHARED:0 LOCAL:0 CONSTANT[0]:680
        /*0000*/                   LDC R1, c[0x0][0x28] ;             /* 0x00000a00ff017b82 */
                                                                      /* 0x000e220000000800 */
        /*0010*/              @!P0 LDG.E.64 R4, desc[UR4][R2.64] ;    /* 0x0000000402048981 */
        /*0020*/               @P1 STG.E.U8 desc[UR4][R2.64], R4 ;    /* 0x0000000402001986 */
        /*0030*/                   EXIT ;                             /* 0x000000000000794d */
        /*0040*/                   NOP;                               /* 0x0000000000007918 */
"""


@pytest.fixture(autouse=True)
def _beside_the_scripts(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(BENCHMARKS)])


def script(name):
    path = BENCHMARKS / f"{name}.py"
    spec = importlib.util.spec_from_file_location(f"benchmarks_{name}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.exhaustive
def test_a_rehearsal_of_the_report_judges_every_target(tmp_path):
    output = tmp_path / "report.md"
    assert script("gpu_report").main(["--rehearse", "--output", str(output)]) == 0
    text = output.read_text()
    assert "no GPU was used" in text
    assert text.count("The figures differ by 0.00%") == 3
    assert text.index("agree with the reference") < text.index("\ncopy")
    summary = text[: text.index("## Tests")]
    for target in (
        "97%",
        "90%",
        "85%",
        "1.5x nvfp4",
        "320 us",
        "480 us",
        "1.2x",
        "25 GB/s",
        "10 GB/s",
    ):
        assert f"| {target} |" in summary
    assert "1 passed" in text


def test_a_part_that_fails_or_hangs_fails_the_report_and_keeps_its_output(tmp_path):
    report, output = script("gpu_report"), tmp_path / "report.md"
    hang = "import time; print('so far', flush=True); time.sleep(60)"
    parts = [report.Part("One", ["-c", "exit('broken')"], 60), report.Part("Two", ["-c", hang], 2)]
    report.parts = lambda _: parts
    assert report.main(["--rehearse", "--output", str(output)]) == 1
    for words in ("| One | FAILED", "broken", "| Two | STOPPED", "so far"):
        assert words in output.read_text()


@pytest.mark.parametrize("wrong_shape", [(192, 256), (128, 128)])
def test_one_wrong_bit_ends_the_run_before_any_timing(capsys, wrong_shape):
    benchmark = script("gpu")
    right = benchmark.quantize

    def wrong(x, *arguments, **how):
        results = right(x, *arguments, **how)
        if how["backend"] != "reference" and x.shape == wrong_shape:
            results[0].view(torch.uint8)[-1, -1] ^= 1
        return results

    benchmark.quantize = wrong
    assert benchmark.main(REHEARSAL) == 1
    output = capsys.readouterr().out
    assert f"WRONG: quantize nvfp4 {list(wrong_shape)}" in output
    assert "copy" not in output


def test_static_figures_are_read_from_a_listing_and_held_to_the_budget():
    pytest.importorskip("triton", reason="triton is not installed")
    static = script("gpu_static")
    figures = static.read_figures(LISTING, elements=2)
    assert figures == static.Figures(2.0, load_bits=64, store_bits=8, registers=40, spill_bytes=16)
    case = static.Case("quantize", "mxfp8")
    assert list(static.faults(case, 90, figures)) == ["spills", "no 128-bit loads"]
    assert list(static.faults(case, 90, static.Figures(9.0, 128, 8, 40, 0))) == []
    (fault,) = static.faults(case, 90, static.Figures(9.1, 128, 8, 40, 0))
    assert fault == "over 9 instructions per element"
    # Three instructions in a loop, and two that its four rounds share.
    looped = LISTING.replace("EXIT ;", "BRA 0x10 ;").replace("NOP;", "EXIT ;")
    assert static.read_figures(looped, elements=1, rounds=4).per_element == 3.5
