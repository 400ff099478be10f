"""Keeps out of a plan the formats that the engines which `--engine` names do not load."""

from collections.abc import Sequence

from fpq_kernels.internal import parse_format
from fpqcli.engines.fusion import FusedLayers
from fpqcli.engines.refusals import Use, refusals
from fpqcli.engines.roles import layer_kind
from fpqcli.quantizing.layers import LinearLayers


class EngineLimits:
    """Judges candidates. An engine that takes one scheme for a model gets the first it loads."""

    def __init__(self, layers: LinearLayers, weight_only: bool, engines: Sequence[str]) -> None:
        self.engines, self.weight_only = engines, weight_only
        self.target, self.model = layers.target, layers.checkpoint.family
        self.first_family: str | None = None

    def why_not(self, unit: FusedLayers, name: str) -> str | None:
        """Says why these layers cannot take a format, or returns None if they can."""
        fmt = parse_format(name)
        if (self.engines or self.target.stack_arrays) and not self.target.can_hold(fmt):
            return f"{self.target.label} cannot hold {fmt}"
        kind, is_mixed = layer_kind(unit[0].name), self.first_family not in (None, fmt.family)
        fits = all(tensor.view.matrix[1] % 64 == 0 for tensor in unit)
        use = Use(
            self.target.method,
            fmt.family,
            self.weight_only,
            kind,
            is_mixed,
            self.model,
            False,
            fits,
        )
        reason = next((why for engine in self.engines for why in refusals(engine, use)), None)
        if reason is None:
            self.first_family = self.first_family or fmt.family
        return reason
