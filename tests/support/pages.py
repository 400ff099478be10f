"""HTML reports: the data inside one, and one that is open in a browser."""

import base64
import json
import re
import time
import zlib
from pathlib import Path

from support.cli import fpq


def _unpacked(text):
    return json.loads(zlib.decompress(base64.b64decode(text)))


class Packed:
    """What Python put into a page, read without a browser."""

    def __init__(self, path):
        text = Path(path).read_text()
        found = dict(re.findall(r'<script id="packed-(\w+)" type="text/plain">([^<]*)<', text))
        self.data = _unpacked(found["report"])
        index, *packs = map(_unpacked, found["details"].split("\n"))
        self.detailed_count = index["tensorCount"]
        columns = [column for column in self.data["table"]["columns"] if "text" in column]
        cells = zip(*(column["text"] for column in columns), strict=True)
        self.rows = [dict(zip([c["key"] for c in columns], line, strict=True)) for line in cells]
        self.details = {
            (self.rows[int(position)]["name"], self.rows[int(position)]["format"]): detail
            for pack in packs
            for position, detail in pack.items()
        }


def written(*args, status=0, path="report.html"):
    fpq(*args, "--output", path, status=status)
    return Path(path)


def packed(*args, status=0):
    return Packed(written(*args, status=status))


def eventually(condition, seconds=20):
    """Waits until the condition gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the page never came to the expected state"
        time.sleep(0.03)
    return found


def table(page, selector):
    """Each line of a table, by heading."""
    head, *lines = page.locator(f"{selector} tr").evaluate_all(
        "lines => lines.map(line => [...line.cells].map(cell => cell.textContent))"
    )
    return [dict(zip(head, line, strict=True)) for line in lines]


def figures(locator):
    return dict(
        zip(*(locator.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True)
    )


def traces(chart):
    return chart.evaluate("node => node.data")


def ticks(chart, axis):
    return chart.locator(f".{axis}tick text").all_text_contents()


def place_on(chart, x, y):
    """Where in the window a place on a chart's axes is."""
    chart.scroll_into_view_if_needed()
    return chart.evaluate(
        """(node, [x, y]) => {
            const {xaxis, yaxis} = node._fullLayout;
            const box = node.querySelector(".nsewdrag").getBoundingClientRect();
            return [box.left + xaxis.d2p(x), box.top + yaxis.d2p(y)];
        }""",
        [x, y],
    )


def point_at(chart, x, y):
    """Moves the mouse to a place on a chart's axes, and returns the lines of the tip."""
    place = place_on(chart, x, y)
    page, tip = chart.page, chart.page.locator(".tip")
    page.mouse.move(0, 0)
    tip.wait_for(state="hidden")
    page.mouse.move(*place)
    tip.wait_for()
    return tip.locator("div").all_text_contents()


def click(page):
    """Where the mouse is."""
    page.mouse.down()
    page.mouse.up()


def tensor_panel(page):
    """Once it has loaded."""
    page.locator('.tensor[aria-busy="false"]').wait_for()
    return page.locator(".tensor").first
