"""Finds the layers to emulate, and gives each its recipe."""

import re
from dataclasses import replace
from typing import Any

from fpqcli.checkpoints.dumps import member_name
from fpqcli.engines.roles import is_router
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.models.linear_layers import Layers, find_layers
from fpqcli.models.module_names import named_modules
from fpqcli.settings.globs import matches
from fpqcli.settings.recipes import EXACT, TRAINING_RECIPE, Formats, formats_of, weight_only
from fpqcli.settings.rules import Rule, Selection
from fpqcli.workflows.recipes.request import EmulateRequest

DEFAULT_RECIPES = ("mxfp8", TRAINING_RECIPE)
#: What the rules alone give, where no format is named.
PLAN = "plan"
#: The names of parameters that have two axes, and are added or looked up, never multiplied.
_NO_PRODUCT = re.compile(r"(?i)(pos|embed|token|table|latent|quer(y|ies)$|a_log|mask)[^.]*$")


class Choice:
    """The layers of a model that a request covers, and the formats of each under each recipe."""

    def __init__(self, request: EmulateRequest, model: Any) -> None:
        self.request, rules = request, request.selection.rules
        self.layers = find_layers(model, request.include, request.exclude, request.layers)
        flags = next(rule for rule in rules if not rule.source)
        usual = (PLAN,) if any(rule.quantizes for rule in rules) else DEFAULT_RECIPES
        #: By the name of a recipe, and then of a layer. A layer that is absent stays exact.
        self.formats = {
            name: self._formats(self._selection(flags, name)) for name in flags.formats or usual
        }
        self.findings = [*request.selection.findings, *self._idle_rules()]
        self.not_emulated = self._not_emulated(
            model, self._selection(flags, next(iter(self.formats)))
        )

    def _selection(self, flags: Rule, name: str) -> Selection:
        own = replace(flags, formats=None if name == PLAN else (name,))
        return Selection([own if rule is flags else rule for rule in self.request.selection.rules])

    def _formats(self, selection: Selection) -> dict[str, Formats]:
        return {
            layer: found for layer in self.layers.names if (found := self._of(selection, layer))
        }

    def _of(self, selection: Selection, layer: str) -> Formats | None:
        settings = selection.settings_of_any(layer, member_name(layer, "weight"))
        if settings.skip or not settings.formats:
            return None
        if len(settings.formats) > 1:
            problem = f"a rule gives {layer} both {' and '.join(settings.formats[:2])}"
            raise FpqError(f"{problem}, and it can be emulated in only one.")
        formats = formats_of(settings.formats[0], self.request.cookbook)
        formats = weight_only(formats) if self.request.weight_only else formats
        return None if formats == EXACT else formats

    def _idle_rules(self) -> list[Finding]:
        names = [layer for tap in self.layers.taps for layer in tap.layers] + self.layers.unattached
        names += [member_name(name, "weight") for name in names]
        return [
            Finding(
                "unmatched-pattern",
                "warning",
                None,
                f"the rule for {rule.match!r} matches no layer.",
            )
            for rule in self.request.selection.rules
            if rule.source
            and (rule.formats or rule.skip)
            and not any(matches(rule.match, n) for n in names)
        ]

    def _not_emulated(self, model: Any, selection: Selection) -> list[str]:
        """Routers and convolutions stay exact. Any other matrix that is missed is an error."""
        kinds = {name: type(module).__name__ for name, module, _ in named_modules(model)}
        wanted = [
            name
            for name in self.layers.unattached
            if not _NO_PRODUCT.search(name) and self._of(selection, name.removesuffix(".weight"))
        ]
        owners = {name: kinds.get(name.rpartition(".")[0], "") for name in wanted}
        if missed := [
            name
            for name, kind in owners.items()
            if not (is_router(name) or re.search(r"Router|Conv(Transpose)?[123]d", kind))
        ]:
            raise FpqError(replace(self.layers, unattached=missed).unattached_text("emulate"))
        return wanted

    def quantized(self) -> Layers:
        """The layers with only the taps that some recipe changes."""
        changed = {layer for formats in self.formats.values() for layer in formats}
        return replace(
            self.layers, taps=[tap for tap in self.layers.taps if changed & {*tap.layers}]
        )
