"""Lists of modules in an exporter's configuration, matched as engines match them."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from enum import Flag, auto
from itertools import accumulate

from fpqcli.checkpoints.names import is_wrapper, key_of

_LITERAL_START = re.compile(r"([^*?\[.]*\.)*")
#: A model's names in its files and in transformers' memory. A configuration may use either.
_RENAMED = ("language_model.model.", "model.language_model.")


class Syntax(Flag):
    """What a loader takes a pattern to mean, beyond the whole name of a module."""

    NAMES = 0
    #: `re:` starts a regular expression.
    REGEX = auto()
    #: `*`, `?` and `[` are wildcards.
    GLOB = auto()
    #: A pattern also covers the modules within the one that it names.
    WITHIN = auto()
    #: A name may leave out its first words.
    ENDING = auto()
    #: A pattern may be any part of a name, even of a word.
    SUBSTRING = auto()
    #: Every pattern is a regular expression for the first words of a name.
    BARE_REGEX = auto()
    #: The loader also knows a layer by its fused name, and by a name of the engine's own.
    ENGINE_NAMES = auto()


#: What the author of a configuration is likely to have meant.
INTENDED = Syntax.REGEX | Syntax.GLOB | Syntax.WITHIN | Syntax.ENDING | Syntax.ENGINE_NAMES
#: How each engine reads the exclusions of each `quant_method` that it loads.
#:
#: transformers: quantizers/quantizers_utils.py, and compressed-tensors' utils/match.py.
#: vLLM: modelopt.py, utils/quant_utils.py and utils/config_utils.py in layers/quantization/.
#: SGLang: modelopt_quant.py, utils.py, and each method's own utils.py in srt/layers/quantization/.
#: TensorRT-LLM: `is_module_excluded_from_quantization` in models/modeling_utils.py.
EXCLUSION_SYNTAX = {
    "compressed-tensors": {
        "transformers": Syntax.REGEX,
        "vllm": Syntax.REGEX | Syntax.ENGINE_NAMES,
        "sglang": Syntax.REGEX | Syntax.ENDING | Syntax.ENGINE_NAMES,
    },
    "modelopt": {
        "vllm": Syntax.GLOB | Syntax.SUBSTRING | Syntax.ENGINE_NAMES,
        "sglang": Syntax.GLOB | Syntax.ENGINE_NAMES,
        "trtllm": Syntax.GLOB | Syntax.REGEX | Syntax.WITHIN | Syntax.ENGINE_NAMES,
    },
    "fp8": {
        "transformers": Syntax.BARE_REGEX | Syntax.ENDING,
        "vllm": Syntax.ENGINE_NAMES,
        "sglang": Syntax.WITHIN | Syntax.ENDING | Syntax.ENGINE_NAMES,
    },
    "quark": {
        "transformers": Syntax.GLOB,
        "vllm": Syntax.REGEX | Syntax.ENGINE_NAMES,
        "sglang": Syntax.REGEX | Syntax.ENGINE_NAMES,
    },
    "mxfp4": {"transformers": Syntax.BARE_REGEX | Syntax.ENDING},
}


class Patterns:
    """A list of patterns, read with one syntax. It remembers which have matched nothing."""

    def __init__(self, texts: Iterable[object], syntax: Syntax = INTENDED) -> None:
        self.syntax = syntax
        self.texts = list(dict.fromkeys(text for text in texts if isinstance(text, str) and text))
        self.idle = dict.fromkeys(self.texts)
        self.invalid: list[str] = []
        self._within, self._ending = Syntax.WITHIN in syntax, Syntax.ENDING in syntax
        self._substrings = self.texts if Syntax.SUBSTRING in syntax else []
        self._names: dict[str, list[str]] = {}
        #: By the whole words that they start with, since there may be one for each expert.
        self._expressions: dict[str, list[tuple[str, re.Pattern[str]]]] = {}
        for text in self.texts:
            start = found[0] if (found := _LITERAL_START.match(text)) else ""
            if text.startswith("re:") and Syntax.REGEX in syntax:
                self._compile(text, "", text[3:])
            elif Syntax.GLOB in syntax and any(mark in text for mark in "*?["):
                globs = [text, f"{text}.*"][: 1 + self._within]
                self._compile(text, start, "|".join(map(fnmatch.translate, globs)))
            else:
                self._names.setdefault(_bare(text), []).append(text)
                if Syntax.BARE_REGEX in syntax:
                    self._add_bare_expression(text)
        self._ends = {text.rpartition(".")[2] for text in (*self._names, *self.texts)}

    def matching(self, module: str) -> list[str]:
        """The patterns that name this module."""
        found = [*self._by_expression(module), *self._by_name(module)]
        found += [text for text in self._substrings if text in module]
        for text in found:
            self.idle.pop(text, None)
        return found

    def _by_expression(self, module: str) -> Iterator[str]:
        for name in _spellings(module) if self._expressions else ():
            for start in accumulate((f"{word}." for word in name.split(".")[:-1]), initial=""):
                candidates = self._expressions.get(start, ())
                yield from (text for text, expression in candidates if expression.match(name))

    def _by_name(self, module: str) -> Iterator[str]:
        words = module.split(".")
        if self._ends.isdisjoint(words if self._within else words[-1:]):
            return
        words = _bare(module).split(".")
        for stop in range(1 if self._within else len(words), len(words) + 1):
            for start in range(stop if self._ending else 1):
                for text in self._names.get(".".join(words[start:stop]), ()):
                    # The main model's layer 0 is not a vision tower's, or a draft model's.
                    if text == _bare(text) or is_wrapper(tuple(words[:start])):
                        yield text

    def _add_bare_expression(self, text: str) -> None:
        literal = re.match(r"(\w+\.(?![*+?{]))*", text)
        start = literal[0] if literal and "|" not in text else ""
        self._compile(text, start, rf"(?:{text})(?:(?<=\.)|(?=\.|$))")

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
    if module.startswith("model.visual."):
        return [module, module.removeprefix("model.")]
    return [module] if module.startswith("model.") else [module, f"model.{module}"]


def _bare(module: str) -> str:
    """Without the wrappers that differ between a model in memory and in its files."""
    return ".".join(key_of(f"model.{module}.x.x")[:-2]) or module
