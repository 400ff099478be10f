"""The few of Playwright's calls that the tests use, over WebDriver.

Playwright drives only its own builds of Firefox and WebKit. This drives those of the system.
"""

import json
import re

from selenium.webdriver import ActionChains, Keys

from support.pages import eventually

_FIND = """
const says = (text, [source, flags]) => new RegExp(source, flags).test(text?.trim() ?? "");
const labels = (node) => [node.ariaLabel, ...[...(node.labels ?? [])].map((l) => l.textContent)];
const find = (steps, roots) => steps.reduce((nodes, { css, text, label, has, leaf, at }) => {
  if (at !== undefined) return nodes.length ? [nodes.at(at)] : [];
  return [...new Set(nodes.flatMap((node) => [...node.querySelectorAll(css)]))].filter((node) =>
    (!text || says(node.textContent, text)) && !(leaf && node.childElementCount) &&
    (!label || labels(node).some((own) => says(own, label))) && (!has || find(has, [node]).length));
}, roots);
const nodes = find(arguments[0], [document.body]);
"""


def _pattern(text, exact=False):
    if isinstance(text, str):
        return [f"^{re.escape(text)}$", ""] if exact else [re.escape(text), "i"]
    return text and [text.pattern, ""]


def _key(name):
    return getattr(Keys, name.replace("Arrow", "Arrow_").upper())


class _Finder:
    def locator(self, css, has_text=None, has=None):
        return self._then(css=css, text=_pattern(has_text), has=has and has.steps)

    def get_by_role(self, role, name):
        return self._then(css=f"{role}:not([hidden])", text=_pattern(name))

    def get_by_text(self, text):
        return self._then(css="*", text=_pattern(text), leaf=True)

    def get_by_label(self, text, exact=False):
        return self._then(css="input, select, [aria-label]", label=_pattern(text, exact))

    def _then(self, **step):
        return Locator(self.page, [*self.steps, step])


class Locator(_Finder):
    def __init__(self, page, steps):
        self.page, self.steps, self._run = page, steps, page.driver.execute_script

    first = property(lambda self: self._then(at=0))
    last = property(lambda self: self._then(at=-1))

    def all(self):
        return [self._then(at=n) for n in range(self.count())]

    def count(self):
        return self.evaluate_all("nodes => nodes.length")

    def evaluate(self, function, argument=None):
        assert eventually(self.count) == 1
        return self._call(f"({function})(nodes[0], arguments[1])", argument)

    def evaluate_all(self, function):
        return self._call(f"({function})(nodes)")

    def text_content(self):
        return self.evaluate("node => node.textContent")

    def all_text_contents(self):
        return self.evaluate_all("nodes => nodes.map(node => node.textContent)")

    def wait_for(self, state="visible"):
        shown = "nodes => nodes.some(node => node.getClientRects().length > 0)"
        eventually(lambda: self.evaluate_all(shown) == (state == "visible"))

    def scroll_into_view_if_needed(self):
        self.evaluate("node => node.scrollIntoView({block: 'center'})")

    def click(self):
        self.scroll_into_view_if_needed()
        self._node().click()

    check = click

    def press(self, key):
        self.evaluate("node => node.focus()")
        self.page.keyboard.press(key)

    def fill(self, text):
        self.evaluate("node => node.select()")
        self._node().send_keys(text)

    def select_option(self, label):
        self.locator("option", has_text=re.compile(f"^{re.escape(label)}$"))._node().click()

    def _call(self, expression, argument=None):
        script = f"{_FIND} return JSON.stringify({expression} ?? null)"
        return json.loads(self._run(script, self.steps, argument))

    def _node(self):
        assert eventually(self.count) == 1
        return self._run(f"{_FIND} return nodes[0]", self.steps)


class _Hands:
    """The mouse and the keyboard."""

    def __init__(self, driver):
        self._driver = driver

    def press(self, key):
        ActionChains(self._driver).send_keys(_key(key)).perform()

    def move(self, x, y):
        self._point(lambda pointer: pointer.move_to_location(round(x), round(y)))

    def down(self):
        self._point(lambda pointer: pointer.pointer_down())

    def up(self):
        self._point(lambda pointer: pointer.pointer_up())

    def dblclick(self, x, y, delay):
        self.move(x, y)
        self._point(lambda pointer: pointer.click().pause(delay / 1000).click())

    def _point(self, act):
        actions = ActionChains(self._driver, duration=0).w3c_actions
        act(actions.pointer_action)
        actions.perform()


class Page(_Finder):
    steps = ()

    def __init__(self, driver):
        self.driver, self.page = driver, self
        self.mouse = self.keyboard = _Hands(driver)
        self.goto, self.reload, self.go_back = driver.get, driver.refresh, driver.back

    url = property(lambda self: self.evaluate("location.href"))

    def title(self):
        return self.driver.title

    def evaluate(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def set_viewport_size(self, size):
        if self.driver.caps.get("webSocketUrl"):  # Firefox's window cannot be as narrow as a phone.
            tab = self.driver.current_window_handle
            self.driver.browsing_context.set_viewport(context=tab, viewport=size)
        else:
            self.driver.set_window_size(size["width"], size["height"])
