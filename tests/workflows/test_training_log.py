"""`fpq stats` and `fpq check` on the log of a training run."""

import csv
import json
import runpy
from pathlib import Path

import junitparser
import numpy as np
import pytest

import fpqcli
from fpqcli.measuring import log_trends
from fpqcli.render.text import elided
from support.cli import ROOT, codes, error, fpq, report

pytestmark = pytest.mark.usefixtures("workdir")
QUIET = {"amax": 4.0, "sqnr_db": 20.0, "block_sqnr_db": 20.0, "gain": 1.0, "mse": 1.0}
QUIET |= {"underflow_pct": 7.0, "overflow_pct": 0.0, "flushed_blocks": 0, "block_count": 100}
QUIET |= {"scale_log2_std": 0.5, "nonfinite": 0, "zero_blocks": 0, "channel_ratio": 2.0}
STEPS = range(10**9, 10**9 + 4000, 100)


def write_log(start=STEPS[25], folder="log", steps=STEPS, until=np.inf, **changed):
    """Three layers with noisy figures. Layer b has the `changed` ones from `start` on."""
    noise, lines = np.random.default_rng(0), [{"fpq_watch": 1}]
    for step in steps:
        for name in "abc":
            row = {k: v * (1 + 0.01 * noise.normal()) if v else v for k, v in QUIET.items()}
            row |= changed if name == "b" and start <= step < until else {}
            place = {"role": "input", "format": "nvfp4", "orientation": "rowwise"}
            lines.append({"step": step, "name": name, **place, **row})
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "rank_0.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


HARMS = {
    "nonfinite": {"nonfinite": 1},
    "underflow_pct": {"underflow_pct": 99.8},
    "overflow_pct": {"overflow_pct": 19},
    "flushed_pct": {"flushed_blocks": 80, "zero_blocks": 80},
    "sqnr_db": {"sqnr_db": 5},
    "channel_ratio": {"channel_ratio": 2000},
}


@pytest.mark.parametrize("start", [STEPS[0], STEPS[25]])
@pytest.mark.parametrize("metric", HARMS)
def test_each_lasting_harm_leads_with_its_step_and_fails_the_gate(metric, start):
    write_log(start, **HARMS[metric])
    first, *rest = report("stats", "log")["changes"]
    assert [first[key] for key in ("name", "step", "alarm", "metric")] == ["b", start, True, metric]
    assert not any(change["alarm"] for change in rest)
    assert f"{start:,}" in fpq("stats", "log").stdout
    assert {f["name"] for f in report("check", "log", status=1)["failures"]} == {"b.input"}


@pytest.mark.parametrize(
    ("key", "value"), [("amax", 4e6), ("scale_log2_std", 6), ("sqnr_db", 14), ("underflow_pct", 40)]
)
def test_a_change_that_a_scale_absorbs_is_ranked_first_and_is_no_alarm(key, value):
    write_log(**{key: value})
    first = report("stats", "log")["changes"][0]
    assert [first[k] for k in ("name", "step", "alarm", "metric")] == ["b", STEPS[25], False, key]
    assert fpqcli.check("log")


def test_one_bad_step_is_no_alarm():
    write_log(until=STEPS[26], underflow_pct=99.8, sqnr_db=1)
    assert fpqcli.check("log")


@pytest.mark.parametrize("length", [13, 20, 40])
def test_an_alarm_stays_however_much_more_is_logged(length):
    write_log(STEPS[10], steps=STEPS[:length], until=STEPS[13], channel_ratio=80)
    (failure,) = fpqcli.check("log").failures
    assert (failure.name, f"{STEPS[10]:,}" in failure.message) == ("b.input", True)


def test_the_csv_of_a_log_has_every_step_and_a_sorted_table_keeps_its_column():
    write_log()
    fpq("stats", "log", "--output", "r.csv")
    rows = list(csv.DictReader(Path("r.csv").read_text().splitlines()))
    assert [(int(r["step"]), r["name"]) for r in rows] == [(n, x) for n in STEPS for x in "abc"]
    write_log(sqnr_db=12.34)
    assert "12.3" in fpq("stats", "log", "--all", "--sort", "sqnr_db").stdout


def test_diff_ranks_where_two_runs_part_and_says_from_which_step():
    write_log(folder="a")
    write_log(folder="b", steps=STEPS[:30], amax=400)
    outputs = [word for kind in ("csv", "xml", "md") for word in ("--output", f"r.{kind}")]
    first, *rest = report("diff", "a", "b", *outputs, status=1)["tensors"]
    assert [first[k] for k in ("name", "metric", "step", "b")] == ["b", "amax", STEPS[25], 400]
    assert {row["status"] for row in rest} == {"same"}
    assert f"{STEPS[25]:,}" in fpq("diff", "a", "b", status=1).stdout
    assert "amax" in Path("r.csv").read_text()
    assert report("diff", "a", "a")["passed"]


