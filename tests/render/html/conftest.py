import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

#: WebDriver tells of no error in a page, so the page keeps its own list.
KEEP_ERRORS = """void ["error", "unhandledrejection", "securitypolicyviolation"].map((type) =>
    addEventListener(type, (e) =>
        (window.problems ??= []).push(`${e.message ?? e.reason} ${type}`))
)"""


def program(*names, is_required=False):
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        (pytest.fail if is_required else pytest.skip)(f"none of {', '.join(names)} is on PATH")
    return path


@contextmanager
def chromium():
    path = program("chromium", "chromium-browser", "google-chrome", is_required="CI" in os.environ)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser.new_page(offline=True, has_touch=True)
        browser.close()


@contextmanager
def firefox():
    from selenium import webdriver

    from support.webdriver import Page

    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = program("firefox-esr", "firefox"), True
    options.add_argument("--headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver"))) as driver:
        yield Page(driver)


@contextmanager
def webkit():
    """WebKitGTK has no headless mode, so it gets a screen of its own."""
    from selenium import webdriver

    from support.webdriver import Page

    path = program("WebKitWebDriver")
    screen = [program("Xvfb"), "-displayfd", "1", "-screen", "0", "1400x1000x24"]
    with subprocess.Popen(screen, stdout=subprocess.PIPE, text=True) as server:
        try:
            display = {"DISPLAY": f":{server.stdout.readline().strip()}"}
            service = webdriver.WebKitGTKService(path, env=os.environ | display)
            with webdriver.WebKitGTK(service=service) as driver:
                yield Page(driver)
        finally:
            server.terminate()


@pytest.fixture(
    scope="module",
    params=[chromium, *(pytest.param(b, marks=pytest.mark.exhaustive) for b in (firefox, webkit))],
)
def tab(request):
    """Tests share it, since a new one starts a process and compiles plotly again."""
    with request.param() as page:
        yield page


@pytest.fixture
def visit(tab):
    """Opens a report. An error fails the test, as in Chromium does a message or a request."""
    problems, allowed = [], ["data:", "blob:", "about:blank"]
    listeners = {
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(error.stack),
        "dialog": lambda dialog: (problems.append(dialog.message), dialog.dismiss()),
        "request": lambda r: r.url.startswith(tuple(allowed)) or problems.append(r.url),
    }
    listeners = listeners if hasattr(tab, "on") else {}

    def open_report(path, width=1366, address=""):
        problems.extend(tab.evaluate("window.problems ?? []"))
        allowed.append(path.resolve().as_uri())
        tab.goto("about:blank")
        tab.set_viewport_size({"width": width, "height": 900})
        tab.goto(allowed[-1] + address)
        tab.evaluate(KEEP_ERRORS)
        tab.locator("main").wait_for()
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_report
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    problems.extend(tab.evaluate("window.problems?.splice(0) ?? []"))
    assert problems == []
