import codecs
import json
import shlex
from pathlib import Path

import pytest
import torch

from support import oracle
from support.cli import SAMPLES, codes, error, fpq, report, saved
from support.tensors import gaussian
from support.writers import modelopt_nvfp4

pytestmark = pytest.mark.usefixtures("workdir")

X, Y = gaussian(64, 64), gaussian(32, 64, seed=1)
EXACT = torch.full((4, 32), 6.0)
MODEL = {"layer.10": X, "layer.9": Y, "exact": EXACT}
#: Midway between two codes almost everywhere.
WORSE = torch.tensor([6.0, *[4.99] * 15]).repeat(64, 4)
GATE = "check", "m.safetensors", "--format", "nvfp4", "--baseline", "b.json"


def sqnr(x):
    return oracle.metrics([x.numpy()], "nvfp4")["sqnr_db"]


def write(**changes):
    saved("m.safetensors", {k: v for k, v in (MODEL | changes).items() if v is not None})


def stored_rows():
    return json.loads(Path("b.json").read_text())["baseline"]


def failures(*more):
    found = report(*GATE, *more, status=1)
    assert found["passed"] is False
    return [(f["code"], f["name"]) for f in found["failures"]]


@pytest.fixture
def baseline(workdir):
    write()
    assert "3 added" in fpq(*GATE, "--update-baseline").stderr
    return Path("b.json")


def test_it_has_a_sorted_line_for_each_row(baseline):
    lines = baseline.read_text().splitlines()
    assert lines[:4] == ["{", '  "schema_version": 1,', '  "command": "check",', '  "baseline": [']
    rows = [json.loads(line.rstrip(",")) for line in lines[4:-2]]
    assert [(row["name"], row["sqnr_db"]) for row in rows] == [
        ("exact", None),
        ("layer.9", round(sqnr(Y), 3)),
        ("layer.10", round(sqnr(X), 3)),
    ]
    by_block = oracle.metrics([X.numpy()], "nvfp4")["block_sqnr_db"]
    assert (rows[2]["shape"], rows[2]["block_sqnr_db"]) == ([64, 64], round(by_block, 3))


def test_it_is_the_same_for_every_thread_count_backend_and_order():
    saved("m.safetensors", {"big": gaussian(1024, 1024), "small": X})
    texts = set()
    for more in (["--threads", 1], ["--threads", 7, "--sort", "mse"], ["--backend", "reference"]):
        fpq("check", "m.safetensors", "--baseline", "b.json", "--update-baseline", *more)
        texts.add(Path("b.json").read_bytes())
    assert len(texts) == 1
    fpq("check", "m.safetensors", "--baseline", "b.json", "--tolerance-db", 0)


def test_a_fall_shows_both_values_and_a_command_that_finds_the_blocks(baseline):
    name = "layer.10"
    write(**{name: torch.cat([X[:63], WORSE[:1]])})
    found = report(*GATE, status=1)
    first = found["failures"][0]
    now = sqnr(torch.cat([X[:63], WORSE[:1]]))
    assert (first["name"], first["metric"]) == (name, "sqnr_db")
    assert (first["baseline"], first["value"]) == (round(sqnr(X), 3), round(now, 3))
    assert [row["passed"] for row in found["tensors"]] == [True, True, False]
    assert found["tensors"][2]["baseline_sqnr_db"] == first["baseline"]
    shown = fpq(*GATE, status=1).stdout
    assert f"{name}: nvfp4 sqnr_db fell from {sqnr(X):.3f} to {now:.3f}" in shown
    assert first["command"] in shown
    blocks = report(*shlex.split(first["command"])[1:])["blocks"]
    assert [block["rows"] for block in blocks[:4]] == [[63, 64]] * 4


@pytest.mark.parametrize("name", ["a b'$(x)", "w[0]", "w*", "-w"])
def test_the_command_names_one_tensor_as_it_was_measured(name):
    saved("m.safetensors", {name: X, "w0": Y})
    flags = "--format", "nvfp4:sr", "--seed", 3, "--amax", 2.5, "--orientation", "columnwise"
    found = report("check", "m.safetensors", *flags, "--min", "sqnr_db=99", status=1)
    (failure,) = (f for f in found["failures"] if f["name"] == name)
    (row,) = report(*shlex.split(failure["command"])[1:])["tensors"]
    assert (row["name"], row["sqnr_db"]) == (name, failure["value"])


@pytest.mark.parametrize("metric", ["sqnr_db", "block_sqnr_db"])
def test_the_tolerance_applies_to_each_metric(baseline, metric):
    def raise_baseline(by):
        document = json.loads(text)
        document["baseline"][1][metric] += by
        baseline.write_text(json.dumps(document))

    text = baseline.read_text()
    for by in (-5, 0.05):
        raise_baseline(by)
        fpq(*GATE)
    raise_baseline(0.051)
    assert [f["metric"] for f in report(*GATE, status=1)["failures"]] == [metric]
    fpq(*GATE, "--tolerance-db", 0.06)


def test_a_lossless_tensor_must_stay_so(baseline):
    write(exact=Y[:4, :32])
    assert "fell from lossless" in fpq(*GATE, status=1).stdout


def test_a_tensor_that_has_become_zeros_fails(baseline):
    write(**{"layer.9": Y * 0})
    assert failures() == [("baseline-changed", "layer.9")]


def test_a_vanished_or_skipped_tensor_fails_and_a_new_one_warns(baseline):
    write(extra=X)
    assert codes(report(*GATE)) == ["baseline-new"]
    write(exact=None)
    assert failures() == [("baseline-missing", "exact")]
    write(exact=torch.ones(5))
    assert failures() == [("baseline-missing", "exact")]
    write()
    assert failures("--rule", "exact=skip") == [("baseline-missing", "exact")]


