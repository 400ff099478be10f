"""Addresses, the browser's history, the mouse, and a phone's screen."""

from urllib.parse import quote

import pytest

from support.cli import saved
from support.pages import click, eventually, table, tensor_panel, ticks, written
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
NAMES = [f"model.language_model.layers.{n}.self_attn.q&k=#_proj.weight" for n in range(4)]


def page_of(*flags):
    tensors = {name: gaussian(4, 64, seed=n) / 300 for n, name in enumerate(NAMES)}
    return written("stats", saved("m.safetensors", tensors), *flags)


def box(locator):
    return locator.evaluate("node => node.getBoundingClientRect().toJSON()")


def is_open(page):
    return page.evaluate("document.querySelector('dialog').open")


def shown(page):
    panel = tensor_panel(page)
    parts = "h2", '.tabs [aria-pressed="true"]', "h3:not(figcaption h3, .sheet h3)"
    return [panel.locator(part).text_content() for part in parts]


@pytest.mark.exhaustive
def test_back_closes_a_tensor_and_only_a_click_outside_does_so_too(visit):
    page = visit(page_of("--format", "nvfp4"))
    start = page.url
    page.get_by_label("Filter by name").fill("-layers.0")
    page.locator("#tensors").get_by_role("button", name="underflow").click()
    before, link = table(page, "#tensors"), page.locator("#tensors td button").first
    link.click()
    tensor_panel(page)
    page.go_back()
    eventually(lambda: not is_open(page))
    assert (page.url, table(page, "#tensors"), len(before)) == (start, before, 3)

    place = box(link)
    page.mouse.dblclick(place["left"] + 5, place["top"] + 5, delay=60)
    title = box(tensor_panel(page).locator("h2"))
    assert is_open(page)
    page.mouse.move(title["left"] + 200, title["top"] + 8)
    page.mouse.down()
    page.mouse.move(20, title["top"] + 8)
    page.mouse.up()
    assert is_open(page)
    page.mouse.move(20, 500)
    click(page)
    eventually(lambda: not is_open(page) and page.url == start)


@pytest.mark.exhaustive
def test_an_address_finds_the_same_tensor_and_block_in_another_report_or_says_why_not(visit):
    page = visit(page_of(), address=f"#tensor={quote(NAMES[2])}&as=nvfp4")
    assert shown(page)[:2] == [NAMES[2], "nvfp4"]
    page.locator(".blocks").get_by_role("button", name="3").click()
    expected, address = shown(page), "#" + page.url.partition("#")[2]
    assert expected[2] == f"Block {table(page, '.blocks')[2]['block']}"

    page = visit(page_of("--format", "nvfp4", "--exclude", "*.0.*"), address=address)
    assert (shown(page), page.locator("dialog .notice").count()) == (expected, 0)
    start = page.url.partition("#")[0]
    for old, new, notice in [
        ("&block=", "&block=99", "not among the worst blocks"),
        ("as=nvfp4", "as=mxfp8", "does not have this tensor as mxfp8"),
        ("layers.2", "layers.0", f"{NAMES[0]}, which is not on this page"),
    ]:
        page.goto(start + address.replace(old, new))
        eventually(lambda n=notice: n in "".join(page.locator(".notice").all_text_contents()))
    assert not is_open(page)
    page = visit(page_of("--tensor", "*.2.*"), address=address)
    assert shown(page) == expected


@pytest.mark.exhaustive
def test_a_phone_shows_every_value_and_link_without_scrolling_sideways(visit):
    page = visit(page_of("--format", "mxfp8"), width=390)
    outside = """nodes => nodes.filter((node) => {
        const { left, right } = node.getBoundingClientRect();
        return left < 0 || right > innerWidth || node.scrollWidth > node.clientWidth + 1;
    }).map((node) => node.textContent)"""
    assert page.locator("nav a, nav button, td, .scroll").evaluate_all(outside) == []
    page.locator("#tensors td button").first.click()
    panel = tensor_panel(page)
    assert panel.locator("td, .elements th, .scroll").evaluate_all(outside) == []
    runs = panel.locator(".elements tbody").count()
    headings = ["column", "value", "code", "decoded", "error"]
    assert panel.locator(".elements th").all_text_contents() == headings * runs
    assert panel.locator(".elements td").count() == 32 * len(headings)
    panel.locator(".sheet dd").last.scroll_into_view_if_needed()
    assert page.locator("dialog").evaluate("node => node.scrollTop") > 500
    assert 0 <= box(panel.get_by_role("button", name="Close"))["top"] < 40


def test_a_double_click_on_close_leaves_the_theme_and_a_reload_leaves_the_table(visit):
    page = visit(page_of())
    page.get_by_label("Filter by name").fill("-layers.0")
    page.locator("#tensors").get_by_role("button", name="underflow").click()
    page.get_by_label("All columns").click()
    before = table(page, "#tensors")
    page.locator("#tensors .scroll").evaluate("node => node.scrollTo(9999, 0)")
    assert box(page.locator("#tensors td button").first)["left"] > 0
    if not hasattr(page, "pdf"):
        return  # Only Playwright can double-click a place, whatever comes to lie there.
    page.locator("#tensors td button").first.click()
    tensor_panel(page)
    theme = box(page.get_by_title("Switch between"))
    close = box(page.get_by_role("button", name="Close"))
    page.mouse.dblclick(max(theme["left"], close["left"]) + 2, max(theme["top"], close["top"]) + 2)
    eventually(lambda: not is_open(page) and "#" not in page.url)
    assert page.evaluate("document.documentElement.dataset.theme") is None
    page.reload()
    page.locator("main").wait_for()
    assert table(page, "#tensors") == before


def test_a_printed_page_is_light_and_has_the_whole_of_each_chart(visit):
    page = visit(page_of())
    page.evaluate("document.documentElement.dataset.theme = 'dark'")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    rights = page.evaluate(
        "[...document.querySelectorAll('.chart svg')].map(n => n.getBoundingClientRect().right)"
    )
    assert 0 < max(rights) - box(page.locator("main"))["left"] < 700
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(24, 29, 39)"


def test_long_names_that_end_alike_can_be_told_apart_on_a_phone(visit):
    names = [
        f"model.layers.{n}.{part}.a_rather_long_name_of_a_module.dense.weight"
        for n in "01"
        for part in ("first", "second")
    ]
    page = visit(
        written("stats", saved("m.safetensors", {name: gaussian(4, 64) for name in names})), 390
    )
    labels = ticks(page.locator("#layers .chart").first, "y")
    assert len(set(labels)) == len(labels) == 2
