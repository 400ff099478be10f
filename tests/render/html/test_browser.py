"""The page in a browser. Loading one is slow, so a test goes through several steps."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import fpqcli
from fpqcli.render.html import details, listing
from support import oracle
from support.cli import report, saved
from support.pages import (
    click,
    eventually,
    figures,
    point_at,
    table,
    tensor_panel,
    ticks,
    traces,
    written,
)
from support.tensors import gaussian
from support.writers import modelopt_nvfp4

pytestmark = pytest.mark.usefixtures("workdir")

KINDS = ("attn.q_proj", "mlp.down_proj", "mlp.up_proj")
BAD, BAD_ROW = "model.layers.3.mlp.down_proj.weight", 5


def model():
    """One block of one tensor is all but one value halfway between NVFP4's two largest."""
    names = [f"model.layers.{layer}.{kind}.weight" for layer in range(5) for kind in KINDS]
    tensors = {name: gaussian(8, 64, seed=n) for n, name in enumerate(names)}
    tensors[BAD][BAD_ROW, 32:48] = 10.0
    tensors[BAD][BAD_ROW, 32] = 12.0
    return tensors


def sqnr(x, fmt):
    return f"{oracle.metrics([x.numpy()], fmt)['sqnr_db']:.2f}"


def test_the_summary_the_map_and_a_chosen_tensor_show_the_oracles_figures(visit):
    tensors = model()
    page = visit(written("stats", saved("m.safetensors", tensors | {"norm": torch.ones(64)})))

    card = page.locator(".card", has_text="nvfp4")
    total = oracle.metrics([x.numpy() for x in tensors.values()], "nvfp4")
    assert card.locator(".lead b").text_content() == f"{total['sqnr_db']:.2f}"
    assert figures(card)["underflow %"] == f"{total['underflow_pct']:.3g}"
    assert card.locator(".worst button").text_content() == BAD
    assert [line["format"] for line in table(page, "#formats")] == ["mxfp8", "nvfp4"]
    assert figures(page.locator(".context")) == {"Not measured": "Skipped 1: fewer than two axes."}
    page.locator("#findings").get_by_text("fewer than two axes").click()
    eventually(lambda: page.locator("#findings li").all_text_contents() == ["norm"])

    # 15 tensors of 8x64: half a byte each, and 128x4 scale bytes of which 8x4 and 4 more are used.
    by_content, by_projection = page.locator("#sizes .chart").all()
    parts = [f"data: {15 * 256:,} B", f"scales: {15 * 36} B", f"padding: {15 * 480:,} B"]
    assert point_at(by_content, 1, 2) == ["nvfp4", *parts]
    assert point_at(by_projection, 1, 0.17) == [KINDS[0], f"5 tensors as nvfp4: {5 * 772:,} B"]
    ranked = sorted(sqnr(x, "nvfp4") for name, x in tensors.items() if KINDS[1] in name)
    tip = point_at(page.locator("#formats .chart"), float(ranked[0]), 1.17)
    assert tip[::2] == [BAD, f"5 tensors: worst {ranked[0]}, median {ranked[2]}, best {ranked[4]}"]

    chart = page.locator("#layers figure", has_text="nvfp4").locator(".chart")
    assert (ticks(chart, "x"), ticks(chart, "y")) == (list("01234"), list(KINDS))
    assert np.argwhere(np.array(traces(chart)[0]["z"]) == 1).tolist() == [[1, 3]]
    assert point_at(chart, 3, 1) == [BAD, f"nvfp4, SQNR dB {sqnr(tensors[BAD], 'nvfp4')}"]
    click(page)

    panel = tensor_panel(page)
    blocks = list(oracle.quantized_blocks(tensors[BAD].numpy(), "nvfp4"))
    x, q, scale, _ = blocks[BAD_ROW * 4 + 2]
    assert panel.locator("h2").text_content() == BAD
    worst = table(page, ".blocks")[0]
    assert [worst[key] for key in ("block", "rows", "columns")] == ["22", "5:6", "32:48"]
    assert float(worst["scale"]) == pytest.approx(scale, rel=1e-3)
    columns, values, _, decoded, _ = (
        line.locator("td").all_text_contents() for line in panel.locator(".elements tr").all()
    )
    assert columns == [str(n) for n in range(32, 48)]
    assert list(map(float, values + decoded)) == pytest.approx([*x, *q], rel=1e-3)

    (bars,) = traces(panel.locator(".histogram .chart"))
    scales, counts = zip(*sorted(Counter(s for _, _, s, _ in blocks).items()), strict=True)
    assert bars["y"] == list(counts)
    assert np.exp2(bars["x"]) == pytest.approx(scales, rel=1e-3)
    place, error = point_at(panel.locator(".error-map .chart"), 2, 0.5)
    low, high = map(float, re.fullmatch(r"squared error (\S+) to (\S+)", error).groups())
    assert place == "rows 0:1, columns 0:16"
    assert 0.99 * low <= ((blocks[0][0] - blocks[0][1]) ** 2).sum() <= 1.01 * high <= 1.2 * low

    panel.get_by_role("button", name="mxfp8").click()
    assert figures(tensor_panel(page).locator(".key"))["SQNR dB"] == sqnr(tensors[BAD], "mxfp8")


