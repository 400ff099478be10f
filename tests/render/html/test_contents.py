"""What Python puts into the page."""

import shlex
import sys
from pathlib import Path

import pytest
import torch

from fpqcli.render.html import document, findings, listing, page, trends
from support import oracle
from support.cli import SAMPLES, codes, error, fpq, in_subprocess, peak_megabytes, report, saved
from support.models import Net, batches, captured
from support.pages import Packed, packed, written
from support.tensors import gaussian
from support.writers import modelopt_nvfp4

pytestmark = pytest.mark.usefixtures("workdir")


def spoilt(seed=0):
    """NVFP4 has no code for 5 beside 6."""
    x = gaussian(2, 32, seed=seed)
    x[0, :16], x[0, 0] = 50, 60
    return x


@pytest.mark.parametrize("command", ["stats", "check", "lint"])
def test_a_missing_extra_is_reported_before_the_checkpoint_is_opened(command, monkeypatch):
    monkeypatch.setattr(document, "find_spec", lambda _: None)
    limit = ["--max", "nonfinite=0"] * (command == "check")
    message = error(command, "absent.safetensors", "--output", "report.html", *limit)
    assert "pip install plotly" in message
    assert not Path("report.html").exists()


def test_every_run_writes_the_same_bytes_without_importing_torch_or_plotly():
    args = "stats", SAMPLES / "model.safetensors"
    after = "assert not {'torch', 'plotly'} & set(sys.modules)"
    env = {"PYTHONHASHSEED": "1"}
    done = in_subprocess(*args, "--threads", 1, "--output", "a.html", after=after, env=env)
    assert done.returncode == 0, done.stderr
    assert Path("a.html").read_bytes() == written(*args, "--threads", 3).read_bytes()


@pytest.mark.exhaustive
def test_a_thousand_tensors_fit_in_ten_megabytes_with_all_their_detail():
    """Random values deflate worst. The maps of one format get as many cells as those of two."""
    values = gaussian(1127, 320, dtype=torch.bfloat16)
    tensors = {f"layers.{n // 10}.proj{n % 10}.weight": values[n : n + 128] for n in range(1000)}
    path = written("stats", saved("m.safetensors", tensors), "--format", "nvfp4")
    assert path.stat().st_size < 10e6
    assert sum("map" in detail for detail in Packed(path).details.values()) == 1000


def test_detail_goes_to_the_worst_tensors_when_the_bytes_run_out(monkeypatch):
    tensors = {f"t{n}": gaussian(2, 32, seed=n) for n in range(100)} | {"t90": spoilt()}
    args = "stats", saved("m.safetensors", tensors), "--format", "nvfp4"
    monkeypatch.setattr(page, "MAX_BYTES", written(*args).stat().st_size - 1_000)
    monkeypatch.setattr(page, "_LEAST_DETAIL_BYTES", 0)
    found = Packed(path := written(*args))
    assert path.stat().st_size <= page.MAX_BYTES
    assert 0 < found.detailed_count == len(found.details) < found.data["measured"] == 100
    assert ("t90", "nvfp4") in found.details


def test_charts_cover_the_rows_that_the_table_has_no_room_for(monkeypatch):
    monkeypatch.setattr(listing, "MAX_ROWS", 2)
    names = [f"layers.{layer}.experts.{n}.w1" for layer in range(3) for n in range(30)]
    tensors = {name: gaussian(2, 32, seed=n) for n, name in enumerate(names)}
    found = packed("stats", saved("m.safetensors", tensors), "--format", "nvfp4")

    def sqnr_db(name):
        return oracle.metrics([tensors[name].numpy()], "nvfp4")["sqnr_db"]

    (panel,) = found.data["map"]["panels"]
    assert len(found.rows) < 45
    assert panel["counts"] == [30] * 3
    worst = [found.rows[position]["name"] for position in panel["worst"]["sqnr_db"]]
    assert worst == [min(names[at : at + 30], key=sqnr_db) for at in (0, 30, 60)]
    assert found.data["sizes"]["byProjection"][0]["size"] == 90 * (32 + 128 * 4 + 4)


def test_findings_and_trends_beyond_their_room_are_counted(monkeypatch):
    monkeypatch.setattr(findings, "MAX_ITEMS", 3)
    monkeypatch.setattr(trends, "MAX_TREND_POINTS", 4)
    for step in (1, 2):
        tensors = {f"t{n}": gaussian(2, 32) * step**n for n in range(5)}
        for x in tensors.values():
            x[0, 0] = torch.nan
        saved(f"dump/step_{step}.safetensors", tensors)
    data = packed("stats", "dump", "--format", "nvfp4").data
    (group,) = data["findings"]["groups"]
    assert (group["code"], group["count"], len(group["items"])) == ("nonfinite", 10, 3)
    assert data["trends"]["count"] == 5
    assert len(data["trends"]["tensors"]) == 2


def test_a_tensor_with_no_map_says_why():
    plain = {"exact": torch.ones(2, 32), "whole": gaussian(600, 256)}
    found = packed("stats", saved("m.safetensors", plain), "--format", "fp8").details
    assert found["exact", "fp8"]["why"] == "Every block is exact."
    assert found["whole", "fp8"]["why"].startswith("One scale covers the whole tensor")

    stored = saved("q.safetensors", modelopt_nvfp4("w.weight", spoilt()))
    detail = packed("stats", stored).details["w.weight", "nvfp4"]
    assert "--reference" in detail["why"]
    assert sum(detail["counts"]) == 4


