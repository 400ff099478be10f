"""Lists of modules in an exporter's configuration, matched as engines match them."""

import fnmatch
import re
from collections.abc import Iterable

from fpqcli.checkpoints.names import key_of


class Patterns:
    """Whole names, globs and `re:` expressions. It remembers which have matched nothing."""

    def __init__(self, texts: Iterable[object], nested: bool = False) -> None:
        """If `nested`, a pattern also covers the modules within, and may leave out the start."""
        self.nested = nested
        self.idle = dict.fromkeys(text for text in texts if isinstance(text, str) and text)
        self.invalid: list[str] = []
        self._names: dict[str, list[str]] = {}
        self._expressions: list[tuple[str, re.Pattern[str]]] = []
        for text in self.idle:
            if text.startswith("re:"):
                self._compile(text, text[3:])
            elif any(mark in text for mark in "*?["):
                globs = [text, f"{text}.*"][: 1 + nested]
                self._compile(text, "|".join(map(fnmatch.translate, globs)))
            else:
                self._names.setdefault(_bare(text), []).append(text)
        self._ends = {text.rpartition(".")[2] for text in (*self._names, *self.idle)}

    def match(self, module: str) -> bool:
        found = [text for text, expression in self._expressions if expression.match(module)]
        if self._expressions and not found and not module.startswith("model."):
            # transformers adds this to some models' names as it loads them.
            found = [text for text, expr in self._expressions if expr.match(f"model.{module}")]
        words = module.split(".")
        if words[-1] in self._ends or (self.nested and not self._ends.isdisjoint(words)):
            words = _bare(module).split(".")
            spans = [(0, len(words))]
            if self.nested:
                spans = [(a, b) for b in range(1, len(words) + 1) for a in range(b)]
            found += [t for a, b in spans for t in self._names.get(".".join(words[a:b]), ())]
        for text in found:
            self.idle.pop(text, None)
        return bool(found)

    def _compile(self, text: str, expression: str) -> None:
        try:
            self._expressions.append((text, re.compile(expression)))
        except (re.error, RecursionError, OverflowError):
            self.invalid.append(text)


def _bare(module: str) -> str:
    """Without the wrappers that differ between a model in memory and in its files."""
    return ".".join(key_of(f"model.{module}.x.x")[:-2]) or module
