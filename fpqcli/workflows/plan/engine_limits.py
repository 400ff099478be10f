"""Keeps out of a plan the formats that the engines which `--engine` names do not load."""

from collections.abc import Sequence

from fpq_kernels.internal import parse_format
from fpqcli.checkpoints.tensors import model_types
from fpqcli.engines.fusion import FusedLayers
from fpqcli.engines.refusals import Use, refusals
from fpqcli.engines.roles import layer_kind
from fpqcli.quantizing.layers import LinearLayers
from fpqcli.quantizing.targets import compressed_tensors, gpt_oss


class EngineLimits:
    """Judges candidates. An engine that takes one scheme for a model gets the first it loads."""

    def __init__(self, layers: LinearLayers, weight_only: bool, engines: Sequence[str]) -> None:
        self.engines, self.weight_only = engines, weight_only
        self.method = gpt_oss.METHOD if layers.has_own_mxfp4 else "compressed-tensors"
        self.kinds = tuple(model_types(layers.checkpoint.archives[0][1]))
        self.first_family: str | None = None

    def why_not(self, unit: FusedLayers, name: str) -> str | None:
        """Says why these layers cannot take a format, or returns None if they can."""
        fmt = parse_format(name)
        if self.method == gpt_oss.METHOD and fmt.family != "mxfp4":
            return "engines load gpt-oss's experts only as mxfp4"
        if self.engines and not compressed_tensors.can_hold(fmt):
            return f"compressed-tensors cannot hold {fmt}"
        kind, is_mixed = layer_kind(unit[0].name), self.first_family not in (None, fmt.family)
        use = Use(self.method, fmt.family, self.weight_only, kind, is_mixed, self.kinds)
        reason = next((why for engine in self.engines for why in refusals(engine, use)), None)
        if reason is None:
            self.first_family = self.first_family or fmt.family
        return reason
