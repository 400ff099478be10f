"""The page of a watch's log."""

import pytest
import torch

import fpqcli
from fpqcli.render.html import trends
from support.pages import packed, table, tensor_panel, traces, written
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
NAME = "<b>.1"


def watched(steps=20):
    """From step 12 on, channel 5 of the second layer's input is a thousand times larger."""
    torch.manual_seed(0)
    net = torch.nn.ModuleDict({"<b>": torch.nn.ModuleList(torch.nn.Linear(64, 32) for _ in "ab")})
    net.forward = lambda x, y: net["<b>"][0](x) + net["<b>"][1](y)
    x, y, amaxes = gaussian(32, 64), gaussian(32, 64, seed=1), []
    with fpqcli.watch(net, "log", formats="nvfp4") as watcher:
        for step in range(steps):
            y[:, 5] *= 1000 if step == 12 else 1
            (net(x, y) * gaussian(32, 32, seed=2)).sum().backward()
            amaxes.append(y.abs().max().item())
            watcher.record(loss=1 / (step + 1))
    return amaxes


@pytest.mark.exhaustive
def test_a_log_leads_with_what_changed_and_its_trend_marks_the_step(visit):
    amaxes = watched()
    page = visit(written("check", "log", status=1))
    assert page.locator("main section").first.locator("h2").text_content() == "What changed"
    first = table(page, "#changes")[0]
    assert (first["tensor"], first["began at step"]) == (f"alarm {NAME}.input", "12")
    assert first["change"].startswith("outlier channel")
    assert first["hot channels or token"].startswith("5 (")
    assert "steps 0 to 19" in page.locator("#summary").text_content()

    page.locator(".picks button").last.click()
    page.locator("#changes td button").first.click()
    assert page.locator('.picks [aria-pressed="true"]').text_content().startswith(f"{NAME}.input")
    assert page.locator(".picks .name").first.text_content() == f"{NAME}.input"
    charts = page.locator("#trends .chart")
    assert traces(charts.nth(1))[0]["y"] == pytest.approx(amaxes, rel=1e-5)
    assert charts.first.evaluate("node => node.layout.shapes.map(shape => shape.x0)") == [12]

    roles = ("input", "weight", "output_grad", "fprop", "dgrad", "wgrad")
    assert {line["format"].split(",")[0] for line in table(page, "#formats")} == set(roles)
    page.locator("#findings").get_by_role("button", name=f"{NAME}.input").first.click()
    assert tensor_panel(page).locator("h2").text_content() == f"{NAME}.input"
    assert traces(page.locator("dialog .chart").first)[0]["x"] == list(range(20))


@pytest.mark.exhaustive
def test_a_trend_has_an_address_and_is_read_by_keyboard(visit):
    watched()
    page = visit(written("stats", "log"))
    chosen = page.locator('.picks [aria-pressed="true"]')
    first = chosen.text_content()
    assert page.locator('.picks button[tabindex="0"]').count() == 1
    page.locator(".picks button").last.click()
    assert (page.evaluate("location.hash")[:7], chosen.text_content() != first) == ("#trend=", True)
    page.evaluate("history.back()")
    page.wait_for_function("location.hash === ''")
    assert chosen.text_content() == first

    page.locator("#trends .chart").last.focus()
    for _ in range(4):
        page.keyboard.press("ArrowRight")
    assert "step 3" in (tip := page.locator(":popover-open").text_content())
    assert "0.25" in tip
    assert "input's gradient" in page.locator("main").text_content()


def test_one_step_is_not_called_healthy():
    watched(1)
    assert packed("stats", "log").data["changes"]["isOneStep"]


def test_a_page_short_of_room_keeps_whole_the_trends_that_changed_most(monkeypatch):
    watched()
    monkeypatch.setattr(trends, "MAX_TREND_POINTS", 50)
    found = packed("stats", "log").data["trends"]
    assert [(t["name"], len(t["lines"])) for t in found["tensors"]] == [(f"{NAME}.input", 2)]
    assert found["count"] == 12
