"""The file around the data: markup, styles, scripts, and a policy that allows no request."""

import base64
import hashlib
import html
import json
import re
import zlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from string import Template

from fpqcli.errors import FpqError

_ASSETS = Path(__file__).with_name("assets")
_STYLES = ("theme.css", "page.css", "controls.css", "tensor.css")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.M)
#: plotly.js sets styles inline, and a heat map is an image in a data URL.
_POLICY = (
    "default-src 'none'; script-src {}; style-src 'unsafe-inline'; img-src data: blob:; "
    "base-uri 'none'; form-action 'none'"
)


def plotly_file() -> Path:
    """Returns the path of plotly.min.js, without importing the plotly package."""
    spec = find_spec("plotly")
    if spec and spec.origin:
        path = Path(spec.origin).with_name("package_data") / "plotly.min.js"
        if path.is_file():
            return path
    raise FpqError("an HTML report needs plotly. Run: pip install plotly")


def packed(data: object) -> str:
    """Encodes data for the page as JSON, deflated and then in base64."""
    return _deflated(json.dumps(data, allow_nan=False, separators=(",", ":")))


class Document:
    """The page's template, with its styles and scripts filled in."""

    def __init__(self, title: str, headline: str) -> None:
        (plotly, permit, notice), script = _library(plotly_file()), _bundled("main.js", set())
        self._template = Template(_asset("page.html"))
        self._fields = {
            "policy": _POLICY.format(f"{permit} {_permit(script)}"),
            "notice": html.escape(notice),
            "plotly": plotly,
            "script": script,
            "style": "".join(map(_asset, _STYLES)),
            "title": html.escape(title),
            "headline": html.escape(headline),
        }

    def text(self, data: str, details: str) -> str:
        """Returns the page, given the results of `packed` and of `Details.text`."""
        return self._template.substitute(self._fields, data=data, details=details)


@cache
def _library(path: Path) -> tuple[str, str, str]:
    """Deflated, with its hash, and with its licence, which deflating would otherwise hide."""
    source = path.read_text("utf-8")
    return _deflated(source), _permit(source), source[: source.find("*/") + 2]


def _deflated(text: str) -> str:
    """In base64, which has no character that means anything in HTML."""
    return base64.b64encode(zlib.compress(text.encode())).decode()


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")


def _bundled(name: str, seen: set[str]) -> str:
    """A module after those that it imports. They share one scope, so no name may be used twice."""
    if name in seen:
        return ""
    seen.add(name)
    source = _asset(name)
    imported = [_bundled(other, seen) for other in _IMPORT.findall(source)]
    return "".join([*imported, _IMPORT.sub("", source)])


def _permit(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