def test_a_changed_shape_format_or_orientation_fails(baseline):
    assert failures("--rule", "exact=mxfp8") == [("baseline-changed", "exact")]
    assert len(failures("--orientation", "columnwise")) == 3
    write(exact=EXACT.reshape(2, 64))
    assert "its shape was [4, 32], and is [2, 64]" in fpq(*GATE, status=1).stdout


def test_a_weight_that_is_no_longer_quantized_fails():
    reference = "--reference", saved("r.safetensors", {"a": X, "b": Y})
    saved("m.safetensors", modelopt_nvfp4("a", X) | modelopt_nvfp4("b", Y))
    fpq(*GATE, *reference, "--update-baseline")
    saved("m.safetensors", modelopt_nvfp4("a", X) | {"b": Y})
    assert failures(*reference) == [("baseline-changed", "b")]


def test_nan_fails_and_is_never_recorded(baseline):
    before = baseline.read_bytes()
    write(exact=EXACT * torch.nan, extra=X)
    assert failures() == [("nonfinite", "exact")]
    assert "was not written" in fpq(*GATE, "--update-baseline", status=1).stderr
    assert baseline.read_bytes() == before


def test_an_absent_original_cannot_pass():
    gate = "check", SAMPLES / "mixed", "--baseline", "b.json"
    assert "a baseline needs the original" in error(*gate, "--update-baseline")
    fpq(*gate, "--update-baseline", "--reference", SAMPLES / "model.safetensors")
    assert "a baseline needs the original" in error(*gate)
    assert "no such file" in error(*gate, "--reference", "absent.safetensors")
    assert "no one tensor in the reference" in error(
        *gate, "--reference", saved("r.safetensors", MODEL)
    )


def test_a_narrower_run_says_so_and_keeps_the_other_rows(baseline):
    write(extra=X, **{"layer.9": None})
    assert codes(report(*GATE, "--tensor", "exact")) == ["baseline-unchecked"]
    assert "none of its rows" in error(*GATE, "--tensor", "extra")
    fpq(*GATE, "--tensor", "e*", "--update-baseline")
    assert [row["name"] for row in stored_rows()] == ["exact", "extra", "layer.9", "layer.10"]
    assert "1 removed" in fpq(*GATE, "--update-baseline").stderr


ROW = {"name": "w", "format": "nvfp4", "orientation": "rowwise", "origin": "stored", "shape": [1]}
FIGURES = {"sqnr_db": 20, "block_sqnr_db": 20}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"schema_version": 2, "baseline": [ROW | FIGURES]}, "schema_version is 2"),
        ({"schema_version": 1, "tensors": []}, "a report, not a baseline"),
        ({"model_type": "llama"}, "not a baseline"),
        ([], "not a baseline"),
        ({"schema_version": 1, "baseline": [ROW]}, "missing required field `sqnr_db`"),
        ({"schema_version": 1, "baseline": [ROW | FIGURES | {"sqnr_db": float("nan")}]}, "row 1"),
        ({"schema_version": 1, "baseline": [ROW | FIGURES | {"sqnr_db": "20"}]}, "row 1"),
        ({"schema_version": 1, "baseline": [ROW | FIGURES, ROW | FIGURES | {"shape": []}]}, "two"),
        ("{\n<<<<<<< HEAD\n", "merge conflict"),
    ],
)
def test_a_file_that_is_no_baseline_neither_passes_nor_is_replaced(document, expected):
    write()
    Path("b.json").write_text(
        text := document if isinstance(document, str) else json.dumps(document)
    )
    assert expected in error(*GATE)
    assert expected in error(*GATE, "--update-baseline")
    assert Path("b.json").read_text() == text


def test_an_absent_or_empty_baseline_cannot_pass():
    write()
    assert "no such baseline" in error(*GATE)
    for text in ("", '{"schema_version": 1, "baseline": []}'):
        Path("b.json").write_text(text)
        assert "no rows" in error(*GATE)
        fpq(*GATE, "--update-baseline")


def test_bad_flags(baseline):
    assert "needs --baseline" in error(*GATE[:4], "--update-baseline")
    assert "needs --baseline" in error(*GATE[:4], "--tolerance-db", 1, "--min", "sqnr_db=1")
    assert "is empty" in error(*GATE[:5], "")
    for bad in ("nan", "inf", "-1"):
        assert "--tolerance-db must" in error(*GATE, "--tolerance-db", bad)
    assert "never writes over" in error(*GATE, "--output", "b.json")
    assert "twice" in error(*GATE[:5], "c.json", "--update-baseline", "--output", "c.json")
    assert "no folder" in error(*GATE[:5], "no/b.json", "--update-baseline")


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_windows_text_reads_the_same(baseline, mark):
    write(exact=None, **{"layer.10": WORSE})
    Path("ci").mkdir()
    config = Path("ci/fpq.toml")
    config.write_text('baseline = "../b.json"\n[[rule]]\nmatch = "*"\nformat = "nvfp4"\n')
    args = "check", "m.safetensors", "--config", config
    clean = report(*args, status=1)
    assert len(clean["failures"]) == 3
    for file in (baseline, config):
        encoding = "utf-16-le" if mark == codecs.BOM_UTF16_LE else "utf-8"
        file.write_bytes(mark + file.read_text().replace("\n", "\r\n").encode(encoding))
    assert report(*args, status=1) == clean


def test_an_original_of_zeros_is_recorded_and_read_back():
    reference = "--reference", saved("r.safetensors", {"bias": torch.zeros(4)})
    gate = "check", saved("m.safetensors", {"bias": torch.ones(4)}), *reference, *GATE[4:]
    fpq(*gate, "--update-baseline")
    assert stored_rows()[0]["sqnr_db"] == "-inf"
    fpq(*gate)
