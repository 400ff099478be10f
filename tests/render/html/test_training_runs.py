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
    with fpqcli.watch(net, "log", formats="nvfp4"):
        for step in range(steps):
            y[:, 5] *= 1000 if step == 12 else 1
            (net(x, y) * gaussian(32, 32, seed=2)).sum().backward()
            amaxes.append(y.abs().max().item())
    return amaxes


@pytest.mark.exhaustive
def test_a_log_leads_with_what_changed_and_its_trend_marks_the_step(visit):
    amaxes = watched()
    page = visit(written("check", "log", status=1))
    assert page.locator("main section").first.locator("h2").text_content() == "What changed"
    first = table(page, "#changes")[0]
    assert (first["tensor"], first["began at step"]) == (f"alarm {NAME}.input", "12")
    assert first["change"].startswith("amax growth")
    assert first["hot channels"].startswith("5 (")
    assert "steps 0 to 19" in page.locator("#summary").text_content()

    page.locator(".picks button").last.click()
    page.locator("#changes td button").first.click()
    assert page.locator('.picks [aria-pressed="true"]').text_content() == f"{NAME}.inputamax growth"
    assert page.locator(".picks .name").first.text_content() == f"{NAME}.input"
    chart = page.locator("#trends .chart").first
    assert traces(chart)[0]["y"] == pytest.approx(amaxes, rel=1e-5)
    assert chart.evaluate("node => node.layout.shapes.map(shape => shape.x0)") == [12]

    roles = ("input", "weight", "output_grad", "fprop", "dgrad", "wgrad")
    assert {line["format"].split(",")[0] for line in table(page, "#formats")} == set(roles)
    page.locator("#findings").get_by_role("button", name=f"{NAME}.input").first.click()
    assert tensor_panel(page).locator("h2").text_content() == f"{NAME}.input"
    assert traces(page.locator("dialog .chart").first)[0]["x"] == list(range(20))


def test_one_step_is_not_called_healthy():
    watched(1)
    assert packed("stats", "log").data["changes"]["isOneStep"]


def test_a_page_short_of_room_keeps_whole_the_trends_that_changed_most(monkeypatch):
    watched()
    monkeypatch.setattr(trends, "MAX_TREND_POINTS", 50)
    found = packed("stats", "log").data["trends"]
    assert [(t["name"], len(t["lines"])) for t in found["tensors"]] == [(f"{NAME}.input", 2)]
    assert found["count"] == 12
