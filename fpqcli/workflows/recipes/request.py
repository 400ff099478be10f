"""What `fpqcli.emulate` and `fpqcli.compare_recipes` are asked to do."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fpqcli.results.metrics import TRAINING
from fpqcli.settings.parsing import limit_flags, parse_limits
from fpqcli.settings.rules import LimitKey
from fpqcli.workflows.request import VERDICT_SUFFIXES, Request, Texts


@dataclass(frozen=True, kw_only=True)
class EmulateRequest(Request):
    """The arguments of `fpqcli.emulate`, but for the model."""

    options = "formats rules config include exclude layers weight_only seed"

    include: Texts = ()
    layers: Any = None
    weight_only: bool = False
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class CompareRequest(EmulateRequest):
    """The keywords of `fpqcli.compare_recipes`."""

    options = f"{EmulateRequest.options} min max output"
    suffixes = VERDICT_SUFFIXES

    seed: int | None = 0
    min: Texts = ()
    max: Texts = ()

    @cached_property
    def recipe_limits(self) -> dict[LimitKey, float]:
        """The limits on each recipe's figures."""
        metrics = [metric.name for metric in TRAINING]
        return parse_limits(limit_flags(self.min, self.max), metrics=metrics, names=self.cookbook)