@pytest.mark.exhaustive
def test_the_table_sorts_and_filters_and_all_works_by_keyboard_on_a_narrow_screen(visit):
    tensors = model() | {"exact": torch.ones(8, 64)}
    path = written("stats", saved("m.safetensors", tensors))
    page = visit(path, width=390)
    assert (
        page.evaluate("document.documentElement.scrollWidth") <= page.evaluate("innerWidth") < 450
    )

    def shown(heading):
        return [line[heading] for line in table(page, "#tensors")]

    assert len(shown("tensor")) == 25
    page.get_by_role("button", name="Next").press("Enter")
    assert page.locator(".pager p").text_content() == "26 to 32 of 32 rows"
    assert page.evaluate("document.activeElement.textContent") == "Next"
    page.get_by_label("Format", exact=True).select_option(label="nvfp4")
    heading = page.locator("#tensors").get_by_role("button", name=re.compile("^SQNR dB"))
    heading.press("Enter")
    expected = [*sorted((sqnr(x, "nvfp4") for x in model().values()), key=float), "exact"]
    assert shown("SQNR dB") == expected
    heading.press("Enter")
    assert shown("SQNR dB") == expected[::-1]
    page.get_by_label("All columns").check()
    assert set(shown("elements")) == {"512"}
    search = page.get_by_label("Filter by name")
    search.fill("(")
    assert (shown("tensor"), page.locator(".pager p").text_content()) == ([], "No row matches.")
    search.fill("LAYERS.3.*proj -q_ -up")
    assert shown("tensor") == [BAD]

    link = page.locator("#tensors td button")
    link.press("Enter")
    assert tensor_panel(page).locator("h2").text_content() == BAD
    assert page.locator("dialog").evaluate("node => node.scrollWidth - node.clientWidth") == 0
    address = page.url
    page.keyboard.press("Escape")
    eventually(lambda: link.evaluate("node => node === document.activeElement"))
    eventually(lambda: page.url == address.partition("#")[0])
    page.goto(address)
    assert tensor_panel(page).locator("h2").text_content() == BAD
    page.keyboard.press("Escape")

    chart = page.locator("#layers .chart").last
    for key in ("ArrowDown", *["ArrowRight"] * 3):  # The cursor starts at the top left.
        chart.press(key)
    assert page.locator(".tip .name").text_content() == BAD
    chart.press("Enter")
    assert tensor_panel(page).locator("h2").text_content() == BAD


@pytest.mark.exhaustive
def test_the_theme_follows_the_system_until_one_is_chosen_and_then_survives_a_reload(visit):
    page = visit(written("stats", saved("m.safetensors", model()), "--format", "nvfp4"))
    chart = page.locator("#layers .chart")

    def lightness():
        colours = (
            page.evaluate("getComputedStyle(document.body).backgroundColor"),
            traces(chart)[0]["colorscale"][0][1],
        )
        return [int(re.findall(r"\d+", colour)[0]) for colour in colours]

    assert min(lightness()) > 200
    if hasattr(page, "emulate_media"):  # WebDriver cannot.
        page.emulate_media(color_scheme="dark")
        eventually(lambda: max(lightness()) < 60)
        page.emulate_media(color_scheme="light")
    page.get_by_role("button", name="Dark").press("Enter")
    page.reload()
    page.locator("main").wait_for()
    assert max(lightness()) < 60
    page.evaluate("localStorage.clear()")


