"""Applies a configuration to a model's modules, as each engine that loads it would."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fpqcli.checkpoints.numbering import expert_number, with_expert
from fpqcli.engines.declarations import Declaration, DeclaredScheme
from fpqcli.engines.fusion import Fusions
from fpqcli.engines.patterns import EXCLUSION_SYNTAX, Patterns, Syntax
from fpqcli.engines.roles import expert_block, is_embedding

_NAMES_AN_EXPERT = re.compile(r"experts[\\.]+[0-9(\[?]")
_GRANITE_STACK = re.compile(r"(?<=moe\.)(in|out)put_linear$")


class Exclusion(NamedTuple):
    """Whether a configuration keeps one module in high precision."""

    #: The engines that take it so.
    engines: tuple[str, ...]
    #: A pattern that seems meant to, whether or not any engine reads it so.
    meant_by: str | None


class Matcher:
    """Looks up the modules of one model in one configuration."""

    def __init__(self, declared: Declaration, fusions: Fusions) -> None:
        self.declared, self.fusions = declared, fusions
        self.intended = Patterns(declared.excluded)
        # An exporter with a runtime of its own has that as its only reader.
        syntaxes = EXCLUSION_SYNTAX.get(declared.method, {declared.method: Syntax.NAMES})
        self.readers = {name: Patterns(declared.excluded, way) for name, way in syntaxes.items()}
        texts = (*declared.excluded, *(t for names, _ in declared.named for t in names.texts))
        #: Unless a pattern tells experts apart, the first of a layer's stands for them all.
        self._alike = not any(map(_NAMES_AN_EXPERT.search, texts))
        self._exclusions: dict[str, Exclusion] = {}
        self._schemes: dict[tuple[str, str | None], DeclaredScheme | None] = {}

    def exclusion(self, module: str) -> Exclusion:
        """Says which engines leave this module unquantized."""
        module = self._standing_for(module)
        if module not in self._exclusions:
            names = [module, *self._other_names(module)]
            # vLLM and SGLang have no module of the name that Granite's files give a stack.
            known = names[1:] if _GRANITE_STACK.search(module) else names
            engines = tuple(
                engine
                for engine, patterns in self.readers.items()
                if _matching(
                    patterns, known if Syntax.ENGINE_NAMES in patterns.syntax else names[:1]
                )
            )
            meant = _matching(self.intended, names)
            self._exclusions[module] = Exclusion(engines, next(iter(meant), None))
        return self._exclusions[module]

    def scheme(self, module: str, engine: str | None = None) -> DeclaredScheme | None:
        """The scheme that an engine gives a module, exclusions aside. None means any engine."""
        key = self._standing_for(module), engine
        if key not in self._schemes:
            self._schemes[key] = next(self._candidates(*key), None)
        return self._schemes[key]

    @property
    def idle(self) -> list[str]:
        """The exclusions that have matched nothing so far, in any reading."""
        readings = self.readers.values()
        return [text for text in self.intended.idle if all(text in r.idle for r in readings)]

    def _candidates(self, module: str, engine: str | None) -> Iterator[DeclaredScheme]:
        declared = self.declared
        names = [module] if engine == "transformers" else [module, *self._other_names(module)]
        fused = not expert_block(module) and self.fusions.fused_names(module)
        if engine == "sglang" and declared.method == "compressed-tensors" and fused:
            # Most of its models do not say what their fused layers are made of.
            names = fused
        for name in names:
            yield from (scheme for targets, scheme in declared.named if targets.matching(name))
        if "Embedding" in declared.by_class and is_embedding(module):
            yield declared.by_class["Embedding"]
        if declared.default:
            yield declared.default

    def _other_names(self, module: str) -> Iterator[str]:
        yield from self.fusions.engine_names(module)
        if block := expert_block(_GRANITE_STACK.sub("experts.", module)):
            yield block  # A layer's experts are one module in an engine.
            if expert_number(module) is None:  # A stack is looked up by its first expert.
                yield from (f"{block}.0.{role}_proj" for role in ("gate", "up", "down"))

    def _standing_for(self, module: str) -> str:
        return with_expert(module, "0") if self._alike else module


def _matching(patterns: Patterns, names: list[str]) -> list[str]:
    return [text for name in names for text in patterns.matching(name)] if patterns.texts else []
