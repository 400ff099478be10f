"""Lists of modules in an exporter's configuration, matched as engines match them."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate

from fpqcli.checkpoints.names import is_wrapper, key_of

_LITERAL_START = re.compile(r"([^*?\[.]*\.)*")
#: A model's names in its files and in transformers' memory. A configuration may use either.
_RENAMED = ("language_model.model.", "model.language_model.")


class Patterns:
    """Whole names, globs and `re:` expressions. It remembers which have matched nothing."""

    def __init__(self, texts: Iterable[object], nested: bool = False) -> None:
        """If `nested`, a pattern also covers the modules within, and may leave out the start."""
        self.nested = nested
        self.idle = dict.fromkeys(text for text in texts if isinstance(text, str) and text)
        self.invalid: list[str] = []
        self._names: dict[str, list[str]] = {}
        #: By the whole words that they start with, since there may be one for each expert.
        self._expressions: dict[str, list[tuple[str, re.Pattern[str]]]] = {}
        for text in self.idle:
            if text.startswith("re:"):
                self._compile(text, "", text[3:])
            elif any(mark in text for mark in "*?["):
                globs, start = [text, f"{text}.*"][: 1 + nested], _LITERAL_START.match(text)
                expression = "|".join(map(fnmatch.translate, globs))
                self._compile(text, start[0] if start else "", expression)
            else:
                self._names.setdefault(_bare(text), []).append(text)
        self._ends = {text.rpartition(".")[2] for text in (*self._names, *self.idle)}

    def match(self, module: str) -> bool:
        """Whether any pattern names this module."""
        found = [*self._by_expression(module), *self._by_name(module)]
        for text in found:
            self.idle.pop(text, None)
        return bool(found)

    def _by_expression(self, module: str) -> Iterator[str]:
        for name in _spellings(module) if self._expressions else ():
            for start in accumulate((f"{word}." for word in name.split(".")[:-1]), initial=""):
                candidates = self._expressions.get(start, ())
                yield from (text for text, expression in candidates if expression.match(name))

    def _by_name(self, module: str) -> Iterator[str]:
        words = module.split(".")
        if self._ends.isdisjoint(words if self.nested else words[-1:]):
            return
        words = _bare(module).split(".")
        for stop in range(1 if self.nested else len(words), len(words) + 1):
            for start in range(stop if self.nested else 1):
                for text in self._names.get(".".join(words[start:stop]), ()):
                    # The main model's layer 0 is not a vision tower's, or a draft model's.
                    if text == _bare(text) or is_wrapper(tuple(words[:start])):
                        yield text

    def _compile(self, text: str, start: str, expression: str) -> None:
        try:
            compiled = re.compile(expression)
        except (re.error, RecursionError, OverflowError):
            self.invalid.append(text)
        else:
            self._expressions.setdefault(start, []).append((text, compiled))


def _spellings(module: str) -> list[str]:
    for one, other in (_RENAMED, _RENAMED[::-1]):
        if module.startswith(one):
            return [module, other + module.removeprefix(one)]
    return [module] if module.startswith("model.") else [module, f"model.{module}"]


def _bare(module: str) -> str:
    """Without the wrappers that differ between a model in memory and in its files."""
    return ".".join(key_of(f"model.{module}.x.x")[:-2]) or module