#: Each name, and how it must read. They are short, so that no axis has to cut one.
HOSTILE = {
    "</script><script>f()": None,
    "<img src onerror=f()>": None,
    '<a href="x">link</a>': None,
    "<b>bold</b><br>": None,
    "&amp; &#60; <!--": None,
    "%{x} $x$ ${data}": None,
    "bell\x07\x1b[31m\n\u202e": r"bell\x07\x1b[31m\n\u202e",
    "half\ud800 \u4e2d\U0001f600": "half\\ud800 \u4e2d\U0001f600",
}


def saved_with_any_names(path, tensors):
    """The safetensors package refuses a lone surrogate, which JSON can spell."""
    header, data = {}, b""
    for name, x in tensors.items():
        span = [len(data), len(data) + x.nbytes]
        header[name] = {"dtype": "F32", "shape": list(x.shape), "data_offsets": span}
        data += x.numpy().tobytes()
    text = json.dumps(header).encode()
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def test_a_failed_check_leads_to_its_failures_and_names_stay_text_everywhere(visit):
    texts = sorted(shown or name for name, shown in HOSTILE.items())
    layers = ("<i>.0", "<u>.1")
    tensors = {f"{layer}.{name}": gaussian(2, 32) for layer in layers for name in HOSTILE}
    names = sorted(f"{layer}.{text}" for layer in layers for text in texts)
    source = saved_with_any_names("<b>$title&amp;/title><img src=x>.safetensors", tensors)
    page = visit(written("check", source, "--min", "sqnr_db=27", status=1))

    assert (page.title(), page.locator("h1").text_content()) == (f"fpq check: {source}", source)
    assert page.locator(".verdict").text_content() == "Failed16 errors in 16 tensors."
    page.get_by_label("Failed only").check()
    failed = sorted((line["tensor"], line["format"]) for line in table(page, "#tensors"))
    assert failed == [(name, "nvfp4") for name in names]
    page.get_by_role("button", name="Show more").click()
    assert sorted(page.locator("#findings li .name").all_text_contents()) == names
    sound, chart = page.locator("#layers .chart").all()
    assert [len(traces(own)[1]["x"]) for own in (sound, chart)] == [0, 16], "crosses"
    assert ticks(chart, "x") == list(layers)
    for other in (chart, page.locator("#formats .chart")):
        assert sorted(ticks(other, "y")) == texts
    for y, text in enumerate(ticks(chart, "y")):
        assert point_at(chart, 1, y)[0] == f"<u>.1.{text}"
    page.locator("#findings").get_by_role("button", name=names[0]).click()
    panel = tensor_panel(page)
    assert panel.locator("h2").text_content() == names[0]
    assert panel.locator('.tabs [aria-pressed="true"]').text_content() == "nvfp4 failed"
    assert panel.locator(".command").text_content().startswith("fpq stats '<b>$title")
    assert page.locator("img, i, u, br, svg a, svg tspan[style*=bold]").count() == 0


def test_lint_shows_a_planted_fault_and_a_tensor_that_cannot_be_read(visit):
    stored = {k: v for name, x in model().items() for k, v in modelopt_nvfp4(name, x).items()}
    stored[f"{BAD}_scale"].view(torch.uint8)[2, 1] = 0x7F
    broken = "model.layers.0.mlp.up_proj.weight"
    stored[f"{broken}_scale"] = stored[f"{broken}_scale"][:3, :3]
    page = visit(written("lint", saved("q.safetensors", stored), status=1))

    assert page.locator(".verdict").text_content().startswith("Failed2 errors in 2 tensors")
    errors = page.locator("#findings .group", has=page.locator(".badge.error"))
    assert sorted(errors.locator(".line > code").all_text_contents()) == [
        "nonfinite-scale",
        "scale-shape",
    ]
    assert {line["result"] for line in table(page, "#tensors")} == {"failed", "not compared"}
    failed = [line["tensor"] for line in table(page, "#tensors") if line["result"] == "failed"]
    assert failed == [broken, BAD]
    levels = np.array(traces(page.locator("#layers .chart"))[0]["z"])
    assert np.argwhere(levels > 0.7).tolist() == [[1, 3], [2, 0]]
    errors.get_by_role("button", name=broken).click()
    assert "scale-shape" in tensor_panel(page).locator(".said").text_content()