@pytest.mark.parametrize("command", ["stats", "lint"])
def test_a_stored_tensor_is_mapped_against_its_reference(command):
    x = gaussian(40, 64)
    stored = modelopt_nvfp4("w.weight", x)
    stored["w.weight_scale"].view(torch.uint8)[30, 2] -= 16
    args = saved("q.safetensors", stored), "--reference", saved("o.safetensors", {"w.weight": x})
    worst = packed(command, *args, status=None).details["w.weight", "nvfp4"]["blocks"][0]
    assert (worst["rows"], worst["cols"]) == ([30, 31], [32, 48])
    expected = oracle.decoded(x.numpy(), "nvfp4")[30, 32:48] / 4
    assert list(map(float, worst["decoded"])) == pytest.approx(expected, rel=1e-3)


def test_a_lint_pools_the_error_only_if_every_tensor_was_compared():
    plain = {"a.weight": gaussian(4, 64), "b.weight": spoilt()}
    stored = {k: v for name, x in plain.items() for k, v in modelopt_nvfp4(name, x).items()}
    args = "lint", saved("q.safetensors", stored), "--reference"
    data = packed(*args, saved("o.safetensors", plain)).data
    expected = oracle.metrics([x.numpy() for x in plain.values()], "nvfp4")["sqnr_db"]
    assert data["cards"][0]["figures"][0]["text"] == f"{expected:.2f}"
    assert f"{expected:.2f}" in data["totals"]["rows"][0]
    data = packed(*args, saved("o.safetensors", {"a.weight": plain["a.weight"]})).data
    assert "sqnr_db" not in [column["key"] for column in data["totals"]["columns"]]


def test_totals_claim_no_more_than_they_cover():
    path = captured(Net(1), batches(1))
    plan = packed("plan", path, "--dump", "dump", "--bits", 8).data
    assert (plan["spread"], plan["totals"]["rows"]) == (None, [])
    flags = "--format", "nvfp4", "--rule", "*down*=mxfp8", "--max", "nonfinite=0"
    total = packed("check", path, *flags).data["cards"][-1]
    assert (total["title"], total["count"]) == ("all measured", "3 tensors")


def test_a_tile_lists_the_elements_with_most_error():
    x = torch.zeros(16, 32)
    x[9, 16], x[12, 21] = 6, 4.75
    args = "stats", saved("x.safetensors", {"x": x}), "--format", "nvfp4:2d"
    (block,) = packed(*args).details["x", "nvfp4:2d"]["blocks"]
    at = block["largest"]
    assert len(block["offsets"]) == 32
    assert divmod(block["offsets"][at], 16) == (12, 5)
    assert [block[key][at] for key in ("values", "decoded", "misses")] == ["4.75", "4", "-0.75"]


def test_a_fall_from_the_baseline_is_shown_with_the_command_that_finds_its_block():
    gate = "check", "m.safetensors", "--baseline", "b.json", "--tolerance-db", "1"
    before, now = gaussian(2, 32), spoilt()
    saved("m.safetensors", {"a": before, "b": before})
    fpq(*gate, "--format", "nvfp4", "--update-baseline")
    saved("m.safetensors", {"a": before, "b": now})
    found = packed(*gate, "--format", "nvfp4", status=1)
    old, new = (oracle.metrics([x.numpy()], "nvfp4")["sqnr_db"] for x in (before, now))
    assert [(row["passed"], row["sqnr_change_db"]) for row in found.rows] == [
        ("passed", "+0.00"),
        ("failed", f"{new - old:+.2f}"),
    ]
    failure = found.data["findings"]["groups"][0]["items"][0]
    block = report(*shlex.split(failure["command"])[1:])["blocks"][0]
    assert (failure["position"], block["name"], block["index"]) == (1, "b", 0)


def test_a_report_with_nothing_measured_says_what_was_skipped():
    found = packed("stats", saved("x.safetensors", {"bias": torch.ones(8)}))
    (group,) = found.data["skipped"]["groups"]
    assert found.rows == []
    assert (group["reason"], group["items"][0]["name"]) == ("fewer than two axes", "bias")


def test_a_pass_says_so_when_something_could_not_be_checked():
    stored = saved("q.safetensors", modelopt_nvfp4("w.weight", gaussian(2, 32)))
    assert "unchecked" in codes(report("lint", stored))
    heading = packed("lint", stored).data["heading"]
    assert heading["verdict"] == "Passed"
    assert "Not checked: whether its tensors and settings are the original's" in heading["because"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_tensor():
    peaks = []
    for count in (4, 16):
        saved("m.safetensors", {"x": gaussian(1024, 2048).repeat(count, 1), "y": gaussian(2, 32)})
        args = "--format", "nvfp4", "--orientation", "columnwise", "--output", "report.html"
        peaks.append(peak_megabytes("stats", "m.safetensors", *args))
    assert peaks[1] - peaks[0] < 45, "the tensor grew by 96 MB"
