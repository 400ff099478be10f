"""The page says what each figure means and what was not looked at, so that it misleads nobody."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import fpqcli
from support import oracle
from support.cli import SAMPLES, codes, fpq, report, saved
from support.pages import (
    eventually,
    figures,
    packed,
    place_on,
    point_at,
    table,
    tensor_panel,
    traces,
    written,
)
from support.tensors import gaussian
from support.writers import modelopt_nvfp4

pytestmark = pytest.mark.usefixtures("workdir")


def layers(count=3):
    return {f"layers.{n}.w.weight": gaussian(8, 64, seed=n) for n in range(count)}


def exported(tensors):
    return {k: v for name, x in tensors.items() for k, v in modelopt_nvfp4(name, x).items()}


def context(page):
    return figures(page.locator(".context"))


@pytest.mark.exhaustive
def test_outlier_rows_and_columns_are_named_and_marked_and_a_tap_explains_a_cell(visit):
    page = visit(written("stats", SAMPLES / "activations.safetensors"))
    chart = tensor_panel(page).locator(".error-map .chart")
    arrows = [a for a in chart.evaluate("node => node.layout.annotations") if "ax" in a]
    marked = {(a["text"], a["x"] if a["ay"] else a["y"]) for a in arrows}
    assert marked == {("411", 411.5), ("37", 37.5), ("200", 200.5)}
    for part in (page.locator("#findings"), page.locator(".error-map")):
        assert set(re.findall(r"(\d+) \(\d+x\)", part.text_content())) == {"411", "37", "200"}
    assert "The stronger a cell's colour" in page.locator(".error-map").text_content()
    if hasattr(page, "touchscreen"):  # WebKitGTK's driver has none.
        page.touchscreen.tap(*place_on(chart, 100, 20))
        assert "columns 96:112" in eventually(page.locator(".tip:popover-open").text_content)


def test_any_tensor_of_any_command_has_its_outliers():
    tensors = layers()
    tensors["layers.1.w.weight"][:, 9] *= 50
    found = packed("check", saved("m.safetensors", tensors), "--min", "sqnr_db=1").details
    for (name, _), detail in found.items():
        columns = [o["largest"] for o in detail["map"]["outliers"] if o["axis"] == "column"]
        assert [n for own in columns for n, _ in own] == [9] * (name == "layers.1.w.weight")


def test_nan_is_marked_and_never_looks_exact(visit):
    tensors = layers()
    tensors["layers.1.w.weight"][:] = torch.nan
    tensors["layers.2.w.weight"][0, 0] = torch.inf
    args = saved("m.safetensors", tensors), "--format", "nvfp4"
    assert "all-zeros" not in codes(report("check", *args, "--min", "sqnr_db=1", status=1))
    page = visit(written("stats", *args))
    sound, void, spoilt = table(page, "#tensors")
    assert [line["tensor"].endswith("NaN") for line in (sound, void, spoilt)] == [False, True, True]
    assert [void[key] for key in ("SQNR dB", "block SQNR dB", "underflow %")] == ["-"] * 3
    assert "NaN or Inf in 2 tensors" in page.locator(".card").text_content()
    chart = page.locator("#layers .chart")
    heat, _, marks, _ = traces(chart)
    assert (heat["z"][0][1], marks["x"]) == (None, [1, 2])
    assert point_at(chart, 1, 0)[-1] == "Holds NaN or Inf"
    page.locator("#tensors").get_by_role("button", name="layers.1.w").click()
    assert "exact" not in (text := tensor_panel(page).text_content())
    assert "it has no figures" in text


@pytest.mark.exhaustive
def test_a_card_links_the_worst_by_its_own_figure_and_the_page_names_the_dump(visit):
    """The first layer has the worse output, and the second matters more to the loss."""
    net = torch.nn.ModuleList(torch.nn.Linear(64, 8, bias=False) for _ in range(2))
    net[0].weight.data = torch.tensor([6.0] + [5.0] * 15).repeat(8, 4)
    net[1].weight.data = gaussian(8, 64)
    net.forward = lambda x: 1e-4 * net[0](x).sum() + net[1](x).sum()
    with fpqcli.capture(net, "dump"):
        net(gaussian(16, 64)).backward()
    args = "stats", saved("m.safetensors", net.state_dict()), "--dump", "dump", "--format", "nvfp4"
    first, second = report(*args)["tensors"]
    assert first["sensitivity"] < second["sensitivity"]
    page = visit(written(*args))
    assert page.locator(".card .lead span").text_content() == "output SQNR dB"
    worst = f"Worst output SQNR dB, {first['output_sqnr_db']:.2f}: 0.weight"
    assert page.locator(".card .worst").text_content() == worst
    assert context(page) == {"Dump": "dump"}
    assert "sum(" not in page.locator("main").text_content()


def test_lint_does_not_pass_a_row_that_it_could_not_compare(visit):
    args = (
        saved("q.safetensors", exported(layers())),
        "--reference",
        saved("m.safetensors", layers(2)),
    )
    page = visit(written("lint", *args))
    results = [(line["tensor"][7], line["result"]) for line in table(page, "#tensors")]
    assert results == [("2", "not compared"), ("0", "passed"), ("1", "passed")]
    gap = "Not checked: layers.2.w.weight, not compared with the original."
    assert gap in page.locator(".verdict").text_content()
    assert context(page) == {"Reference": "m.safetensors"}
    page.get_by_label("Colour by").select_option(label="result")
    (levels,) = traces(page.locator("#layers .chart"))[0]["z"]
    assert levels[0] == levels[1] != levels[2]


@pytest.mark.exhaustive
def test_a_check_names_what_it_was_judged_by_and_each_shortfall(visit):
    path = saved("hub/models--org--tiny-1b/snapshots/0a1b/model.safetensors", layers(2))
    Path("fpq.toml").write_text('[[rule]]\nmatch = "*.1.*"\nmax = { "underflow_pct@nvfp4" = 50 }')
    args = "check", Path(path).parent, "--format", "nvfp4", "--baseline", "b.json"
    fpq(*args, "--update-baseline")
    page = visit(written(*args, "--min", "sqnr_db=10"))
    assert page.locator("h1").text_content() == "org/tiny-1b"
    assert page.locator(".context dd").all_text_contents() == [
        str(Path(path).parent),
        "fpq.toml",
        "SQNR dB at least 10",
        "underflow % at most 50 in nvfp4, for *.1.*",
        "b.json: a tensor may fall by 0.05 dB",
    ]
    page = visit(written(*args, "--min", "sqnr_db=25", status=1))
    gaps = [25 - oracle.metrics([x.numpy()], "nvfp4")["sqnr_db"] for x in layers(2).values()]
    expected = [f"{gap:.3g} dB under the limit" for gap in sorted(gaps, reverse=True)]
    assert page.locator("#findings li .shortfall").all_text_contents() == expected


def test_a_diff_counts_what_differs_and_shows_the_first_block_that_does(visit):
    a, b = exported(layers()), exported(layers(4))
    codes_of_a = a["layers.1.w.weight"]
    b["layers.1.w.weight"][2, 9] ^= 0x01  # Element 2 of the second block of row 2.
    page = visit(written("diff", saved("a.safetensors", a), saved("b.safetensors", b), status=1))
    assert context(page) == {"A": "a.safetensors", "B": "b.safetensors"}
    counts = {"same": "2", "changed": "1", "only in A": "0", "only in B": "1"}
    assert figures(page.locator(".card")) == counts
    lines = table(page, "#tensors")
    assert [line["status"] for line in lines] == ["changed", "only in B", "same", "same"]
    assert (lines[3]["SQNR dB"], lines[1]["format in A"]) == ("exact", "-")
    assert (np.array(traces(page.locator("#layers .chart"))[0]["z"]) > 0.7).tolist() == [
        [False, True, False, True]
    ]
    page.locator("#tensors td button").first.click()
    block = tensor_panel(page).locator(".difference")
    assert block.locator("h3").text_content() == "Block 9 is the first that differs"
    code = int(codes_of_a[2, 9]) & 15
    marked = block.locator(".marked").all_text_contents()
    assert marked[:3] == ["2", hex(code), hex(code ^ 1)]
    levels = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert float(marked[3]) / float(marked[4]) == pytest.approx(
        levels[code & 7] / levels[code & 7 ^ 1], rel=1e-3
    )
    assert "tensor scale in A" in block.text_content()


def test_a_diff_against_the_original_counts_the_recipes():
    args = SAMPLES / "model.safetensors", SAMPLES / "mixed", "--format", "nvfp4,mxfp8"
    data = packed("diff", *args).data
    assert data["heading"]["because"] == "The bytes are those of nvfp4 or mxfp8."
    counts = {figure["heading"]: figure["text"] for figure in data["cards"][1]["figures"]}
    assert counts == {"have the bytes of mxfp8": "16", "have the bytes of nvfp4": "12"}
