"""Simulates variants with the layers and the scales that `fpq quantize` would give them."""

from dataclasses import replace
from functools import partial
from typing import Any

from fpq_kernels.internal import Format, select_backend
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.names import Key, key_of
from fpqcli.checkpoints.tensors import model_config
from fpqcli.engines import input_formats
from fpqcli.errors import FileError, FpqError
from fpqcli.models.sources import Source
from fpqcli.models.streaming import rounding
from fpqcli.models.streaming.variants import PLAIN, Scheme, Variant
from fpqcli.quantizing.assignment import Assignment
from fpqcli.quantizing.layers import weight_range
from fpqcli.quantizing.ready import Provider
from fpqcli.settings.methods import DEFAULT_METHOD
from fpqcli.settings.rules import DEFAULT_FORMATS, Selection


def selections_of(selection: Selection, is_stored: bool) -> dict[str, Selection]:
    """Each simulated variant's name, and the rules that give its layers their formats.

    A checkpoint that is run as stored gets simulations beside it only from `--format` and `--rule`.
    """
    at = next(n for n, rule in enumerate(selection.rules) if not rule.source)
    given, flags, configured = selection.rules[:at], selection.rules[at], selection.rules[at + 1 :]
    has_rules, has_plan = (any(rule.formats for rule in own) for own in (given, configured))
    has_plan &= not is_stored
    formats = flags.formats or (() if has_rules or has_plan or is_stored else DEFAULT_FORMATS)
    for name in (name for name in formats if name in BITS):
        raise FpqError(f"{name} is a plain dtype, so there is nothing to simulate. See --dtype.")

    def having(names: tuple[str, ...] | None) -> Selection:
        return replace(selection, rules=[*given, replace(flags, formats=names), *configured])

    if has_rules and len(formats) == 1:
        return {"plan": having(formats)}
    found = {name: having((name,)) for name in formats}
    return found | ({"plan": having(None)} if has_plan or (has_rules and not formats) else {})


class Simulation:
    """Gives a model's layers the schemes of an assignment."""

    def __init__(
        self, assignment: Assignment, dynamic_inputs: bool, provider: Provider | None
    ) -> None:
        """With `dynamic_inputs`, inputs that have no known range are scaled by each sequence's."""
        self.unused: dict[Key, str] = {}
        self.schemes: dict[Key, Scheme] = {}
        self.checkpoint, backend = (
            assignment.with_norms(assignment.layers.stacked),
            select_backend(None),
        )
        dynamic_inputs &= not assignment.layers.has_own_mxfp4
        for group in assignment.groups:
            fmt = group.scheme.format
            amax = weight_range(group.tensors, backend, self.checkpoint.label)
            inputs = (
                input_formats.beside(fmt) if group.scheme.activations or dynamic_inputs else None
            )
            is_static = group.scheme.activations and fmt.has_tensor_scale
            for tensor in group.tensors:
                recording = assignment.method != DEFAULT_METHOD and assignment.recordings.get(
                    tensor
                )
                importance = recording.mean_squares() if recording else None
                rounded = partial(rounding.by_format, fmt, amax, importance)
                if provider:
                    rounded = partial(_provided, provider, tensor.name, fmt, rounded)
                self.unused[key := key_of(tensor.name)] = tensor.name
                self.schemes[key] = Scheme(
                    fmt, rounded, 1.0, inputs, group.input_amax if is_static else None
                )

    def variant(self, name: str) -> Variant:
        """The variant to run."""
        return Variant(name, self.checkpoint, model_config(self.checkpoint), self._scheme_of)

    def require_all_used(self) -> None:
        """Raises if a weight that is to be quantized went to no linear layer of the model."""
        for name in self.unused.values():
            problem = f"{name} is no linear layer of its text model, so fpq cannot simulate it"
            raise FileError(self.checkpoint.label, f"{problem}. Leave it out with --exclude.")

    def _scheme_of(self, source: Source) -> Scheme:
        self.unused.pop(key := key_of(source.name), None)
        return self.schemes.get(key, PLAIN)


def _provided(
    provider: Provider, name: str, fmt: Format, otherwise: Any, band: slice, x: Any
) -> Any:
    if (own := provider(name)) is None:
        return otherwise(band, x)
    return rounding.from_bytes(fmt, own.codes[band], own.scales[band], own.amax, x.device)