@pytest.fixture
def dumped(workdir):
    """Over three steps the first layer's input doubles twice, and its channel 7 is hot."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(4)))
    x = gaussian(16, 128)
    x[:, 7] *= 30
    with fpqcli.capture(net, "dump"):
        for step in range(3):
            net(x * 2**step).square().mean().sqrt().backward()
    saved("m.safetensors", net.state_dict())
    return x


@pytest.mark.exhaustive
def test_a_dump_shows_each_tensors_trend_and_hot_channels(visit, dumped):
    page = visit(written("stats", "dump", "--format", "nvfp4", "--tensor", "*input"))
    page.get_by_label("Filter trends").fill("0.input")
    pick = page.locator(".picks button")
    assert pick.locator("span").all_text_contents() == ["0.input", "amax 4x"]
    pick.click()
    (line,) = traces(page.get_by_label("amax by step"))
    amax = dumped.abs().max().item()
    assert line["x"] == [0, 1, 2]
    assert line["y"] == pytest.approx([amax, 2 * amax, 4 * amax], rel=1e-2)
    rms = dumped.square().mean(0).sqrt().numpy()
    ratio = re.fullmatch(r"7 at (\S+)x, in 3 steps", page.locator(".chips").text_content())[1]
    assert float(ratio) == pytest.approx(rms[7] / np.median(rms), rel=1e-2)
    assert (
        point_at(page.locator("#layers .chart"), 0, 0)[2] == "The worst of 3 tensors in this cell"
    )


@pytest.mark.usefixtures("dumped")
def test_a_plan_is_marked_on_its_trade_off_curve(visit):
    """Of four equal layers, at 4.5 or 8.25 bits, 5.5 bits leave room for one in MXFP8."""
    args = "plan", "m.safetensors", "--dump", "dump", "--bits", "5.5"
    page, expected = visit(written(*args)), report(*args)
    curve, chosen = traces(page.locator("#tradeoff .chart"))
    assert curve["x"] == pytest.approx([4.5 + n * 3.75 / 4 for n in range(5)], abs=0.01)
    assert curve["y"] == pytest.approx([point["damage"] for point in expected["tradeoff"]])
    assert (chosen["x"], chosen["y"]) == (curve["x"][1:2], curve["y"][1:2])
    assert page.locator(".card .lead b").first.text_content() == "5.44"
    formats = [row["format"] for row in expected["tensors"]]
    assert [line["format"] for line in table(page, "#tensors")] == formats
    assert point_at(page.locator("#layers .chart"), formats.index("mxfp8"), 0)[1] == "mxfp8"
    click(page)
    assert "damage" in figures(tensor_panel(page).locator(".key"))


def test_a_single_tensor_is_shown_in_the_page_even_with_nan_and_zeros(visit):
    x = gaussian(3, 40)
    x[0], x[1, 3], x[2, 39] = 0, torch.nan, -torch.inf
    page = visit(written("stats", saved("x.safetensors", {"x": x})))
    panel = tensor_panel(page)
    assert page.locator("nav a").all_text_contents() == [
        "Summary",
        "Findings",
        "Tensor",
        "Formats",
        "Size",
    ]
    assert figures(panel.locator(".sheet"))["NaN/Inf"] == "2"
    assert point_at(panel.locator(".error-map .chart"), 36, 0.5) == [
        "rows 0:1, columns 32:40",
        "exact",
    ]


@pytest.mark.exhaustive
def test_a_page_with_no_room_for_everything_says_what_it_left_out(visit, monkeypatch):
    monkeypatch.setattr(listing, "MAX_ROWS", 8)
    monkeypatch.setattr(listing, "MAX_FULL_ROWS", 4)
    monkeypatch.setattr(details, "MAX_DETAILED_ROWS", 4)
    tensors = {f"layers.{n // 20}.experts.{n}.w1": gaussian(2, 32, seed=n) for n in range(40)}
    page = visit(written("stats", saved("m.safetensors", tensors), "--format", "nvfp4"))

    note = page.locator("#tensors .capped").text_content()
    assert re.match(r"This table holds \d+ of 40 rows.* the worst 4 of 40 tensors", note)
    page.locator(".card .worst button").click()
    panel = tensor_panel(page)
    assert panel.locator(".error-map").count() == 1
    assert figures(panel.locator(".sheet"))["blocks"] == "4"
    page.keyboard.press("Escape")
    page.locator("#tensors td button").last.click()
    assert "--tensor" in tensor_panel(page).locator(".capped").text_content()