def test_diff_refuses_logs_with_no_step_in_common():
    write_log(folder="a", steps=STEPS[:3])
    write_log(folder="b", steps=STEPS[3:])
    assert "step" in error("diff", "a", "b")


def test_a_tensor_that_grows_from_zero_raises_no_alarm():
    row = QUIET | {"name": "lora_B", "role": "weight", "format": "nvfp4", "orientation": "rowwise"}
    lines = [{"fpq_watch": 1}, *({"step": n} | row | {"amax": min(n, 40) ** 3} for n in range(99))]
    Path("rank_0.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert fpqcli.check(".")


def test_one_rank_that_stopped_fails_though_the_others_went_on():
    write_log()
    Path("log/rank_1.jsonl").write_text(
        "".join(Path("log/rank_0.jsonl").read_text().splitlines(True)[:4])
    )
    note = {"step": STEPS[1], "code": "watch-stopped", "severity": "error", "name": None}
    Path("log/notes").mkdir()
    Path("log/notes/rank_1.txt").write_text(json.dumps(note | {"message": "it stopped."}) + "\n")
    assert [failure.code for failure in fpqcli.check("log").failures] == ["watch-stopped"]


def test_a_limit_holds_at_every_step_and_takes_the_place_of_the_alarm():
    write_log(amax=400, channel_ratio=2000)
    assert codes(report("check", "log", "--max", "amax=500")) == ["trend"]
    outputs = ("--output", "r.xml", "--output", "r.md", "--output", "r.csv")
    (failure,) = report("check", "log", "--max", "amax=300", *outputs, status=1)["failures"]
    assert f"at step {STEPS[25]:,}" in failure["message"]
    assert "15 steps" in failure["message"]
    assert junitparser.JUnitXml.fromfile("r.xml").failures == 1
    assert f"{STEPS[-1]:,}" in fpq(*failure["command"].split()[1:]).stdout
    assert report("check", "log", "--exclude", "b")["passed"]


def test_what_a_log_cannot_answer_is_an_error():
    write_log()
    assert "no row has a figure" in error("check", "log", "--min", "sqnr_db@mxfp8=1")
    assert "--baseline does not apply" in error("check", "log", "--baseline", "b.json")
    assert "LAYER.ROLE" in error("stats", "log", "--tensor", "z")
    text = (path := Path("log/rank_0.jsonl")).read_text()
    for damaged, message in (
        (text.replace('"sqnr_db"', "sqnr_db", 1), "is damaged"),
        (text.replace('"fpq_watch": 1', '"fpq_watch": 2'), "version 2"),
        (text[:5], "no row yet"),
    ):
        path.write_text(damaged)
        assert message in error("stats", "log")


def test_a_long_log_is_thinned_to_its_worst_points(monkeypatch):
    monkeypatch.setattr(log_trends, "MAX_POINTS", 30)
    write_log(sqnr_db=5)
    found = report("stats", "log")
    assert (found["run"]["steps_per_point"], found["trends"][0]["steps"]) == (2, list(STEPS[1::2]))
    assert found["trends"][0]["sqnr_db"].count(5) == 8


@pytest.mark.parametrize("width", range(16, 60, 7))
def test_a_shortened_name_keeps_its_step(width):
    text = elided("rank_0/step_123456.safetensors/model.layers.11.mlp.down_proj.input", width)
    assert ("step_123456" in text, len(text) <= width) == (True, True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("steps", [60, 300])
@pytest.mark.parametrize("healthy", [False, True])
def test_the_example_puts_both_faults_first_and_a_healthy_run_raises_nothing(steps, healthy):
    runpy.run_path(str(ROOT / "examples/watch_training.py"))["train"]("log", steps, healthy)
    found = fpqcli.check("log")
    if healthy:
        assert (found.passed, found.findings) == (True, [])
        return
    outlier, underflow = sorted(found.document["changes"][:2], key=lambda change: change["step"])
    keys = ("name", "role", "metric", "step")
    assert [outlier[key] for key in keys] == [
        "blocks.1.down",
        "input",
        "channel_ratio",
        0.4 * steps,
    ]
    assert [underflow[key] for key in keys] == [
        "blocks.2.up",
        "output_grad",
        "underflow_pct",
        0.6 * steps,
    ]
    assert (outlier["hot_channels"][0]["index"], found.passed) == (37, False)
